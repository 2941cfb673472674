#include "attention/cudnn/execute.h"

#include "attention/cuda/platform.h"
#include "attention/cuda/staging.h"
#include "base/math.h"

#include <math.h>
#include <string.h>

enum { VECTOR_BYTES = 16, WORD_BYTES = 4 };

#define MINUS_INFINITY_BITS 0xff800000U

_Static_assert(sizeof(pd_sdpa_fp8_args) == (PD_N_TENSORS - PD_T_DESCALE_Q) * sizeof(void *), "one tensor a factor");

typedef struct {
    const pd_recipe *recipe;
    const pd_sdpa_desc *desc;
    const pd_sdpa_args *args;
    cudaStream_t stream;
    void *pointers[PD_N_TENSORS]; /* what cuDNN is given; NULL for what the recipe lacks */
    bool staged[PD_N_TENSORS];
} run;

/* ---------------------------------------------------------------- pointers */

static void bind(run *r, char *workspace) {
    const pd_sdpa_args *a = r->args;
    const void *given[PD_N_TENSORS] = {
        [PD_T_Q] = a->q,
        [PD_T_K] = a->k,
        [PD_T_V] = a->v,
        [PD_T_O] = a->o,
        [PD_T_DO] = a->d_o,
        [PD_T_DQ] = a->d_q,
        [PD_T_DK] = a->d_k,
        [PD_T_DV] = a->d_v,
        [PD_T_STATS] = a->stats,
        [PD_T_Q_LENGTHS] = a->q_lengths,
        [PD_T_KV_LENGTHS] = a->kv_lengths,
        [PD_T_K_PAGES] = a->k_pages,
        [PD_T_V_PAGES] = a->v_pages,
        [PD_T_SCALE] = a->scale,
        [PD_T_BIAS] = a->bias,
        [PD_T_DBIAS] = a->d_bias,
        [PD_T_SLOPES] = a->alibi_slopes,
        [PD_T_SEED] = a->seed,
        [PD_T_RNG_OFFSET] = a->offset,
        [PD_T_KEPT] = a->dropout_dump,
    };
    memcpy(&given[PD_T_DESCALE_Q], &a->fp8, sizeof a->fp8);
    for (pd_tensor_id id = PD_T_Q; id < PD_N_TENSORS; id++) {
        const pd_recipe_tensor *t = &r->recipe->tensors[id];
        if (!t->home) continue;
        r->staged[id] = t->home == PD_STAGED || (t->home == PD_OPTIONAL && !given[id]);
        r->pointers[id] =
            r->staged[id] ? workspace + t->staged_at : (void *)(t->home == PD_CONSTANT ? &t->constant : given[id]);
    }
}

/* A misaligned address would fault, and take the process's whole CUDA context with it. */
static pd_status check_alignment(const run *r, pd_error *err) {
    static const char *const names[] = {
        [PD_T_Q] = "q",         [PD_T_K] = "k",       [PD_T_V] = "v",          [PD_T_O] = "o",
        [PD_T_DO] = "d_o",      [PD_T_DQ] = "d_q",    [PD_T_DK] = "d_k",       [PD_T_DV] = "d_v",
        [PD_T_STATS] = "stats", [PD_T_BIAS] = "bias", [PD_T_DBIAS] = "d_bias", [PD_T_KEPT] = "dropout_dump"};
    for (size_t id = 0; id < PD_COUNT(names); id++)
        if (names[id] && (uintptr_t)r->pointers[id] % VECTOR_BYTES)
            return pd_fail(err, PD_INVALID, "args.%s is not aligned to %d bytes", names[id], VECTOR_BYTES);
    return PD_OK;
}

static void *if_staged(const run *r, pd_tensor_id id) { return r->staged[id] ? r->pointers[id] : NULL; }
static bool of_keys(pd_tensor_id id) { return id == PD_T_K || id == PD_T_V || id == PD_T_DK || id == PD_T_DV; }
static pd_side queries_of(const run *r) { return (pd_side){r->args->q_lengths, r->args->q_offsets, r->desc->q_len}; }
static pd_side keys_of(const run *r) { return (pd_side){r->args->kv_lengths, r->args->kv_offsets, r->desc->kv_len}; }

static pd_grid_view staged_grid(const run *r, pd_tensor_id id, pd_sdpa_type type) {
    pd_grid_view view = {.data = r->pointers[id], .type = type};
    memcpy(view.grid.shape, r->recipe->tensors[id].sizes.of, sizeof view.grid.shape);
    memcpy(view.grid.strides, r->recipe->tensors[id].strides.of, sizeof view.grid.strides);
    return view;
}

/* ---------------------------------------------------------------- before cuDNN */

static bool is_amax(pd_tensor_id id) { return id == PD_T_AMAX_S || id == PD_T_AMAX_O || id >= PD_T_AMAX_DQ; }

static cudaError_t stage_small_inputs(const run *r) {
    pd_small_inputs in = {.batch = r->desc->batch,
                          .heads = r->desc->q_heads,
                          .queries = queries_of(r),
                          .keys = keys_of(r),
                          .q_lengths = if_staged(r, PD_T_Q_LENGTHS),
                          .kv_lengths = if_staged(r, PD_T_KV_LENGTHS),
                          .shifts = if_staged(r, PD_T_SHIFTS),
                          .wide_offsets = r->recipe->tensors[PD_T_Q].offsets,
                          .slopes = if_staged(r, PD_T_SLOPES)};
    for (pd_tensor_id id = PD_T_Q; id <= PD_T_STATS; id++) {
        const pd_recipe_tensor *t = &r->recipe->tensors[id];
        const int32_t *tokens = of_keys(id) ? in.keys.offsets : in.queries.offsets;
        in.offsets[id - PD_T_Q] =
            (pd_offset_list){tokens, r->pointers[t->offsets], t->strides.of[tokens ? PD_AXIS_ROW : PD_AXIS_BATCH]};
    }
    size_t n_scalars = 0;
    /* cuDNN only raises an amax. */
    for (pd_tensor_id id = PD_T_DESCALE_Q; id < PD_N_TENSORS; id++)
        if (r->staged[id] || (r->pointers[id] && is_amax(id)))
            in.scalars[n_scalars++] = (pd_staged_scalar){r->pointers[id], is_amax(id) ? 0.0F : 1.0F};
    return in.q_lengths || in.shifts || in.slopes || n_scalars ? pd_stage_small_inputs(&in, r->stream) : cudaSuccess;
}

static cudaError_t stage_stats(const run *r) {
    const pd_sdpa_desc *d = r->desc;
    return pd_stage_stats(&(pd_stats_copy){r->args->stats, d->stats_strides, r->pointers[PD_T_STATS], d->batch,
                                           d->q_heads, queries_of(r), r->recipe->staged_tokens},
                          r->stream);
}

static cudaError_t stage_bias(const run *r) {
    const pd_sdpa_desc *d = r->desc;
    return pd_stage_grid(&(pd_grid_merge){.to = staged_grid(r, PD_T_BIAS, d->bias_type),
                                          .values = {(void *)r->args->bias, d->bias_type, d->bias},
                                          .mask = {.data = (void *)r->args->mask, .grid = d->mask},
                                          .hidden = -INFINITY},
                         r->stream);
}

static cudaError_t stage_dropout_mask(const run *r) {
    return pd_stage_grid(
        &(pd_grid_merge){.to = staged_grid(r, PD_T_KEPT, PD_SDPA_F32),
                         .mask = {.data = (void *)r->args->dropout_mask, .grid = r->desc->dropout_mask},
                         .shown = r->args->dropout_scale},
        r->stream);
}

/* cuDNN skips the tiles that lengths and bands hide. */
static cudaError_t clear_bias_gradient(const run *r) {
    const pd_recipe_tensor *t = &r->recipe->tensors[PD_T_DBIAS];
    const size_t bytes = (size_t)(t->sizes.of[0] * t->strides.of[0]) * pd_sdpa_type_size(r->desc->type);
    return cudaMemsetAsync(r->pointers[PD_T_DBIAS], 0, bytes, r->stream);
}

static cudaError_t before(const run *r) {
    cudaError_t result = stage_small_inputs(r);
    if (!result && r->staged[PD_T_STATS]) result = stage_stats(r);
    if (!result && r->staged[PD_T_BIAS]) result = stage_bias(r);
    if (!result && r->staged[PD_T_KEPT]) result = stage_dropout_mask(r);
    if (!result && r->pointers[PD_T_DBIAS]) result = clear_bias_gradient(r);
    return result;
}

/* ---------------------------------------------------------------- after cuDNN */

static void add_cleared(const run *r, pd_row_clearing *clearing, pd_tensor_id id, pd_sdpa_type type, uint32_t word) {
    const pd_recipe_tensor *t = &r->recipe->tensors[id];
    const int64_t *strides = t->strides.of, per_word = WORD_BYTES / (int64_t)pd_sdpa_type_size(type);
    if (!t->home) return;
    clearing->tensors[clearing->n_tensors++] =
        (pd_cleared_tensor){.data = r->pointers[id],
                            .word_strides = {strides[0] / per_word, strides[1] / per_word, strides[2] / per_word, 1},
                            .heads = (int32_t)t->sizes.of[PD_AXIS_HEAD],
                            .row_words = (int32_t)(t->sizes.of[PD_AXIS_COLUMN] / per_word),
                            .word = word,
                            .of_keys = of_keys(id)};
}

static cudaError_t clear_idle_rows(const run *r) {
    const pd_sdpa_desc *d = r->desc;
    pd_row_clearing clearing = {.band = {d->batch, queries_of(r), keys_of(r), d->left_bound, d->right_bound, d->causal,
                                         d->alignment == PD_SDPA_BOTTOM_RIGHT}};
    if (d->pass == PD_SDPA_FORWARD) {
        add_cleared(r, &clearing, PD_T_O, d->out_type, 0);
        add_cleared(r, &clearing, PD_T_STATS, PD_SDPA_F32, MINUS_INFINITY_BITS);
    }
    for (pd_tensor_id id = PD_T_DQ; id <= PD_T_DV; id++) add_cleared(r, &clearing, id, d->out_type, 0);
    return pd_clear_idle_rows(&clearing, r->stream);
}

static cudaError_t shift_stats(const run *r) {
    const pd_sdpa_desc *d = r->desc;
    return pd_shift_stats(&(pd_stats_shift){r->args->stats, d->stats_strides, r->pointers[PD_T_SLOPES], d->batch,
                                            d->q_heads, queries_of(r), keys_of(r)},
                          r->stream);
}

static cudaError_t after(const run *r) {
    const pd_sdpa_desc *d = r->desc;
    cudaError_t result = r->recipe->shifts_stats ? shift_stats(r) : cudaSuccess;
    if (!result && r->recipe->clears_rows) result = clear_idle_rows(r);
    if (result || !r->staged[PD_T_DBIAS]) return result;
    const pd_grid_view parts = staged_grid(r, PD_T_DBIAS, d->type);
    return pd_sum_grid(&(pd_grid_view){r->args->d_bias, d->bias_type, d->bias}, &parts, r->stream);
}

/* ---------------------------------------------------------------- cuDNN */

static pd_status queue_cudnn(pd_cudnn *cudnn, const run *r, pd_desc execution, void *workspace, pd_error *err) {
    int64_t ids[PD_N_TENSORS], count = 0;
    void *pointers[PD_N_TENSORS];
    for (pd_tensor_id id = PD_T_Q; id < PD_N_TENSORS; id++)
        if (r->pointers[id]) ids[count] = id, pointers[count++] = r->pointers[id];
    pd_desc_set set = {0};
    pd_desc pack = pd_desc_new(&set, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pd_desc_put(&set, pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, ids);
    pd_desc_put(&set, pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count, pointers);
    pd_desc_put(&set, pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &workspace);
    if (pd_desc_finish(&set, pack)) pd_cudnn_execute(cudnn, &set, execution, pack, r->stream);
    pd_desc_set_free(&set);
    return pd_desc_status(&set, err);
}

pd_status pd_cudnn_run(pd_cudnn *cudnn, const pd_recipe *recipe, pd_desc execution, const pd_sdpa_args *args,
                       void *workspace, cudaStream_t stream, pd_error *err) {
    run r = {.recipe = recipe, .desc = &recipe->desc, .args = args, .stream = stream};
    bind(&r, workspace);
    PD_TRY(check_alignment(&r, err));
    PD_TRY(pd_cuda_result(before(&r), "preparing attention", err));
    PD_TRY(queue_cudnn(cudnn, &r, execution, workspace ? (char *)workspace + recipe->staged_bytes : NULL, err));
    return pd_cuda_result(after(&r), "finishing attention", err);
}
