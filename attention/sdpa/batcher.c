/* The public face of attention/attention.h, which the daemon calls directly: a device of its own, the caller's stream,
 * and checks where the daemon has invariants. */
#include "attention/backend.h"
#include "attention/sdpa/context.h"
#include "base/math.h"

#include <math.h>
#include <stdlib.h>

struct pd_sdpa_batcher {
    pd_sdpa_batcher_desc desc;
    pd_device *device;
    pd_attn *attn;
    pd_event *uploaded[PD_MAX_STEPS_IN_FLIGHT];
    uint64_t n_batches;
    pd_attn_seq seqs[];
};

static pd_dtype dtype_of(pd_sdpa_type type) {
    return type == PD_SDPA_F32 ? PD_F32 : type == PD_SDPA_F16 ? PD_F16 : type == PD_SDPA_BF16 ? PD_BF16 : PD_FP8_E4M3;
}

static void use_stream(const pd_sdpa_batcher *batcher, pd_sdpa_stream stream) {
    if (batcher->attn->ops->use_stream) batcher->attn->ops->use_stream(batcher->attn, stream);
}

/* ---------------------------------------------------------------- life */

/* A batch is a paged, ragged and causal description, so the same rules and defaults hold. */
static pd_status complete(pd_sdpa_batcher_desc *d, pd_sdpa_device device, pd_error *err) {
    PD_TRY(pd_sdpa_check_reserved(d->reserved, sizeof d->reserved, "description", err));
    pd_sdpa_desc whole = {.type = d->type,
                          .kv_type = d->kv_type,
                          .batch = d->max_batch,
                          .q_heads = d->q_heads,
                          .kv_heads = d->kv_heads,
                          .q_len = d->max_total_q,
                          .kv_len = d->max_kv_len,
                          .qk_dim = d->dim,
                          .scale = d->scale,
                          .left_bound = d->left_bound,
                          .page_tokens = d->page_tokens,
                          .n_pages = d->n_pages};
    PD_TRY(pd_sdpa_check(pd_sdpa_validate(&whole, &whole), err));
    d->kv_type = whole.kv_type;
    d->kv_heads = whole.kv_heads;
    d->max_kv_len = whole.kv_len;
    d->scale = whole.scale;
    if (!pd_sdpa_backend_name(d->backend))
        return pd_fail(err, PD_INVALID, "there is no back end numbered %d", (int)d->backend);
    if (pd_sdpa_is_fp8(d->type) || (d->type == PD_SDPA_F32) != (device == PD_SDPA_CPU))
        return pd_fail(err, PD_UNSUPPORTED, "a batcher's queries are F32 on the CPU, and F16 or BF16 on a GPU");
    if (d->kv_type == PD_SDPA_FP8_E5M2) return pd_fail(err, PD_UNSUPPORTED, "a batcher's FP8 pools are E4M3");
    return PD_OK;
}

static pd_status start(pd_sdpa_batcher *batcher, const pd_sdpa_config *config, pd_error *err) {
    static const pd_attn_choice choices[] = {
        [PD_SDPA_AUTO] = PD_ATTN_AUTO, [PD_SDPA_CUDNN] = PD_ATTN_CUDNN, [PD_SDPA_NATIVE] = PD_ATTN_NATIVE};
    const pd_sdpa_batcher_desc *d = &batcher->desc;
    PD_TRY(pd_sdpa_open_device(config, dtype_of(d->type), d->invariant, &batcher->device, err));
    const pd_attn_config attention = {.choice = choices[d->backend],
                                      .kv = {dtype_of(d->kv_type), d->kv_heads, d->dim, d->page_tokens},
                                      .n_q_heads = d->q_heads,
                                      .scale = d->scale,
                                      .n_groups = 1,
                                      .windows = {d->left_bound},
                                      .max_seqs = d->max_batch,
                                      .max_rows = d->max_total_q,
                                      .max_keys = d->max_kv_len,
                                      .plan_dir = config->plan_dir};
    PD_TRY(pd_attn_new(batcher->device, &attention, &batcher->attn, err));
    for (size_t i = 0; i < PD_COUNT(batcher->uploaded); i++)
        PD_TRY(batcher->device->ops->new_event(batcher->device, &batcher->uploaded[i], err));
    return pd_attn_ready(batcher->attn, err);
}

static pd_status new_batcher(const pd_sdpa_config *config, pd_sdpa_batcher_desc desc, pd_sdpa_batcher **out,
                             pd_error *err) {
    PD_TRY(complete(&desc, config->device, err));
    pd_sdpa_batcher *batcher = calloc(1, sizeof *batcher + (size_t)desc.max_batch * sizeof *batcher->seqs);
    if (!batcher) return pd_fail_no_memory(err);
    batcher->desc = desc;
    const pd_status status = start(batcher, config, err);
    if (status == PD_OK)
        *out = batcher;
    else
        pd_sdpa_batcher_free(batcher);
    return status;
}

pd_sdpa_status pd_sdpa_batcher_new(const pd_sdpa_config *config, const pd_sdpa_batcher_desc *desc,
                                   pd_sdpa_batcher **out) {
    PD_SDPA_NEED(out);
    *out = NULL;
    PD_SDPA_NEED(desc);
    return pd_sdpa_result(new_batcher(config ? config : &(pd_sdpa_config){0}, *desc, out, pd_sdpa_error()));
}

void pd_sdpa_batcher_free(pd_sdpa_batcher *batcher) {
    if (!batcher) return;
    if (batcher->attn) use_stream(batcher, NULL); /* the last one may be gone */
    pd_attn_free(batcher->attn);
    pd_device_close(batcher->device);
    free(batcher);
}

/* ---------------------------------------------------------------- batches */

static pd_status check_sequence(const pd_sdpa_batcher_desc *d, const pd_sdpa_sequence *seq, int32_t fewest_queries,
                                pd_error *err) {
    if (seq->q_len < fewest_queries)
        return pd_fail(err, PD_INVALID, "q_len is %d, and must be at least 1 and that of the sequence before",
                       seq->q_len);
    if (seq->kv_len < seq->q_len || seq->kv_len > d->max_kv_len)
        return pd_fail(err, PD_INVALID, "kv_len is %d, and must be from q_len to max_kv_len", seq->kv_len);
    if (!seq->pages) return pd_fail(err, PD_INVALID, "pages is NULL");
    for (int32_t i = 0; i < PD_DIV_UP(seq->kv_len, d->page_tokens); i++)
        if (seq->pages[i] < 0 || seq->pages[i] >= d->n_pages)
            return pd_fail(err, PD_INVALID, "page %d is not among the pool's %d", seq->pages[i], d->n_pages);
    return PD_OK;
}

static pd_status gather(pd_sdpa_batcher *batcher, const pd_sdpa_sequence *seqs, int32_t count, pd_attn_batch *batch,
                        pd_error *err) {
    const pd_sdpa_batcher_desc *d = &batcher->desc;
    if (count < 1 || count > d->max_batch)
        return pd_fail(err, PD_INVALID, "a batch has 1 to %d sequences, not %d", d->max_batch, count);
    *batch = (pd_attn_batch){.seqs = batcher->seqs, .n_seqs = count};
    for (int32_t i = 0; i < count; i++) {
        if (check_sequence(d, &seqs[i], i ? seqs[i - 1].q_len : 1, err) != PD_OK) {
            pd_error_prefix(err, "sequence %d", i);
            return PD_INVALID;
        }
        batcher->seqs[i] = (pd_attn_seq){seqs[i].q_len, seqs[i].kv_len, {seqs[i].pages}};
        batch->n_rows += seqs[i].q_len;
        if (batch->n_rows > (uint32_t)d->max_total_q)
            return pd_fail(err, PD_INVALID, "the batch has more than max_total_q, %d, queries", d->max_total_q);
    }
    return PD_OK;
}

static pd_status prepare(pd_sdpa_batcher *batcher, const pd_sdpa_sequence *seqs, int32_t count, pd_sdpa_stream stream,
                         pd_error *err) {
    pd_device *device = batcher->device;
    pd_attn_batch batch;
    PD_TRY(gather(batcher, seqs, count, &batch, err));
    pd_event *uploaded = batcher->uploaded[batcher->n_batches % PD_MAX_STEPS_IN_FLIGHT];
    if (batcher->n_batches >= PD_MAX_STEPS_IN_FLIGHT) PD_TRY(device->ops->wait(device, uploaded, err));
    batcher->n_batches++;
    use_stream(batcher, stream);
    pd_attn_prepare(batcher->attn, &batch);
    device->ops->record(device, PD_STREAM_COMPUTE, uploaded);
    return device->ops->poll(device, uploaded, &(bool){false}, err);
}

pd_sdpa_status pd_sdpa_batcher_prepare(pd_sdpa_batcher *batcher, const pd_sdpa_sequence *sequences, int32_t count,
                                       pd_sdpa_stream stream) {
    PD_SDPA_NEED(batcher);
    PD_SDPA_NEED(sequences);
    return pd_sdpa_result(prepare(batcher, sequences, count, stream, pd_sdpa_error()));
}

static pd_status attend(pd_sdpa_batcher *batcher, const pd_sdpa_layer *layer, pd_sdpa_stream stream, pd_error *err) {
    const pd_kv_layer pool = {(void *)layer->k, (void *)layer->v, layer->descale_k != 0 ? layer->descale_k : 1,
                              layer->descale_v != 0 ? layer->descale_v : 1};
    PD_TRY(pd_sdpa_check_reserved(layer->reserved, sizeof layer->reserved, "layer", err));
    if (!batcher->n_batches) return pd_fail(err, PD_INVALID, "no batch has been prepared");
    if (!layer->q || !layer->k || !layer->v || !layer->o) return pd_fail(err, PD_INVALID, "q, k, v or o is NULL");
    if (((uintptr_t)layer->q | (uintptr_t)layer->k | (uintptr_t)layer->v | (uintptr_t)layer->o) % 16)
        return pd_fail(err, PD_INVALID, "q, k, v or o is not aligned to 16 bytes");
    if (!isnormal(pool.key_scale) || !isnormal(pool.value_scale) || pool.key_scale < 0 || pool.value_scale < 0)
        return pd_fail(err, PD_INVALID, "descale_k and descale_v must be positive and finite");
    if (!pd_sdpa_is_fp8(batcher->desc.kv_type) && (pool.key_scale != 1 || pool.value_scale != 1))
        return pd_fail(err, PD_INVALID, "descale_k and descale_v need FP8 pools");
    use_stream(batcher, stream);
    pd_attn_run(batcher->attn, 0, &pool, layer->q, layer->o);
    return batcher->device->ops->poll(batcher->device, batcher->uploaded[0], &(bool){false}, err);
}

pd_sdpa_status pd_sdpa_batcher_attend(pd_sdpa_batcher *batcher, const pd_sdpa_layer *layer, pd_sdpa_stream stream) {
    PD_SDPA_NEED(batcher);
    PD_SDPA_NEED(layer);
    return pd_sdpa_result(attend(batcher, layer, stream, pd_sdpa_error()));
}
