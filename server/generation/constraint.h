/* A request's constraint on its replies: a response format, or tool calls that are held to their schemas. */
#ifndef PD_SERVER_GENERATION_CONSTRAINT_H
#define PD_SERVER_GENERATION_CONSTRAINT_H

#include "server/generation/prompts.h"

/* What the request lends to the engine, which makes a matcher for each choice. */
typedef struct {
    pd_constraint base;
    pd_grammar *grammar; /* NULL if the reply is free */
    pd_matcher *matcher; /* only in the engine's copies */
    uint32_t n_words;
} pd_gen_constraint;

/* How the replies to a valid request are parsed. */
pd_reply_format pd_gen_reply_format(const pd_generator_config *config, const pd_gen_request *request);
bool pd_gen_is_constrained(const pd_gen_request *request);

/* For a worker, once the prompts of a constrained request have been prepared. Unless it `may_compile`, the grammar
 * stays NULL if the cache lacks it. Release the grammar when the constraint is no longer lent. */
pd_status pd_gen_constraint_make(const pd_generator *generator, const pd_gen_request *request,
                                 const pd_gen_encoded *prompt, bool may_compile, pd_gen_constraint *out, pd_error *err);

#endif
