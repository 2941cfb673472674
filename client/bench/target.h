/* The server under test: what it says of itself, and one way to generate whichever protocol it speaks. */
#ifndef PD_CLIENT_BENCH_TARGET_H
#define PD_CLIENT_BENCH_TARGET_H

#include "client/core/collected.h"
#include "client/paged_client.h"

typedef struct {
    const char *url, *api_key, *ca_file;
    const char *model;      /* NULL: the first that the server lists */
    const char *path;       /* HTTP only; NULL means /v1/completions. One that ends in chat/completions is a chat */
    const char *extra_body; /* HTTP only; a JSON object whose members join or replace those of each request */
    uint32_t vocab_size, max_model_len; /* 0: ask the server */
    bool text_prompts;                  /* even if token ids could be sent */
    bool attention;                     /* gRPC only; a request is an Attention session */
    uint64_t timeout_ms;                /* of each request; 0 means none */
    double ready_seconds;               /* how long to wait for the server to come up */
    pd_client_request sampling;         /* all but the prompt and its length */
} pd_target_options;

/* What a reply has told so far. Zero-initialise it. */
typedef struct {
    uint32_t n_streamed; /* tokens; where a server does not say, one for each piece of text */
    uint32_t prompt_tokens, completion_tokens, cached_tokens; /* from its usage, or 0 */
    bool is_finished;
} pd_bench_reply;

typedef struct pd_target pd_target;

typedef struct {
    const char *name;
    /* Fills in what the options left open. */
    pd_status (*describe)(pd_target *target, pd_error *err);
    /* NULL if memory ran out. */
    pd_call *(*send)(pd_target *target, const pd_client_request *request, pd_call_handler handler);
    pd_status (*read)(const pd_target *target, pd_str data, pd_bench_reply *reply, pd_error *err);
} pd_target_protocol;

extern const pd_target_protocol pd_grpc_protocol, pd_openai_protocol, pd_attention_protocol;

/* Fields of a request that some OpenAI-compatible servers refuse. */
enum { PD_REFUSES_IGNORE_EOS = 1, PD_REFUSES_STREAM_OPTIONS = 2 };

struct pd_target {
    pd_target_options options;
    const pd_target_protocol *protocol;
    uv_loop_t loop;
    uv_signal_t signals[2];
    bool interrupted; /* by SIGINT or SIGTERM, which the target catches while it is open */
    pd_channel *channel;

    pd_buf model;
    uint32_t vocab_size, max_model_len; /* 0 if unknown */
    bool is_chat, sends_text;
    bool counts_tokens;      /* an HTTP server that gives its usage with every event */
    unsigned refused_fields; /* left out of later requests */
    struct json_t *extra_body;

    pd_client_geometry geometry; /* these three for the Attention service */
    pd_buf noise;                /* what queries, keys and values are cut from */
    size_t n_sessions;           /* that have yet to be closed, even if their requests are over */
};

/* Borrows the options' text. */
pd_status pd_target_open(const pd_target_options *options, pd_target **out, pd_error *err);
/* NULL is allowed. */
void pd_target_close(pd_target *target);

/* Returns whether `refusal` names a field that requests can do without; from then on they do. */
bool pd_target_adapt(pd_target *target, const pd_error *refusal, unsigned refused_when_sent);

enum { PD_DESCRIBE_TIMEOUT_MS = 10000 };
/* For the protocols: runs a call, whose handler is pd_collector(collected), to its end. */
pd_status pd_target_wait(pd_target *target, pd_call *call, pd_collected *collected, pd_error *err);

#endif
