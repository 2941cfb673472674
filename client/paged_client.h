/* A C client for paged's gRPC services. Link with -lpaged_client; docs/c-client.md has examples.
 *
 * Calls block. One thread at a time may use a client, and any number of clients may run side by side. The library
 * starts no threads, handles no signals and prints nothing.
 *
 * Structs grow only at their ends, and the small ones inside a request not at all. A request begins with its size, so
 * that a program and a library of different versions agree on it; zero every field that you do not set. */
#ifndef PAGED_CLIENT_H
#define PAGED_CLIENT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PD_CLIENT_API __attribute__((visibility("default")))

/* The values are gRPC's. */
typedef enum {
    PD_CLIENT_OK = 0,
    PD_CLIENT_CANCELLED = 1,
    PD_CLIENT_INVALID_ARGUMENT = 3,
    PD_CLIENT_DEADLINE_EXCEEDED = 4,
    PD_CLIENT_NOT_FOUND = 5,
    PD_CLIENT_RESOURCE_EXHAUSTED = 8, /* the queue is full, the request is too large, or memory ran out */
    PD_CLIENT_INTERNAL = 13,
    PD_CLIENT_UNAVAILABLE = 14, /* unreachable, starting or draining; trying later may work */
    PD_CLIENT_UNAUTHENTICATED = 16,
} pd_client_code;

typedef struct pd_client pd_client;

/* `url` is HOST:PORT, grpc://HOST:PORT, http://HOST:PORT or unix:PATH or, for TLS, starts with grpcs:// or https://.
 * `api_key` may be NULL. The first call connects, and a later one reconnects if it has to; a bad URL is that call's
 * error. NULL if resources ran out. */
PD_CLIENT_API pd_client *pd_client_new(const char *url, const char *api_key);
/* NULL is allowed. */
PD_CLIENT_API void pd_client_free(pd_client *client);

/* For TLS, trusts only the authorities in this PEM file; NULL, the default, means the system's. The next call reads it
 * and connects anew. The server's certificate and name are always verified. */
PD_CLIENT_API pd_client_code pd_client_set_ca_file(pd_client *client, const char *path);
/* The deadline of each later call, counted from its start. 0, the default, means none. */
PD_CLIENT_API void pd_client_set_timeout(pd_client *client, uint64_t timeout_ms);
/* Makes the call in progress, if there is one, return PD_CLIENT_CANCELLED; the server stops its work. Safe from any
 * thread and from a signal handler. */
PD_CLIENT_API void pd_client_cancel(pd_client *client);
/* Why the last call failed, or "". Valid until the next call. */
PD_CLIENT_API const char *pd_client_error(const pd_client *client);

typedef struct {
    const char *model;
    const char *server_version;
    uint32_t vocab_size;
    uint32_t max_model_len; /* of a prompt and its continuation together */
    bool has_tokenizer;     /* without one, only token ids go in and out */
    bool has_chat_template;
} pd_client_model;

/* `*model` belongs to the client, and is valid until the next pd_client_info. */
PD_CLIENT_API pd_client_code pd_client_info(pd_client *client, const pd_client_model **model);

typedef struct {
    const char *role; /* "system", "user" or "assistant" */
    const char *content;
} pd_client_message;

/* Unless `given`, the model's default applies. */
typedef struct {
    bool given;
    double value;
} pd_client_real;

typedef struct {
    bool given;
    int64_t value;
} pd_client_int;

/* The fields mean what those of paged.v1.GenerateRequest do. Text is UTF-8. */
typedef struct {
    size_t struct_size; /* sizeof(pd_client_request) */

    /* Give one of these three. */
    const char *prompt;
    const uint32_t *prompt_token_ids;
    size_t n_prompt_token_ids;
    const pd_client_message *messages;
    size_t n_messages;

    uint32_t max_tokens; /* 0: until the model stops or the context is full */
    uint32_t min_tokens;
    uint32_t n; /* choices; 0 means one */
    bool ignore_eos;
    const char *const *stop;
    size_t n_stop;
    const uint32_t *stop_token_ids;
    size_t n_stop_token_ids;

    pd_client_real temperature, top_p, min_p;
    pd_client_real presence_penalty, frequency_penalty, repetition_penalty;
    pd_client_int top_k, seed;

    int32_t priority;
    const char *model;
    const char *cache_salt;
    const char *chat_template_kwargs; /* a JSON object */

    /* At most one of these four holds the text to a form. */
    bool json_object;
    const char *json_schema;
    const char *regex;
    const char *const *choice;
    size_t n_choice;
} pd_client_request;

/* What is new in one choice. The strings are never NULL, end in a NUL, and may hold NULs before that. */
typedef struct {
    uint32_t index; /* of the choice */
    const char *text;
    size_t text_size;
    const char *reasoning;
    size_t reasoning_size;
    const uint32_t *token_ids;
    size_t n_token_ids;
    const char *finish_reason; /* "" until the choice's last delta; then "stop" or "length" */
    /* Zero until the call's last delta. They cover all choices. */
    uint32_t prompt_tokens, completion_tokens, cached_tokens;
} pd_client_delta;

/* Returns false to cancel the call. `delta` is valid until then. Of this library, it may call only pd_client_cancel. */
typedef bool pd_client_on_delta(void *context, const pd_client_delta *delta);

/* Streams a generation through `on_delta`, on the calling thread, and returns when it has ended. */
PD_CLIENT_API pd_client_code pd_client_generate(pd_client *client, const pd_client_request *request,
                                                pd_client_on_delta *on_delta, void *context);

/* ---------------------------------------------------------------- the Attention service */

/* The fields mean what those of paged.v1.Attention's messages do; docs/attention-service.md describes the calls. */

typedef enum {
    PD_CLIENT_F32 = 1,
    PD_CLIENT_F16,
    PD_CLIENT_BF16,
    PD_CLIENT_FP8_E4M3, /* from here on, not for a session's tensors */
    PD_CLIENT_FP8_E5M2,
    PD_CLIENT_BOOL,
    PD_CLIENT_I32,
} pd_client_dtype;

/* Dense and row-major. The shape ends before its first 0, but a session's tensors always have three axes. */
typedef struct {
    pd_client_dtype dtype; /* 0 leaves the tensor out */
    uint32_t shape[4];
    const void *data;
} pd_client_tensor;

typedef struct {
    uint32_t layers, q_heads, kv_heads, head_dim;
    pd_client_dtype kv_dtype;
    uint32_t page_tokens, max_tokens, max_sessions;
    double idle_timeout_seconds;
} pd_client_geometry;

/* `*geometry` belongs to the client, and is valid until the next such call. */
PD_CLIENT_API pd_client_code pd_client_get_geometry(pd_client *client, const pd_client_geometry **geometry);

/* It is the server's, so any client with the same API key can use it. */
typedef struct {
    char id[64];
} pd_client_session;

typedef struct {
    size_t struct_size; /* sizeof(pd_client_session_options) */
    uint32_t left_bound;
    pd_client_real scale;
    bool alibi, bidirectional, rolling;
} pd_client_session_options;

/* `options` may be NULL. */
PD_CLIENT_API pd_client_code pd_client_open(pd_client *client, const pd_client_session_options *options,
                                            pd_client_session *out);
PD_CLIENT_API pd_client_code pd_client_fork(pd_client *client, const pd_client_session *session,
                                            pd_client_session *out);
PD_CLIENT_API pd_client_code pd_client_truncate(pd_client *client, const pd_client_session *session, uint32_t length);
/* Gives a layer's tokens. */
PD_CLIENT_API pd_client_code pd_client_length(pd_client *client, const pd_client_session *session, uint32_t layer,
                                              uint32_t *length);
PD_CLIENT_API pd_client_code pd_client_close(pd_client *client, const pd_client_session *session);

typedef struct {
    size_t struct_size; /* sizeof(pd_client_attend_request) */
    const pd_client_session *session;
    uint32_t layer;
    pd_client_tensor q, k, v;
    void *o;      /* gets as many bytes as q has */
    float *stats; /* gets [tokens][heads]; may be NULL */
} pd_client_attend_request;

/* Sends the requests on one stream, so that the server can batch them. `n_answered`, which may be NULL, tells how many
 * came back. If the server refused the next one, that and the rest have changed nothing. */
PD_CLIENT_API pd_client_code pd_client_attend(pd_client *client, const pd_client_attend_request *requests,
                                              size_t n_requests, size_t *n_answered);

typedef struct {
    const uint32_t *items;
    size_t count;
} pd_client_list;

typedef struct {
    size_t struct_size; /* sizeof(pd_client_sdpa_request) */
    pd_client_tensor q, k, v;
    bool token_major; /* LAYOUT_BSHD */
    pd_client_real scale;
    bool causal, bottom_right, alibi;
    uint32_t left_bound, right_bound;
    pd_client_tensor alibi_slopes, bias, mask;
    pd_client_list q_lengths, kv_lengths, q_offsets, kv_offsets;
    pd_client_tensor k_pages, v_pages;
    float dropout_probability;
    int64_t dropout_seed, dropout_offset;
    pd_client_tensor dropout_mask;
    pd_client_tensor d_o; /* asks for the backward pass too */
    bool deterministic;

    /* The results that are wanted; the others stay NULL. All have the type of q, but for the statistics and d_bias. */
    void *o;
    float *stats;
    void *d_q, *d_k, *d_v, *d_bias;
} pd_client_sdpa_request;

/* One forward pass, or both passes, without a session. */
PD_CLIENT_API pd_client_code pd_client_sdpa(pd_client *client, const pd_client_sdpa_request *request);

#ifdef __cplusplus
}
#endif

#endif
