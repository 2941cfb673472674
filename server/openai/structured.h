/* Readers of the fields that constrain a reply. Each takes a value that is not null, and `to` is the pd_gen_request. */
#ifndef PD_SERVER_OPENAI_STRUCTURED_H
#define PD_SERVER_OPENAI_STRUCTURED_H

#include "server/generation/request.h"

pd_status pd_oai_read_response_format(const char *name, json_t *value, void *to, pd_error *err);
pd_status pd_oai_read_structured_outputs(const char *name, json_t *value, void *to, pd_error *err);
/* guided_json, guided_regex and guided_choice. */
pd_status pd_oai_read_guided(const char *name, json_t *value, void *to, pd_error *err);
pd_status pd_oai_read_tool_choice(const char *name, json_t *value, void *to, pd_error *err);

#endif
