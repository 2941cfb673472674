#ifndef PD_SERVER_GRPC_GENERATE_REQUEST_H
#define PD_SERVER_GRPC_GENERATE_REQUEST_H

#include "server/generation/request.h"

/* What a GenerateRequest asks of its responses. */
typedef struct {
    bool return_prompt_token_ids, continuous_usage;
} pd_grpc_reply_options;

/* Translates an encoded GenerateRequest. The caller frees `out`, also after a failure. Any thread. */
pd_status pd_grpc_read_generate_request(pd_str bytes, pd_gen_request *out, pd_grpc_reply_options *options,
                                        pd_error *err);

#endif
