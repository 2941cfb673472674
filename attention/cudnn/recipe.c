#include "attention/cudnn/recipe.h"

#include "base/math.h"

#include <math.h>
#include <string.h>

enum { STAGED_ALIGNMENT = 256, VECTOR_BYTES = 16, TILE_ROWS = 128 };
enum { LAST_TO_NEED_WHOLE_TILES = 91500 }; /* of keys, in a backward pass without lengths */

static const pd_extents SCALAR = {{1, 1, 1, 1}};

static cudnnDataType_t type_of(pd_sdpa_type type) {
    static const cudnnDataType_t types[] = {[PD_SDPA_F32] = CUDNN_DATA_FLOAT,
                                            [PD_SDPA_F16] = CUDNN_DATA_HALF,
                                            [PD_SDPA_BF16] = CUDNN_DATA_BFLOAT16,
                                            [PD_SDPA_FP8_E4M3] = CUDNN_DATA_FP8_E4M3,
                                            [PD_SDPA_FP8_E5M2] = CUDNN_DATA_FP8_E5M2};
    return types[type];
}

static bool is_backward(const pd_recipe *r) { return r->desc.pass == PD_SDPA_BACKWARD; }

/* ---------------------------------------------------------------- homes */

static void stage(pd_recipe *r, pd_recipe_tensor *t, int64_t n_elements) {
    const bool is_short = t->type == CUDNN_DATA_HALF || t->type == CUDNN_DATA_BFLOAT16;
    const size_t element_bytes = t->type == CUDNN_DATA_INT64 ? 8 : is_short ? 2 : 4;
    t->staged_at = r->staged_bytes;
    r->staged_bytes += PD_ROUND_UP((size_t)n_elements * element_bytes, STAGED_ALIGNMENT);
}

static pd_recipe_tensor *add_strided(pd_recipe *r, pd_tensor_id id, pd_tensor_home home, cudnnDataType_t type,
                                     pd_extents sizes, pd_extents strides) {
    pd_recipe_tensor *t = &r->tensors[id];
    *t = (pd_recipe_tensor){.home = home, .type = type, .sizes = sizes, .strides = strides};
    if (home == PD_STAGED || home == PD_OPTIONAL) stage(r, t, sizes.of[0] * strides.of[0]);
    return t;
}

static pd_recipe_tensor *add(pd_recipe *r, pd_tensor_id id, pd_tensor_home home, cudnnDataType_t type,
                             pd_extents sizes) {
    return add_strided(r, id, home, type, sizes, pd_row_major(sizes));
}

static void add_real(pd_recipe *r, pd_tensor_id id, float value) {
    add(r, id, PD_CONSTANT, CUDNN_DATA_FLOAT, SCALAR)->constant.real = value;
}

static void add_whole(pd_recipe *r, pd_tensor_id id, int32_t value) {
    add(r, id, PD_CONSTANT, CUDNN_DATA_INT32, SCALAR)->constant.whole = value;
}

/* cuDNN checks the strides that a description leaves at 0 because nothing steps along their axis. */
static pd_extents without_zeros(pd_extents sizes, pd_extents strides) {
    int64_t span = 1;
    for (int axis = 0; axis < PD_RANK; axis++) span = PD_MAX(span, sizes.of[axis] * strides.of[axis]);
    for (int axis = 0; axis < PD_RANK; axis++)
        if (!strides.of[axis]) strides.of[axis] = span;
    return strides;
}

/* ---------------------------------------------------------------- tokens */

/* cuDNN's kernel for one query gets ALiBi and ragged statistics wrong where heads share their keys. Such queries are
 * declared as ragged sequences of up to two, which takes them to the general kernel. */
static bool avoids_decoding(const pd_sdpa_desc *d) {
    return d->pass == PD_SDPA_FORWARD && d->q_len == 1 && d->q_heads > d->kv_heads &&
           (d->alibi || (d->ragged_q && d->stats));
}

static bool has_q_offsets(const pd_sdpa_desc *d) { return d->ragged_q || avoids_decoding(d); }
static int64_t declared_queries(const pd_sdpa_desc *d) { return avoids_decoding(d) ? 2 : d->q_len; }

static void add_tokens(pd_recipe *r, pd_tensor_id id, pd_sdpa_type type, pd_extents sizes, pd_sdpa_strides s,
                       bool ragged) {
    const pd_extents strides = without_zeros(sizes, (pd_extents){{s.batch, s.head, s.token, 1}});
    pd_recipe_tensor *t = add_strided(r, id, PD_CALLERS, type_of(type), sizes, strides);
    if (!ragged) return;
    t->offsets = PD_T_OFFSETS + (id - PD_T_Q);
    /* cuDNN takes the width of all offsets from those of Q. */
    add(r, t->offsets, PD_STAGED, has_q_offsets(&r->desc) ? CUDNN_DATA_INT64 : CUDNN_DATA_INT32,
        (pd_extents){{r->desc.batch + 1, 1, 1, 1}});
}

static void add_operands(pd_recipe *r) {
    const pd_sdpa_desc *d = &r->desc;
    const int64_t blocks = d->page_tokens ? d->n_pages : d->batch, keys = d->page_tokens ? d->page_tokens : d->kv_len;
    const pd_extents q = {{d->batch, d->q_heads, declared_queries(d), d->qk_dim}},
                     k = {{blocks, d->kv_heads, keys, d->qk_dim}};
    const pd_extents o = {{d->batch, d->q_heads, declared_queries(d), d->v_dim}},
                     v = {{blocks, d->kv_heads, keys, d->v_dim}};
    add_tokens(r, PD_T_Q, d->type, q, d->q_strides, has_q_offsets(d));
    add_tokens(r, PD_T_K, d->kv_type, k, d->k_strides, d->ragged_kv);
    add_tokens(r, PD_T_V, d->kv_type, v, d->v_strides, d->ragged_kv);
    add_tokens(r, PD_T_O, d->out_type, o, d->o_strides, has_q_offsets(d));
    if (!is_backward(r)) return;
    add_tokens(r, PD_T_DO, d->out_type, o, d->do_strides, d->ragged_q);
    add_tokens(r, PD_T_DQ, d->out_type, q, d->dq_strides, d->ragged_q);
    add_tokens(r, PD_T_DK, d->out_type, k, d->dk_strides, d->ragged_kv);
    add_tokens(r, PD_T_DV, d->out_type, v, d->dv_strides, d->ragged_kv);
}

/* Kernels touch whole tiles of what they keep for a ragged tensor. */
static int64_t room_for(int32_t max_total) { return PD_ROUND_UP((int64_t)max_total, TILE_ROWS) + TILE_ROWS; }

/* The backward pass subtracts the statistics from hidden scores too, so it reads a copy without -infinity. */
static void add_stats(pd_recipe *r) {
    const pd_sdpa_desc *d = &r->desc;
    const pd_extents sizes = {{d->batch, d->q_heads, declared_queries(d), 1}};
    const pd_sdpa_strides by_head = {(int64_t)d->q_heads * d->q_len, d->q_len, 1, 1}, by_token = {0, 1, d->q_heads, 1};
    const bool may_be_blind = r->clears_rows || pd_recipe_has(r, PD_T_BIAS);
    if (!is_backward(r) || (!may_be_blind && memcmp(&d->stats_strides, &by_head, sizeof by_head) == 0)) {
        if (d->stats || is_backward(r))
            add_tokens(r, PD_T_STATS, PD_SDPA_F32, sizes, d->stats_strides, has_q_offsets(d));
        return;
    }
    add_tokens(r, PD_T_STATS, PD_SDPA_F32, sizes, d->ragged_q ? by_token : by_head, d->ragged_q);
    r->staged_tokens = d->ragged_q ? room_for(d->max_total_q) : (int64_t)d->batch * d->q_len;
    r->tensors[PD_T_STATS].home = PD_STAGED;
    stage(r, &r->tensors[PD_T_STATS], r->staged_tokens * d->q_heads);
}

/* ---------------------------------------------------------------- which keys a query sees */

static void drop_idle_bounds(pd_sdpa_desc *d) {
    const int64_t farthest = (int64_t)d->q_len + d->kv_len;
    const bool has_lengths = d->padded || d->ragged_q || d->ragged_kv;
    if (d->left_bound >= farthest) d->left_bound = 0;
    if (!has_lengths && d->q_len == d->kv_len) d->alignment = PD_SDPA_TOP_LEFT;
    const bool ends_at_last_key = d->q_len == 1 && d->alignment == PD_SDPA_BOTTOM_RIGHT && !d->left_bound && !d->alibi;
    if (d->right_bound >= farthest || ends_at_last_key) d->causal = false, d->right_bound = 0;
    if (!d->causal && !d->left_bound && !d->alibi) d->alignment = PD_SDPA_TOP_LEFT;
}

static void add_lengths(pd_recipe *r) {
    const pd_sdpa_desc *d = &r->desc;
    const bool ragged = has_q_offsets(d) || d->ragged_kv, from_end = d->alignment == PD_SDPA_BOTTOM_RIGHT;
    const bool band_misses_queries = d->q_len > d->kv_len && (from_end || d->left_bound);
    const bool cuts_a_tile = is_backward(r) && d->kv_len % TILE_ROWS && cudnnGetVersion() <= LAST_TO_NEED_WHOLE_TILES;
    r->clears_rows = (d->padded || ragged || band_misses_queries) && !d->loose_rows;
    if (!d->padded && !ragged && !band_misses_queries && !from_end && !cuts_a_tile) return;
    const pd_tensor_home home = d->padded && !ragged ? PD_CALLERS : PD_STAGED;
    add(r, PD_T_Q_LENGTHS, home, CUDNN_DATA_INT32, (pd_extents){{d->batch, 1, 1, 1}});
    add(r, PD_T_KV_LENGTHS, home, CUDNN_DATA_INT32, (pd_extents){{d->batch, 1, 1, 1}});
}

static void add_pages(pd_recipe *r) {
    const pd_sdpa_desc *d = &r->desc;
    const pd_extents sizes = {{d->batch, 1, PD_DIV_UP(d->kv_len, d->page_tokens), 1}};
    const pd_extents strides = {{d->table_stride, d->table_stride, 1, 1}};
    add_strided(r, PD_T_K_PAGES, PD_CALLERS, CUDNN_DATA_INT32, sizes, strides);
    add_strided(r, PD_T_V_PAGES, PD_CALLERS, CUDNN_DATA_INT32, sizes, strides);
}

static void add_band(pd_recipe *r) {
    const pd_sdpa_desc *d = &r->desc;
    if (d->right_bound) add_whole(r, PD_T_RIGHT_BOUND, d->right_bound);
    if (d->left_bound && d->alignment == PD_SDPA_TOP_LEFT) add_real(r, PD_T_LEFT_BOUND, (float)d->left_bound);
    if (d->left_bound && d->alignment == PD_SDPA_BOTTOM_RIGHT) add_whole(r, PD_T_LEFT_BOUND, d->left_bound);
    if (d->causal || d->left_bound || pd_recipe_has(r, PD_T_Q_LENGTHS)) add_real(r, PD_T_MINUS_INFINITY, -INFINITY);
}

/* ---------------------------------------------------------------- a value for each score */

static void stage_grid(pd_recipe *r, pd_tensor_id id, pd_sdpa_type type, pd_extents sizes) {
    pd_extents room = sizes;
    room.of[PD_AXIS_COLUMN] = PD_ROUND_UP(sizes.of[PD_AXIS_COLUMN], VECTOR_BYTES / 2);
    add_strided(r, id, PD_STAGED, type_of(type), sizes, pd_row_major(room));
}

static bool has_aligned_rows(const pd_sdpa_grid *grid, pd_sdpa_type type) {
    bool aligned = grid->strides[PD_AXIS_COLUMN] == 1;
    for (int axis = 0; axis < PD_AXIS_COLUMN; axis++)
        aligned &= grid->shape[axis] == 1 ||
                   (grid->strides[axis] && grid->strides[axis] * (int64_t)pd_sdpa_type_size(type) % VECTOR_BYTES == 0);
    return aligned;
}

static bool is_dense(const pd_sdpa_grid *grid) {
    int64_t stride = 1;
    for (int axis = PD_RANK - 1; axis >= 0; stride *= grid->shape[axis--])
        if (grid->shape[axis] > 1 && grid->strides[axis] != stride) return false;
    return true;
}

/* A mask reaches cuDNN as -infinity in the bias. Its backward pass misreads a bias that lacks a row for each query. */
static void add_bias(pd_recipe *r) {
    const pd_sdpa_desc *d = &r->desc;
    pd_extents sizes = {{1, 1, is_backward(r) ? d->q_len : 1, d->kv_len}}, strides;
    for (int axis = 0; axis < PD_RANK; axis++) {
        sizes.of[axis] = PD_MAX(sizes.of[axis], PD_MAX(d->bias.shape[axis], d->mask.shape[axis]));
        strides.of[axis] = d->bias.strides[axis];
    }
    const bool has_shape = memcmp(sizes.of, d->bias.shape, sizeof sizes) == 0;
    if (has_shape && !pd_sdpa_has(&d->mask) && has_aligned_rows(&d->bias, d->bias_type))
        add_strided(r, PD_T_BIAS, PD_CALLERS, type_of(d->bias_type), sizes, without_zeros(sizes, strides));
    else
        stage_grid(r, PD_T_BIAS, d->bias_type, sizes);
    /* It gives dBias only densely, and in Q's type. */
    const bool takes_gradient = has_shape && is_dense(&d->bias) && d->bias_type == d->type;
    if (d->bias_gradient) add(r, PD_T_DBIAS, takes_gradient ? PD_CALLERS : PD_STAGED, type_of(d->type), sizes);
}

/* For several queries, cuDNN's forward pass measures from the top-left diagonal whatever its graph says. Under a causal
 * mask that adds a constant to each row, which only the statistics show. */
static void add_alibi(pd_recipe *r) {
    const pd_sdpa_desc *d = &r->desc;
    add(r, PD_T_SLOPES, PD_OPTIONAL, CUDNN_DATA_FLOAT, (pd_extents){{1, d->q_heads, 1, 1}});
    if (d->alignment == PD_SDPA_TOP_LEFT) return;
    if (is_backward(r) || d->q_len == 1)
        add(r, PD_T_SHIFTS, PD_STAGED, CUDNN_DATA_FLOAT, (pd_extents){{d->batch, 1, 1, 1}});
    else
        r->shifts_stats = d->stats;
}

/* A given mask is staged times its scale, since cuDNN's backward pass misapplies a scale from the device. */
static void add_dropout(pd_recipe *r) {
    const pd_sdpa_desc *d = &r->desc;
    const pd_extents scores = {{d->batch, d->q_heads, d->q_len, d->kv_len}};
    if (d->dropout == PD_SDPA_DROPOUT_GIVEN) stage_grid(r, PD_T_KEPT, PD_SDPA_F32, scores);
    if (d->dropout == PD_SDPA_DROPOUT_PHILOX) {
        add(r, PD_T_SEED, PD_CALLERS, CUDNN_DATA_INT64, SCALAR);
        add(r, PD_T_RNG_OFFSET, PD_CALLERS, CUDNN_DATA_INT64, SCALAR);
    }
    if (d->dropout) add_real(r, PD_T_DROPOUT_SCALE, 1 / (1 - d->dropout_probability));
    if (d->dump_dropout) add(r, PD_T_KEPT, PD_CALLERS, CUDNN_DATA_FLOAT, scores);
    if (is_backward(r) && (d->dropout || !pd_sdpa_is_fp8(d->type)))
        add_real(r, PD_T_DROPOUT_INVERSE, 1 - d->dropout_probability);
}

/* ---------------------------------------------------------------- sums and factors */

static bool is_ragged_by_token(const pd_recipe_tensor *t) {
    return t->offsets && t->strides.of[PD_AXIS_ROW] >= t->sizes.of[PD_AXIS_HEAD] * t->strides.of[PD_AXIS_HEAD];
}

/* Lies as the ragged tensor `like` does, with `group` heads for each of its own: cuDNN multiplies its offsets. */
static void stage_like(pd_recipe *r, pd_tensor_id id, cudnnDataType_t type, pd_tensor_id like, int64_t group,
                       int32_t max_total) {
    pd_recipe_tensor *t = &r->tensors[id];
    *t = r->tensors[like];
    t->home = PD_STAGED;
    t->type = CUDNN_DATA_FLOAT; /* cuDNN asks for that much room whatever the type */
    t->sizes.of[PD_AXIS_HEAD] *= group;
    t->strides.of[PD_AXIS_BATCH] *= group;
    t->strides.of[PD_AXIS_ROW] *= group;
    stage(r, t, room_for(max_total) * t->strides.of[PD_AXIS_ROW]);
    t->type = type;
}

/* Atomic sums of dQ are the fast way. Without them cuDNN keeps dP, which dBias and determinism need. */
static void add_sums(pd_recipe *r, int capability) {
    const pd_sdpa_desc *d = &r->desc;
    const pd_recipe_tensor *t = r->tensors;
    const bool packs = capability == PD_HOPPER && d->qk_dim % 16 == 0 && d->v_dim % 16 == 0;
    const int64_t group = d->q_heads / d->kv_heads;
    if (packs && is_ragged_by_token(&t[PD_T_DQ])) {
        stage_like(r, PD_T_ROW_SUMS, CUDNN_DATA_FLOAT, PD_T_STATS, 1, d->max_total_q);
        if (r->sums_atomically) stage_like(r, PD_T_DQ_SUMS, CUDNN_DATA_FLOAT, PD_T_DQ, 1, d->max_total_q);
    } else {
        add(r, PD_T_ROW_SUMS, PD_STAGED, CUDNN_DATA_FLOAT, t[PD_T_STATS].sizes);
        if (r->sums_atomically) add(r, PD_T_DQ_SUMS, PD_STAGED, CUDNN_DATA_FLOAT, t[PD_T_DQ].sizes);
    }
    if (group > 1 && packs && is_ragged_by_token(&t[PD_T_DK]) && is_ragged_by_token(&t[PD_T_DV])) {
        stage_like(r, PD_T_DK_PARTS, t[PD_T_Q].type, PD_T_DK, group, d->max_total_kv);
        stage_like(r, PD_T_DV_PARTS, t[PD_T_Q].type, PD_T_DV, group, d->max_total_kv);
    }
}

static void add_fp8_factors(pd_recipe *r) {
    for (pd_tensor_id id = PD_T_DESCALE_Q; id < PD_N_TENSORS; id++)
        if (id < PD_T_SCALE_O || is_backward(r) == (id >= PD_T_DESCALE_O))
            add(r, id, PD_OPTIONAL, CUDNN_DATA_FLOAT, SCALAR);
}

void pd_recipe_make(pd_recipe *r, const pd_sdpa_desc *desc, int capability) {
    *r = (pd_recipe){.desc = *desc};
    drop_idle_bounds(&r->desc);
    add_operands(r);
    add_lengths(r);
    add_band(r);
    if (desc->page_tokens) add_pages(r);
    if (desc->device_scale)
        add(r, PD_T_SCALE, PD_CALLERS, CUDNN_DATA_FLOAT, SCALAR);
    else
        add_real(r, PD_T_SCALE, desc->scale);
    if (pd_sdpa_has(&desc->bias) || pd_sdpa_has(&desc->mask)) add_bias(r);
    if (desc->alibi) add_alibi(r);
    add_dropout(r);
    add_stats(r);
    r->sums_atomically = is_backward(r) && !desc->deterministic && !desc->bias_gradient;
    if (pd_sdpa_is_fp8(desc->type))
        add_fp8_factors(r);
    else if (is_backward(r))
        add_sums(r, capability);
}
