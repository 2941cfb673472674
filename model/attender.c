#include "model/attender_state.h"

#include "base/math.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_PIECES = 256,
    MIN_PIECES = 16,
    MAX_TABLE_ENTRIES = 1 << 22, /* of a batch's page tables; it has fewer sequences where they are very long */
    GPU_ROWS = 2048,
    CPU_ROWS = 512,
    CACHED_PLANS = 256,
    GPU_HEAD_MULTIPLE = 16, /* these two are store_kv's */
    GPU_MAX_HEAD_DIM = 512,
};

static uint64_t power_of_two_from(uint64_t least) {
    uint64_t power = 1;
    while (power < least) power *= 2;
    return power;
}

/* ---------------------------------------------------------------- the device, and the memory for rounds */

static pd_status allocate(pd_device *device, size_t bytes, pd_mirror *out, pd_error *err) {
    PD_TRY(device->ops->alloc(device, bytes, &out->device, err));
    out->host = out->device;
    return device->kind == PD_DEVICE_CPU ? PD_OK : device->ops->alloc_host(device, bytes, &out->host, err);
}

static pd_status allocate_all(pd_attender_state *self, pd_error *err) {
    const pd_attend_geometry *geometry = &self->base.geometry;
    pd_device *device = self->device;
    size_t n_rows = self->base.limits.max_rows, n_pieces = self->base.limits.max_pieces;
    size_t head_bytes = geometry->kv.head_dim * pd_dtype_size(geometry->q_type);
    pd_device_limits for_store = {
        .max_rows = 1, .max_inputs = geometry->kv.head_dim, .max_outputs = 1, .max_logit_rows = 1, .vocab_size = 1};
    PD_TRY(device->ops->reserve(device, &for_store, err));
    PD_TRY(allocate(device, n_rows * 2 * geometry->kv.n_heads * head_bytes, &self->new_rows, err));
    PD_TRY(allocate(device, n_rows * PD_N_SLOT_LISTS * sizeof(int32_t), &self->slots, err));
    PD_TRY(allocate(device, pd_attender_list_words(self) * PD_N_BATCH_LISTS * sizeof(int32_t), &self->lists, err));
    PD_TRY(allocate(device, n_pieces * self->table_width * sizeof(int32_t), &self->table, err));
    PD_TRY(allocate(device, n_rows * geometry->n_q_heads * head_bytes, &self->queries, err));
    PD_TRY(allocate(device, n_rows * geometry->n_q_heads * head_bytes, &self->out, err));
    PD_TRY(allocate(device, n_rows * geometry->n_q_heads * sizeof(float), &self->stats, err));
    return device->ops->alloc(device, sizeof *self->faults, (void **)&self->faults, err);
}

static pd_status check_support(const pd_attender_state *self, pd_error *err) {
    uint32_t head_dim = self->kv->format.head_dim;
    if (self->base.setup.device.kind != PD_DEVICE_CPU && (head_dim % GPU_HEAD_MULTIPLE || head_dim > GPU_MAX_HEAD_DIM))
        return pd_fail(err, PD_UNSUPPORTED, "on a GPU, a head size of %u is not supported", head_dim);
    if (self->n_entries > INT32_MAX)
        return pd_fail(err, PD_UNSUPPORTED, "the KV pool has too many pages for sessions: raise --block-size");
    return PD_OK;
}

static pd_status open_device(pd_attender_state *self, pd_error *err) {
    PD_TRY(check_support(self, err));
    pd_device *device;
    PD_TRY(pd_device_open(&self->base.setup.device, &device, err));
    self->device = device;
    pd_sdpa_config config = {.cache_capacity = CACHED_PLANS, .plan_dir = self->base.setup.plan_dir};
    pd_status status = allocate_all(self, err);
    if (status == PD_OK) status = pd_sdpa_context_on(self->device, &config, &self->context, err);
    if (status == PD_OK) return PD_OK;
    pd_device_close(self->device);
    self->device = NULL;
    return status;
}

static pd_status new_variant(pd_attender *attender, const pd_attend_options *options, pd_attend_variant **out,
                             pd_error *err) {
    pd_attender_state *self = (pd_attender_state *)attender;
    if (!self->device) PD_TRY(open_device(self, err));
    return pd_attend_variant_new(self, options, out, err);
}

static void free_variant(pd_attender *attender, pd_attend_variant *variant) {
    (void)attender;
    pd_attend_variant_free(variant);
}

static bool gives_stats(const pd_attend_variant *variant) { return !variant->batcher; }

/* ---------------------------------------------------------------- life */

static void choose_limits(pd_attender_state *self, uint32_t max_keys) {
    uint32_t page_tokens = self->kv->format.page_tokens;
    uint32_t max_rows = self->base.setup.device.kind == PD_DEVICE_CPU ? CPU_ROWS : GPU_ROWS;
    max_keys = (uint32_t)PD_MIN(max_keys, (uint64_t)self->kv->layout.n_pages * page_tokens);
    self->table_width = (uint32_t)PD_DIV_UP(power_of_two_from(PD_MAX(max_keys, max_rows)), page_tokens);
    self->n_entries = power_of_two_from((uint64_t)self->kv->layout.n_pages * 2 * self->kv->group_size);
    uint32_t max_pieces = PD_MAX(MIN_PIECES, PD_MIN(MAX_TABLE_ENTRIES / self->table_width, MAX_PIECES));
    self->base.limits = (pd_attend_limits){.max_pieces = max_pieces, .max_rows = max_rows, .max_keys = max_keys};
    memcpy(self->buckets, (uint32_t[PD_N_ATTEND_BUCKETS]){1, MIN_PIECES, max_pieces}, sizeof self->buckets);
}

pd_status pd_attender_new(const pd_attend_setup *setup, const pd_model_config *config, const pd_kv_memory *kv,
                          uint32_t max_keys, pd_attender **out, pd_error *err) {
    static const pd_attender_ops ops = {new_variant, free_variant, gives_stats, pd_attender_run};
    pd_attender_state *self = calloc(1, sizeof *self);
    if (!self) return pd_fail_no_memory(err);
    self->kv = kv;
    self->base = (pd_attender){
        .ops = &ops,
        .setup = *setup,
        .geometry = {.n_layers = config->n_layers,
                     .n_q_heads = config->n_q_heads,
                     .kv = kv->format,
                     .q_type = setup->device.kind == PD_DEVICE_CPU ? PD_F32 : setup->device.dtype,
                     .n_groups = kv->layout.n_groups},
    };
    for (uint32_t i = 0; i < config->n_layers; i++) self->base.geometry.groups[i] = (uint8_t)kv->places[i].group;
    choose_limits(self, max_keys);
    self->base.setup.plan_dir = setup->plan_dir ? strdup(setup->plan_dir) : NULL;
    self->sorted = calloc(self->base.limits.max_pieces, sizeof(pd_attend_piece *));
    self->sequences = calloc(self->base.limits.max_pieces, sizeof *self->sequences);
    if (!self->sorted || !self->sequences || (setup->plan_dir && !self->base.setup.plan_dir)) {
        pd_attender_free(&self->base);
        return pd_fail_no_memory(err);
    }
    *out = &self->base;
    return PD_OK;
}

pd_status pd_attender_warm_up(pd_attender *attender, pd_error *err) {
    pd_attend_variant *variant;
    PD_TRY(new_variant(attender, &(pd_attend_options){.scale = pd_attend_default_scale(attender)}, &variant, err));
    pd_attend_variant_free(variant);
    return PD_OK;
}

void pd_attender_free(pd_attender *attender) {
    pd_attender_state *self = (pd_attender_state *)attender;
    if (!self) return;
    for (size_t i = 0; i < self->workspaces.size / sizeof(void *); i++)
        pd_sdpa_free(self->context, ((void **)self->workspaces.data)[i]);
    pd_buf_free(&self->workspaces);
    for (size_t i = 0; i < PD_COUNT(self->batchers); i++) pd_sdpa_batcher_free(self->batchers[i].batcher);
    pd_sdpa_context_free(self->context);
    pd_device_close(self->device);
    free(self->sorted);
    free(self->sequences);
    free((char *)attender->setup.plan_dir);
    free(self);
}
