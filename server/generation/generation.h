/* What gRPC and HTTP share: one validation, templates and tokenizing on worker threads, the engine, and the way back
 * from tokens to text. Every call and callback is on the loop's thread, unless stated. */
#ifndef PD_SERVER_GENERATION_GENERATION_H
#define PD_SERVER_GENERATION_GENERATION_H

#include "engine/engine.h"
#include "model/generation_defaults.h"
#include "server/generation/delta.h"
#include "server/generation/request.h"
#include "server/generation/workers.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

#include <uv.h>

typedef struct pd_generator pd_generator;   /* one per served model */
typedef struct pd_generation pd_generation; /* one per request */

/* The struct is copied; all that it points to is borrowed until the generator has closed. */
typedef struct {
    pd_engine *engine;                     /* the generator becomes its owner thread and sets its wake callback */
    const pd_tokenizer *tokenizer;         /* NULL: token ids in and out */
    const pd_chat_template *chat_template; /* NULL: messages are refused */
    bool escape_special_tokens;            /* only the template's own text may become special tokens */
    bool attention_only;                   /* there are no weights, so every generation is refused */
    pd_reply_format reply_format;
    pd_generation_defaults defaults;

    const char *const *names; /* at least one; replies and metrics carry the first */
    size_t n_names;
    const char *root; /* the model as the command line named it */
    uint32_t vocab_size;

    /* Lasts across restarts and tells tenants' caches apart: the API keys, or digests of them, indexed by a
     * request's tenant. Without keys there are none, and every request is tenant 0. */
    const char *const *tenant_scopes;
    size_t n_tenants;
    double queue_timeout_s; /* for a prompt to start, and for a new grammar's turn to be compiled */

    /* For vllm:cache_config_info. */
    bool prefix_caching;
    const char *kv_type_name;
} pd_generator_config;

pd_status pd_generator_new(uv_loop_t *loop, const pd_generator_config *config, pd_generator **out, pd_error *err);
/* Every generation must have been freed. Waits for the worker threads and lets go of the engine; the memory is freed
 * the next time that the loop runs. The generator keeps the loop alive until then. Takes NULL. */
void pd_generator_close(pd_generator *generator);

/* These three are for any thread. */
const pd_generator_config *pd_generator_get_config(const pd_generator *generator);
/* The most that a prompt and its reply may hold together. */
uint32_t pd_generator_max_model_len(const pd_generator *generator);
/* PD_NOT_FOUND unless `name` is empty or one of the served names. */
pd_status pd_generator_check_model(const pd_generator *generator, pd_str name, pd_error *err);

/* For other work that is too slow for the loop, such as parsing a large body. */
pd_workers *pd_generator_workers(pd_generator *generator);
/* Like pd_gen_request_free, but large messages, which take long to free, go to a worker. */
void pd_generator_discard(pd_generator *generator, pd_gen_request *request);
/* Ends with PD_BUSY each generation that has been queued for too long, with no prompt started. Calls `ended`. */
void pd_generator_expire_queued(pd_generator *generator);
/* For ids. Not secret. */
uint64_t pd_generator_random(pd_generator *generator);
/* For counting what happens outside a generation, such as a refusal. */
struct pd_metrics *pd_generator_metrics(pd_generator *generator);
/* Appends the Prometheus text exposition. Never waits for a step. */
void pd_generator_write_metrics(const pd_generator *generator, pd_buf *out);

/* No callback runs inside the calls below. Any of them may call pd_generation_free. */
typedef struct {
    /* The engine has queued every prompt, so only a fault can still fail the request: the time for a stream's
     * headers. May be NULL. */
    void (*accepted)(void *user);
    void (*delta)(void *user, const pd_gen_delta *delta);
    /* The last callback, also without `accepted`. `error` is NULL once every choice has finished. */
    void (*ended)(void *user, const pd_error *error);
} pd_gen_callbacks;

/* Takes over what `request` holds and leaves it zeroed, also on failure. Borrows `callbacks`. A refusal comes from here
 * (then no callback follows) or, if it needs the tokenizer, through `ended`: PD_INVALID or PD_UNSUPPORTED for bad
 * input, PD_NOT_FOUND for another model's name, PD_BUSY for a full queue, PD_UNAVAILABLE if the engine has failed. */
pd_status pd_gen_start(pd_generator *generator, pd_gen_request *request, const pd_gen_callbacks *callbacks, void *user,
                       pd_generation **out, pd_error *err);
/* Call it once for each generation: after `ended`, or before, which cancels it. No callback follows. Takes NULL. */
void pd_generation_free(pd_generation *generation);
/* For a reader that has stalled. The deltas of the steps in flight still come. */
void pd_generation_set_paused(pd_generation *generation, bool paused);
/* Over all prompts and choices, so far. */
pd_gen_usage pd_generation_usage(const pd_generation *generation);
/* Prompts times n. */
uint32_t pd_generation_n_choices(const pd_generation *generation);

#endif
