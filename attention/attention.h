/* Causal attention over a paged KV pool, for the ragged batch of one step. Plan once a step, run once a layer. */
#ifndef PD_ATTENTION_ATTENTION_H
#define PD_ATTENTION_ATTENTION_H

#include "device/device.h"

enum {
    PD_MAX_KV_GROUPS = 8,       /* groups of layers that share a page table */
    PD_MAX_STEPS_IN_FLIGHT = 2, /* a batch's staging memory is reused this many batches later */
};

typedef struct pd_attn pd_attn;

/* The CPU has only the native back end. */
typedef enum { PD_ATTN_AUTO, PD_ATTN_CUDNN, PD_ATTN_NATIVE } pd_attn_choice;

typedef struct {
    pd_attn_choice choice;
    pd_kv_format kv;
    uint32_t n_q_heads;
    float scale;
    uint32_t n_groups;
    uint32_t windows[PD_MAX_KV_GROUPS];    /* keys visible to a query, its own included; 0 for all */
    uint32_t max_seqs, max_rows, max_keys; /* of a batch, a batch and a sequence */
    const char *plan_dir;                  /* where plans are saved between runs; NULL for nowhere */
} pd_attn_config;

/* Its queries are its last n_queries positions. Their keys are in the pool when a layer runs, and the earlier keys when
 * the batch is prepared. */
typedef struct {
    uint32_t n_queries, n_keys;
    const int32_t *pages[PD_MAX_KV_GROUPS]; /* host memory; pages that have left the window name the dummy page, 0 */
} pd_attn_seq;

/* Sequences are sorted by n_queries, fewest first, and their rows follow each other in that order. */
typedef struct {
    const pd_attn_seq *seqs;
    uint32_t n_seqs;
    uint32_t n_rows; /* may exceed the queries only when every sequence has one, and is then a pd_attn_decode_bucket */
} pd_attn_batch;

typedef struct {
    uint64_t hits, misses; /* a miss is a plan that had to be built or loaded */
    uint64_t loads;        /* the misses that a saved plan served */
    uint64_t build_ns;
    uint32_t n_plans;
} pd_attn_stats;

/* The rows that a step of n_seqs decodes is padded to, so that few plans and graphs serve every batch. Spare rows
 * cost little while reading weights is the limit, and a graph takes megabytes of host memory. */
static inline uint32_t pd_attn_decode_bucket(uint32_t n_seqs) {
    uint32_t multiple = n_seqs <= 1 ? 1 : n_seqs <= 16 ? 8 : n_seqs <= 64 ? 16 : n_seqs <= 192 ? 32 : 64;
    return (n_seqs + multiple - 1) / multiple * multiple;
}

/* Refuses what the chosen back end cannot do, with the reason. Plans may go on building in the background, beside the
 * loading of weights, until pd_attn_ready. Borrows the device. Rows up to pd_attn_decode_bucket(max_seqs) are allowed
 * even beyond max_rows. */
pd_status pd_attn_new(pd_device *device, const pd_attn_config *config, pd_attn **out, pd_error *err);
/* Waits for the plans and allocates the workspace. Nothing is built or allocated afterwards. */
pd_status pd_attn_ready(pd_attn *attn, pd_error *err);
void pd_attn_free(pd_attn *attn);

/* Makes `batch` the one that later runs work on, in stream order. Keeps no pointer into it. */
void pd_attn_prepare(pd_attn *attn, const pd_attn_batch *batch);
/* `q` and `out` are [row][head][dim] activations. Recorded in a graph after a batch of decodes, it replays rightly
 * after any batch of decodes with the same n_rows. Failures stick to the device. */
void pd_attn_run(pd_attn *attn, uint32_t group, const pd_kv_layer *layer, const void *q, void *out);

/* For the log: which kernels serve which shapes. */
const char *pd_attn_description(const pd_attn *attn);
pd_attn_stats pd_attn_get_stats(const pd_attn *attn);

#endif
