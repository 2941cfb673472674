/* A choice's deltas, joined into one for a reply that is not streamed. */
#ifndef PD_SERVER_OPENAI_JOINED_H
#define PD_SERVER_OPENAI_JOINED_H

#include "server/generation/delta.h"

/* Zero-initialise it. */
typedef struct {
    pd_gen_delta delta; /* whole once the choice has finished; it points into the rest */
    pd_buf text, reasoning, token_ids, logprobs, stop_string;
    pd_buf calls;     /* of pd_gen_call_piece, one for each call */
    pd_buf call_text; /* each call's id, name and arguments, back to back */
} pd_oai_joined;

/* False if memory ran out. */
bool pd_oai_join(pd_oai_joined *joined, const pd_gen_delta *delta);
void pd_oai_joined_free(pd_oai_joined *joined);

#endif
