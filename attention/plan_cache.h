/* Plans by shape key. A plan can take a second to build, so the cache is given every key that it will be asked for, and
 * fills itself in the background, from disk where it can. It never grows, and a lookup never builds. */
#ifndef PD_ATTENTION_PLAN_CACHE_H
#define PD_ATTENTION_PLAN_CACHE_H

#include "attention/attention.h"
#include "attention/plan_key.h"
#include "base/buffer.h"

enum { PD_PLAN_CACHE_CAPACITY = 1024, PD_PLAN_BUILDERS = 8 };

/* A library's plans. `build` and `load` run on several threads, each with its own `builder` below PD_PLAN_BUILDERS. */
typedef struct {
    void *context;
    pd_status (*build)(void *context, uint32_t builder, const pd_plan_key *key, void **plan, pd_error *err);
    pd_status (*load)(void *context, uint32_t builder, pd_str saved, void **plan, pd_error *err);
    pd_status (*save)(void *plan, pd_buf *out, pd_error *err);
    void (*free)(void *plan);
} pd_plan_maker;

typedef struct pd_plan_cache pd_plan_cache;

/* Keys may repeat. `dir` may be NULL; one that cannot be written only costs the next start its time. */
pd_status pd_plan_cache_new(const pd_plan_maker *maker, const pd_plan_key *keys, size_t n_keys, const char *dir,
                            pd_plan_cache **out, pd_error *err);
/* Waits until every plan is there, or gives the first failure. The functions below come after it. */
pd_status pd_plan_cache_wait(pd_plan_cache *cache, pd_error *err);
/* NULL for a key that the cache was not given. */
void *pd_plan_cache_find(pd_plan_cache *cache, const pd_plan_key *key);
/* The plans in some order, and NULL after the last. */
void *pd_plan_cache_at(const pd_plan_cache *cache, size_t index);
pd_attn_stats pd_plan_cache_stats(const pd_plan_cache *cache);
/* At any time. */
void pd_plan_cache_free(pd_plan_cache *cache);

#endif
