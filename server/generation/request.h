/* A generation request, whatever wire it came over. Decoders fill it with what the client sent and check nothing but
 * types: ranges, UTF-8 and limits are checked once, by pd_gen_start. Zero-initialise it; zero means unset throughout.
 */
#ifndef PD_SERVER_GENERATION_REQUEST_H
#define PD_SERVER_GENERATION_REQUEST_H

#include "base/utf8.h"
#include "device/ops.h"
#include "server/generation/client_json.h"
#include "text/grammar.h"

#include <stdint.h>

enum {
    PD_GEN_MAX_N = 128,        /* samples of one prompt */
    PD_GEN_MAX_CHOICES = 2048, /* prompts times n */
    PD_GEN_MAX_STOPS = 64,
    PD_GEN_MAX_STOP_BYTES = 1024,
    PD_GEN_MAX_STOP_TOKENS = 128,
    PD_GEN_MAX_BIASES = 1024,
    PD_GEN_MAX_SALT_BYTES = 1024,
};

typedef struct {
    bool set;
    bool value;
} pd_opt_bool;

typedef struct {
    bool set;
    int64_t value;
} pd_opt_int;

typedef struct {
    bool set;
    double value;
} pd_opt_real;

typedef struct {
    bool is_text;
    pd_buf text;
    pd_buf token_ids; /* of int32_t */
} pd_gen_prompt;

typedef pd_logit_bias pd_gen_bias;

typedef enum { PD_GEN_TOOL_AUTO, PD_GEN_TOOL_NONE, PD_GEN_TOOL_REQUIRED, PD_GEN_TOOL_NAMED } pd_gen_tool_choice;

/* Owns all that it points to. An append that ran out of memory is noticed by pd_gen_start. */
typedef struct {
    pd_buf model;        /* empty: whichever is served */
    uint32_t tenant;     /* the index of the API key that was used; 0 where the server has none */
    pd_buf cache_salt;   /* narrows the tenant's cache scope */
    uint64_t arrival_ns; /* by pd_now_ns; 0 for now */

    /* Either prompts or messages. */
    pd_buf prompts;                 /* of pd_gen_prompt; see pd_gen_request_add_prompt */
    json_t *messages;               /* an array of messages in OpenAI's form */
    json_t *tools;                  /* an array of tools in OpenAI's form */
    json_t *chat_template_kwargs;   /* an object */
    pd_gen_tool_choice tool_choice; /* with NONE, the reply is not searched for calls */
    pd_buf tool_name;               /* with NAMED */
    bool single_tool_call;          /* calls after the first are dropped */
    bool continue_final_message;
    pd_opt_bool add_generation_prompt; /* true, unless continue_final_message */
    pd_opt_bool add_special_tokens;    /* true for a text prompt, false for messages */
    pd_opt_int truncate_prompt_tokens; /* keeps that many last tokens; -1 for as many as fit */

    pd_opt_int n;
    pd_opt_int max_tokens; /* 0 only with echo or prompt_logprobs; unset: the model's default, or all that fits */
    const char *max_tokens_alias; /* static; for errors, if the client called it so */
    uint32_t default_max_tokens;  /* if not 0, a further cap on an unset max_tokens */
    pd_opt_int min_tokens;
    pd_opt_int seed;
    pd_opt_int priority; /* lower runs first */
    pd_opt_int top_k;    /* 0 and -1 keep all */
    pd_opt_real temperature, top_p, min_p;
    pd_opt_real repetition_penalty, frequency_penalty, presence_penalty;
    pd_buf logit_bias; /* of pd_gen_bias */

    pd_content_spec content; /* see pd_gen_request_constrain */

    bool ignore_eos;
    pd_buf stops;          /* of pd_buf; see pd_gen_request_add_stop */
    pd_buf stop_token_ids; /* of int32_t */
    bool include_stop_str_in_output;
    pd_opt_bool skip_special_tokens; /* true */

    pd_opt_int logprobs;        /* alternatives to report beside each generated token; unset: no logprobs */
    pd_opt_int prompt_logprobs; /* the same for the prompt's tokens */
    bool echo;                  /* each choice's first delta has the prompt's text */
} pd_gen_request;

/* For the fields above that are arrays in a pd_buf. */
#define PD_ITEMS(buf, type) ((type *)(void *)(buf).data)
#define PD_N_ITEMS(buf, type) ((buf).size / sizeof(type))

static inline bool pd_opt_bool_or(pd_opt_bool option, bool unset) { return option.set ? option.value : unset; }
static inline int64_t pd_opt_int_or(pd_opt_int option, int64_t unset) { return option.set ? option.value : unset; }
static inline double pd_opt_real_or(pd_opt_real option, double unset) { return option.set ? option.value : unset; }

static inline const char *pd_gen_max_tokens_name(const pd_gen_request *request) {
    return request->max_tokens_alias ? request->max_tokens_alias : "max_tokens";
}

static inline bool pd_gen_offers_tools(const pd_gen_request *request) {
    return json_array_size(request->tools) && request->tool_choice != PD_GEN_TOOL_NONE;
}

static inline bool pd_gen_must_call(const pd_gen_request *request) {
    return request->tool_choice == PD_GEN_TOOL_REQUIRED || request->tool_choice == PD_GEN_TOOL_NAMED;
}

/* A request has at most one constraint. `field` is static. The first takes over `value`, also on failure; NULL stands
 * for a lack of memory. */
pd_status pd_gen_request_constrain(pd_gen_request *request, pd_content_kind kind, const char *field, json_t *value,
                                   pd_error *err);
pd_status pd_gen_request_constrain_to_schema(pd_gen_request *request, const char *field, pd_str text, pd_error *err);
pd_status pd_gen_request_constrain_to_object(pd_gen_request *request, const char *field, pd_error *err);
/* `choice` is "auto", "none" or "required". */
pd_status pd_gen_request_choose_tools(pd_gen_request *request, pd_str choice, pd_error *err);
pd_status pd_gen_request_name_tool(pd_gen_request *request, pd_str name, pd_error *err);

/* Each adds an empty item for the caller to fill, valid until the next call. NULL: out of memory. */
pd_gen_prompt *pd_gen_request_add_prompt(pd_gen_request *request);
pd_buf *pd_gen_request_add_stop(pd_gen_request *request);
/* Frees the prompts, messages, tools, template arguments and schema, which may be large, and keeps the rest. */
void pd_gen_request_free_input(pd_gen_request *request);
/* Leaves the request zeroed. */
void pd_gen_request_free(pd_gen_request *request);

#endif
