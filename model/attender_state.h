/* The attender's inside: attender.c has its device and memory, attender_variant.c its plans, and attender_round.c
 * uses them.
 *
 * To the attention library the whole pool is one array of pages: a layer's page p is entry p + 2 * slab * n_pages of
 * the first layer's keys, or of its values. So calls on different layers run as one batch. */
#ifndef PD_MODEL_ATTENDER_STATE_H
#define PD_MODEL_ATTENDER_STATE_H

#include "attention/sdpa/sdpa.h"
#include "base/buffer.h"
#include "model/attender.h"

#include <stdatomic.h>

/* In a ragged plan, a single query would take a whole block of them. */
typedef enum { PD_ATTEND_DECODES, PD_ATTEND_CHUNKS, PD_N_ATTEND_KINDS } pd_attend_kind;
enum { PD_N_ATTEND_BUCKETS = 3 };

/* A batcher runs what a GPU has no plans for: FP8 pools, deterministic results and our own kernels. It gives no
 * statistics. It has memory of its own and freeing it waits for the device, so a few are kept for later variants. */
typedef struct {
    pd_sdpa_batcher *batcher;
    pd_attend_options options;
    atomic_uint n_variants;
} pd_kept_batcher;

enum { PD_MAX_KEPT_BATCHERS = 8 };

struct pd_attend_variant {
    pd_kept_batcher *batcher; /* in place of the rest, or NULL */
    pd_sdpa_plan *plans[PD_N_ATTEND_KINDS][PD_N_ATTEND_BUCKETS];
    void *workspace; /* enough for each; it is the attender's */
};

/* On the CPU the two are the same. */
typedef struct {
    void *host, *device;
} pd_mirror;

typedef struct {
    pd_attender base;
    const pd_kv_memory *kv;
    uint32_t buckets[PD_N_ATTEND_BUCKETS]; /* sequences in a plan, rising to max_pieces */
    /* Both are rounded up, so that a saved plan outlives a change of the pool's size. */
    uint32_t table_width; /* in pages */
    uint64_t n_entries;

    /* From the first variant on. */
    pd_device *device;
    pd_sdpa_context *context;
    pd_mirror new_rows, slots;                   /* [row][K, then V], and the rows' positions and pages */
    pd_mirror lists, table, queries, out, stats; /* of one batch */
    int32_t *faults;
    const pd_attend_piece **sorted;
    pd_sdpa_sequence *sequences;
    pd_kept_batcher batchers[PD_MAX_KEPT_BATCHERS];
    pd_buf workspaces; /* of pointers, each to at least twice the bytes of the one before */
    size_t workspace_bytes;
} pd_attender_state;

enum { PD_SLOT_POSITIONS, PD_SLOT_PAGES, PD_SLOT_OWNERS, PD_N_SLOT_LISTS };
enum { PD_BATCH_QUERIES, PD_BATCH_KEYS, PD_BATCH_OFFSETS, PD_N_BATCH_LISTS };

/* The words from one of a batch's lists to the next, which keeps them aligned to 16 bytes. */
static inline size_t pd_attender_list_words(const pd_attender_state *self) {
    return ((size_t)self->base.limits.max_pieces + 4) / 4 * 4;
}

pd_status pd_attend_variant_new(pd_attender_state *self, const pd_attend_options *options, pd_attend_variant **out,
                                pd_error *err);
void pd_attend_variant_free(pd_attend_variant *variant);
pd_status pd_attender_run(pd_attender *attender, const pd_attend_round *round, pd_error *err);

#endif
