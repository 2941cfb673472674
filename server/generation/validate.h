/* The checks that need no tokenizing. A message about one field begins with its name, as both protocols spell it. */
#ifndef PD_SERVER_GENERATION_VALIDATE_H
#define PD_SERVER_GENERATION_VALIDATE_H

#include "server/generation/generation.h"

/* Of the prompts or messages alone: all that tokenizing needs. */
pd_status pd_gen_validate_input(const pd_generator_config *config, const pd_gen_request *request, pd_error *err);
/* Of everything. Also sorts and clamps logit_bias. */
pd_status pd_gen_validate(const pd_generator_config *config, pd_gen_request *request, pd_error *err);
/* `ids` holds int32_t. */
pd_status pd_gen_validate_ids(const char *field, const pd_buf *ids, uint32_t vocab_size, pd_error *err);

/* A valid request's sampling rules, with the model's defaults for what it leaves unset. The seed is left 0. */
pd_sampling pd_gen_sampling(const pd_generator_config *config, const pd_gen_request *request);

#endif
