/* All that a variant runs on is built here, so that no round ever waits for it. */
#include "model/attender_state.h"

#include "base/math.h"

#include <stdlib.h>
#include <string.h>

/* ---------------------------------------------------------------- plans */

static pd_sdpa_desc describe(const pd_attender_state *self, const pd_attend_options *options, pd_attend_kind kind,
                             uint32_t bucket) {
    const pd_attend_geometry *geometry = &self->base.geometry;
    bool is_ragged = kind == PD_ATTEND_CHUNKS;
    uint32_t max_keys = self->table_width * geometry->kv.page_tokens;
    return (pd_sdpa_desc){
        .type = pd_sdpa_type_of(geometry->q_type),
        .kv_type = pd_sdpa_type_of(geometry->kv.type),
        .batch = (int32_t)self->buckets[bucket],
        .q_heads = (int32_t)geometry->n_q_heads,
        .kv_heads = (int32_t)geometry->kv.n_heads,
        .q_len = is_ragged ? (int32_t)self->base.limits.max_rows : 1,
        .kv_len = (int32_t)max_keys,
        .qk_dim = (int32_t)geometry->kv.head_dim,
        .scale = options->scale,
        .alignment = PD_SDPA_BOTTOM_RIGHT,
        .left_bound = options->left_bound < max_keys ? (int32_t)options->left_bound : 0,
        .page_tokens = (int32_t)geometry->kv.page_tokens,
        .n_pages = (int32_t)self->n_entries,
        .max_total_q = is_ragged ? (int32_t)self->base.limits.max_rows : 0,
        .causal = is_ragged && !options->bidirectional,
        .alibi = options->alibi,
        .ragged_q = is_ragged,
        .stats = true,
        .loose_rows = true,
        .invariant = self->base.setup.device.deterministic,
    };
}

/* The two kinds compile side by side. Their other buckets then mostly find those kernels in the driver's cache. */
static pd_status get_plans(pd_attender_state *self, const pd_attend_options *options, pd_attend_variant *variant,
                           pd_error *err) {
    pd_sdpa_backend backend = self->base.setup.backend;
    for (uint32_t bucket = 0; bucket < PD_N_ATTEND_BUCKETS; bucket++) {
        pd_sdpa_desc descs[PD_N_ATTEND_KINDS];
        for (pd_attend_kind kind = 0; kind < PD_N_ATTEND_KINDS; kind++) {
            descs[kind] = describe(self, options, kind, bucket);
            pd_sdpa_request_plan(self->context, &descs[kind], backend, NULL);
        }
        for (pd_attend_kind kind = 0; kind < PD_N_ATTEND_KINDS; kind++) {
            pd_sdpa_plan **plan = &variant->plans[kind][bucket];
            PD_TRY(pd_sdpa_check(pd_sdpa_get_plan(self->context, &descs[kind], backend, plan), err));
        }
    }
    return PD_OK;
}

/* Older variants keep the smaller ones, which a round may be using. */
static pd_status find_workspace(pd_attender_state *self, pd_attend_variant *variant, pd_error *err) {
    size_t bytes = 1;
    for (pd_attend_kind kind = 0; kind < PD_N_ATTEND_KINDS; kind++)
        for (uint32_t bucket = 0; bucket < PD_N_ATTEND_BUCKETS; bucket++)
            bytes = PD_MAX(bytes, pd_sdpa_workspace_bytes(variant->plans[kind][bucket]));
    pd_buf *all = &self->workspaces;
    if (bytes > self->workspace_bytes) {
        void *fresh;
        bytes = PD_MAX(bytes, 2 * self->workspace_bytes);
        PD_TRY(pd_sdpa_check(pd_sdpa_alloc(self->context, bytes, &fresh), err));
        pd_buf_append(all, &fresh, sizeof fresh);
        if (all->failed) {
            all->failed = false;
            pd_sdpa_free(self->context, fresh);
            return pd_fail_no_memory(err);
        }
        self->workspace_bytes = bytes;
    }
    memcpy(&variant->workspace, all->data + all->size - sizeof(void *), sizeof(void *));
    return PD_OK;
}

static void release_plans(pd_attend_variant *variant) {
    for (pd_attend_kind kind = 0; kind < PD_N_ATTEND_KINDS; kind++)
        for (uint32_t bucket = 0; bucket < PD_N_ATTEND_BUCKETS; bucket++) pd_sdpa_release(variant->plans[kind][bucket]);
}

/* ---------------------------------------------------------------- batchers */

static pd_status replace_batcher(const pd_attender_state *self, const pd_attend_options *options, pd_kept_batcher *kept,
                                 pd_error *err) {
    const pd_attend_setup *setup = &self->base.setup;
    pd_sdpa_desc d = describe(self, options, PD_ATTEND_CHUNKS, PD_N_ATTEND_BUCKETS - 1);
    pd_sdpa_config config = {.device = setup->device.kind == PD_DEVICE_CPU ? PD_SDPA_CPU : PD_SDPA_CUDA,
                             .threads = setup->device.n_threads,
                             .plan_dir = setup->plan_dir};
    pd_sdpa_batcher_desc desc = {.backend = setup->backend,
                                 .type = d.type,
                                 .kv_type = d.kv_type,
                                 .q_heads = d.q_heads,
                                 .kv_heads = d.kv_heads,
                                 .dim = d.qk_dim,
                                 .page_tokens = d.page_tokens,
                                 .n_pages = d.n_pages,
                                 .max_batch = d.batch,
                                 .max_total_q = d.max_total_q,
                                 .max_kv_len = d.kv_len,
                                 .left_bound = d.left_bound,
                                 .scale = d.scale,
                                 .invariant = d.invariant};
    pd_sdpa_batcher_free(kept->batcher);
    kept->options = *options;
    return pd_sdpa_check(pd_sdpa_batcher_new(&config, &desc, &kept->batcher), err);
}

static pd_status find_batcher(pd_attender_state *self, const pd_attend_options *options, pd_attend_variant *variant,
                              pd_error *err) {
    pd_kept_batcher *unused = NULL;
    for (pd_kept_batcher *kept = self->batchers; kept < self->batchers + PD_COUNT(self->batchers); kept++) {
        if (kept->batcher && pd_attend_options_equal(&kept->options, options)) variant->batcher = kept;
        if (!atomic_load(&kept->n_variants) && (!unused || !kept->batcher)) unused = kept;
    }
    if (!variant->batcher) {
        if (!unused)
            return pd_fail(err, PD_BUSY, "the open sessions already have %zu different sets of options",
                           PD_COUNT(self->batchers));
        PD_TRY(replace_batcher(self, options, unused, err));
        variant->batcher = unused;
    }
    atomic_fetch_add(&variant->batcher->n_variants, 1);
    return PD_OK;
}

/* ---------------------------------------------------------------- life */

pd_status pd_attend_variant_new(pd_attender_state *self, const pd_attend_options *options, pd_attend_variant **out,
                                pd_error *err) {
    pd_attend_variant *variant = calloc(1, sizeof *variant);
    if (!variant) return pd_fail_no_memory(err);
    pd_error cause;
    pd_status status = get_plans(self, options, variant, &cause);
    if (status == PD_OK)
        status = find_workspace(self, variant, &cause);
    else if (status == PD_UNSUPPORTED && !options->alibi && !options->bidirectional)
        status = find_batcher(self, options, variant, &cause);
    if (status != PD_OK) {
        pd_attend_variant_free(variant);
        if (status == PD_UNSUPPORTED) pd_error_prefix(&cause, "this device, pool and back end cannot run the session");
        return pd_fail(err, status, "%s", cause.message);
    }
    *out = variant;
    return PD_OK;
}

void pd_attend_variant_free(pd_attend_variant *variant) {
    release_plans(variant);
    if (variant->batcher) atomic_fetch_sub(&variant->batcher->n_variants, 1);
    free(variant);
}
