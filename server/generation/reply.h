/* One choice's way from tokens to text: detokenizer, then stop strings, then reasoning and tool calls. */
#ifndef PD_SERVER_GENERATION_REPLY_H
#define PD_SERVER_GENERATION_REPLY_H

#include "base/random.h"
#include "server/generation/prompts.h"
#include "text/detokenizer.h"
#include "text/stop_matcher.h"

/* What a delta points to. One serves all replies, so that a token allocates nothing. Zero-initialise it. */
typedef struct {
    pd_buf decoded, released, content, reasoning;
    pd_buf calls;    /* of pd_gen_call_piece */
    pd_buf call_ids; /* of equal length, back to back */
    pd_rng *rng;     /* for those ids; borrowed */
} pd_gen_scratch;

void pd_gen_scratch_free(pd_gen_scratch *scratch);

typedef struct {
    const pd_tokenizer *tokenizer; /* NULL: there is no text */
    const pd_gen_request *request;
    pd_reply_format format;
    pd_detokenizer detokenizer;
    pd_stop_matcher *stops;  /* NULL without stop strings */
    pd_reply_parser *parser; /* NULL if all text is content */
} pd_gen_reply;

/* Borrows `request`. Close the reply also after a failure. */
pd_status pd_gen_reply_open(pd_gen_reply *reply, const pd_generator_config *config, const pd_gen_request *request,
                            pd_reply_format format, const pd_gen_encoded *prompt, pd_error *err);
/* Takes a zeroed or closed reply too. */
void pd_gen_reply_close(pd_gen_reply *reply);

/* Takes a TOKEN event, and fills in the delta's texts, calls, and finish and stop reasons. */
pd_status pd_gen_reply_push(pd_gen_reply *reply, const pd_engine_event *event, pd_gen_scratch *scratch,
                            pd_gen_delta *delta, pd_error *err);

#endif
