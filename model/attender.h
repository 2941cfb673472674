/* The device work of attention sessions: all that the engine's sessions see of a device and of the pool's memory. It
 * has a stream of its own, so it runs beside a model's steps, on pages that those do not name. */
#ifndef PD_MODEL_ATTENDER_H
#define PD_MODEL_ATTENDER_H

#include "attention/paged_attention.h"
#include "model/kv_memory.h"

typedef struct {
    float scale;         /* above 0 */
    uint32_t left_bound; /* keys visible to a query, its own included; 0 for all */
    bool alibi;
    bool bidirectional; /* every query sees every key */
} pd_attend_options;

static inline bool pd_attend_options_equal(const pd_attend_options *a, const pd_attend_options *b) {
    return a->scale == b->scale && a->left_bound == b->left_bound && a->alibi == b->alibi &&
           a->bidirectional == b->bidirectional;
}

/* What it takes to attend with one set of options: on a GPU, its plans. */
typedef struct pd_attend_variant pd_attend_variant;

/* Dense [token][head][dim], in host memory that need not be aligned. */
typedef struct {
    const void *data;
    pd_dtype type;
} pd_host_rows;

/* A call's part in a round. Positions count from the start of pages[0]. */
typedef struct {
    const pd_attend_variant *variant;
    uint32_t layer;
    const int32_t *pages;

    pd_host_rows k, v; /* finite in the pool's type */
    uint32_t first_new, n_new;

    pd_host_rows q; /* the last n_queries positions of the first n_keys */
    uint32_t n_queries, n_keys;
    void *o;      /* in q's type */
    float *stats; /* [query][head]; may be NULL */
} pd_attend_piece;

/* First the copies, in order; then every piece's keys and values are stored; then the queries run. */
typedef struct {
    const pd_page_copy *copies;
    uint32_t n_copies;
    const pd_attend_piece *pieces;
    uint32_t n_pieces;
} pd_attend_round;

typedef struct {
    uint32_t n_layers, n_q_heads;
    pd_kv_format kv;
    pd_dtype q_type;               /* what queries are converted to */
    uint8_t groups[PD_MAX_LAYERS]; /* each layer's page table */
    uint32_t n_groups;
} pd_attend_geometry;

typedef struct {
    uint32_t max_pieces; /* in a round */
    uint32_t max_rows;   /* of a round's queries, and of its new keys; more than max_pieces */
    uint32_t max_keys;   /* of a piece */
} pd_attend_limits;

/* How the device was chosen, for whoever opens another like it. */
typedef struct {
    pd_device_config device;
    pd_sdpa_backend backend;
    const char *plan_dir; /* NULL for none */
} pd_attend_setup;

typedef struct pd_attender pd_attender;

typedef struct {
    /* May take seconds, and may run beside `run`; one thread makes all these calls. The first also allocates the
     * memory for rounds. Refuses what the device cannot do, with the reason. */
    pd_status (*new_variant)(pd_attender *attender, const pd_attend_options *options, pd_attend_variant **out,
                             pd_error *err);
    /* For any thread, once no round names it. */
    void (*free_variant)(pd_attender *attender, pd_attend_variant *variant);
    bool (*gives_stats)(const pd_attend_variant *variant);
    /* Returns when the results are in place. One thread makes all these calls. Any failure is fatal. */
    pd_status (*run)(pd_attender *attender, const pd_attend_round *round, pd_error *err);
} pd_attender_ops;

struct pd_attender {
    const pd_attender_ops *ops;
    pd_attend_geometry geometry;
    pd_attend_limits limits;
    pd_attend_setup setup;
};

static inline float pd_attend_default_scale(const pd_attender *attender) {
    return (float)(1 / __builtin_sqrt(attender->geometry.kv.head_dim));
}

/* Borrows the pool, and copies the rest. It takes nothing of the device until the first variant is made. A session can
 * have `max_keys` tokens. */
pd_status pd_attender_new(const pd_attend_setup *setup, const pd_model_config *config, const pd_kv_memory *kv,
                          uint32_t max_keys, pd_attender **out, pd_error *err);
/* Builds what sessions with the default options need, or says why there can be none. */
pd_status pd_attender_warm_up(pd_attender *attender, pd_error *err);
/* After its variants. Takes NULL. */
void pd_attender_free(pd_attender *attender);

#endif
