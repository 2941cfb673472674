#include "server/grpc/sdpa_request.h"

#include "attention/sdpa/sdpa.h"
#include "base/math.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition, ...)                                         \
    do {                                                                \
        if (!(condition)) return pd_fail(err, PD_INVALID, __VA_ARGS__); \
    } while (0)

#define BIND(task, name, data, bytes) bind(task, offsetof(pd_sdpa_args, name), data, bytes)
#define BIND_TENSOR(task, name, tensor) BIND(task, name, (tensor).data.data, (tensor).data.size)

enum { MAX_SIZE = 1 << 30 };
#define MAX_RESULT_BYTES 0x1p48 /* beyond any limit, and exact */

static void bind(pd_sdpa_task *task, size_t argument, const void *data, size_t bytes) {
    PD_ASSERT(task->n_operands < PD_SDPA_MAX_OPERANDS);
    task->operands[task->n_operands++] = (pd_sdpa_operand){argument, data, bytes};
}

static size_t bytes_of(const uint32_t *shape, size_t n_axes, size_t element_bytes) {
    double bytes = (double)element_bytes;
    for (size_t axis = 0; axis < n_axes; axis++) bytes *= shape[axis];
    return (size_t)fmin(bytes, MAX_RESULT_BYTES);
}

static pd_sdpa_type type_of(paged_v1_DType type) {
    if (type == PD_DTYPE(FP8_E4M3)) return PD_SDPA_FP8_E4M3;
    return type == PD_DTYPE(FP8_E5M2) ? PD_SDPA_FP8_E5M2 : pd_sdpa_type_of(pd_dtype_of_wire(type));
}

static pd_status check_tensor(const char *name, const paged_v1_Tensor *tensor, uint32_t types, pd_error *err) {
    PD_TRY(pd_tensor_check(name, tensor, types, err));
    REQUIRE(tensor->data.size, "%s has no elements", name);
    for (size_t axis = 0; axis < tensor->shape.count; axis++)
        REQUIRE(tensor->shape.items[axis] <= MAX_SIZE, "%s has an axis of more than %d", name, MAX_SIZE);
    return PD_OK;
}

static pd_status check_like(const char *name, const paged_v1_Tensor *tensor, paged_v1_DType type, const uint32_t *shape,
                            size_t n_axes, pd_error *err) {
    PD_TRY(check_tensor(name, tensor, 1U << type, err));
    REQUIRE(tensor->shape.count == n_axes, "%s has %zu axes, and must have %zu", name, tensor->shape.count, n_axes);
    for (size_t axis = 0; axis < n_axes; axis++)
        REQUIRE(tensor->shape.items[axis] == shape[axis], "axis %zu of %s has size %u, and must have %u", axis, name,
                tensor->shape.items[axis], shape[axis]);
    return PD_OK;
}

/* ---------------------------------------------------------------- sequences */

/* The queries' or the keys'. */
typedef struct {
    const char *name; /* that its fields begin with */
    const uint32_t *offsets, *lengths;
    size_t n_offsets, n_lengths;

    bool is_ragged;
    uint32_t batch, heads, dim;
    uint32_t length, total; /* of the longest sequence, and of a ragged tensor */
} side;

static pd_status read_offsets(side *s, uint32_t whole[2], pd_error *err) {
    REQUIRE(!s->n_lengths, "%s_lengths are for tensors of four axes", s->name);
    if (!s->n_offsets) {
        whole[1] = s->total;
        s->offsets = whole;
        s->n_offsets = 2;
    }
    REQUIRE(s->n_offsets <= MAX_SIZE && s->offsets[0] == 0 && s->offsets[s->n_offsets - 1] == s->total,
            "%s_offsets must run from 0 to the tensor's %u tokens", s->name, s->total);
    s->batch = (uint32_t)s->n_offsets - 1;
    for (uint32_t i = 0; i < s->batch; i++) {
        REQUIRE(s->offsets[i] <= s->offsets[i + 1], "%s_offsets must not fall", s->name);
        s->length = PD_MAX(s->length, s->offsets[i + 1] - s->offsets[i]);
    }
    return PD_OK;
}

static pd_status read_side(side *s, const char *name, const paged_v1_Tensor *tensor, bool head_major, uint32_t whole[2],
                           pd_error *err) {
    PD_TRY(check_tensor(name, tensor, PD_FLOAT_DTYPES | PD_FP8_DTYPES, err));
    const uint32_t *shape = tensor->shape.items;
    size_t n_axes = tensor->shape.count;
    REQUIRE(n_axes == 3 || n_axes == 4, "%s has %zu axes, and must have 3 or 4", name, n_axes);
    s->is_ragged = n_axes == 3;
    s->dim = shape[n_axes - 1];
    s->heads = shape[s->is_ragged || head_major ? 1 : 2];
    if (s->is_ragged) {
        s->total = shape[0];
        return read_offsets(s, whole, err);
    }
    REQUIRE(!s->n_offsets, "%s_offsets are for tensors of three axes", s->name);
    s->batch = shape[0];
    s->length = shape[head_major ? 2 : 1];
    return PD_OK;
}

static pd_status check_table(const char *name, const paged_v1_Tensor *table, const uint32_t shape[2], uint32_t n_pages,
                             pd_error *err) {
    PD_TRY(check_like(name, table, PD_DTYPE(I32), shape, 2, err));
    for (size_t at = 0; at < table->data.size; at += sizeof(uint32_t)) {
        uint32_t page;
        memcpy(&page, table->data.data + at, sizeof page);
        REQUIRE(page < n_pages, "%s names page %d, and there are %u", name, (int32_t)page, n_pages);
    }
    return PD_OK;
}

/* Until now, `kv` has counted pages as sequences. */
static pd_status read_pages(const paged_v1_SdpaRequest *r, pd_sdpa_task *task, uint32_t batch, side *kv,
                            pd_error *err) {
    REQUIRE(r->has_k_pages || !r->has_v_pages, "v_pages needs k_pages");
    if (!r->has_k_pages) return PD_OK;
    REQUIRE(!kv->is_ragged && kv->n_lengths, "k_pages needs kv_lengths, and k and v of four axes");
    const uint32_t shape[] = {batch, r->k_pages.shape.count == 2 ? r->k_pages.shape.items[1] : 0};
    PD_TRY(check_table("k_pages", &r->k_pages, shape, kv->batch, err));
    if (r->has_v_pages) PD_TRY(check_table("v_pages", &r->v_pages, shape, kv->batch, err));
    REQUIRE((uint64_t)shape[1] * kv->length <= MAX_SIZE, "a row of k_pages stands for more than %d keys", MAX_SIZE);
    BIND_TENSOR(task, k_pages, r->k_pages);
    if (r->has_v_pages) BIND_TENSOR(task, v_pages, r->v_pages);
    task->forward.page_tokens = (int32_t)kv->length;
    task->forward.n_pages = (int32_t)kv->batch;
    kv->batch = batch;
    kv->length *= shape[1];
    return PD_OK;
}

/* A padded call needs the lengths of both sides, and at most one was left out. */
static pd_status bind_sequences(pd_sdpa_task *task, side *s, size_t offsets, size_t lengths, pd_error *err) {
    if (s->is_ragged) bind(task, offsets, s->offsets, s->n_offsets * sizeof *s->offsets);
    if (s->is_ragged || !task->forward.padded) return PD_OK;
    if (!s->n_lengths) {
        s->lengths = task->full_lengths = malloc(s->batch * sizeof *task->full_lengths);
        if (!s->lengths) return pd_fail_no_memory(err);
        while (s->n_lengths < s->batch) task->full_lengths[s->n_lengths++] = s->length;
    }
    REQUIRE(s->n_lengths == s->batch, "there are %zu %s_lengths for %u sequences", s->n_lengths, s->name, s->batch);
    for (uint32_t i = 0; i < s->batch; i++)
        REQUIRE(s->lengths[i] <= s->length, "%s_lengths has %u, and there is room for %u tokens", s->name,
                s->lengths[i], s->length);
    bind(task, lengths, s->lengths, s->batch * sizeof *s->lengths);
    return PD_OK;
}

static pd_status read_values(const paged_v1_SdpaRequest *r, pd_sdpa_task *task, pd_error *err) {
    uint32_t shape[4];
    size_t last = r->k.shape.count - 1;
    memcpy(shape, r->k.shape.items, last * sizeof *shape);
    shape[last] = r->v.shape.count > last ? r->v.shape.items[last] : 0;
    PD_TRY(check_like("v", &r->v, r->k.dtype, shape, last + 1, err));
    task->forward.v_dim = (int32_t)shape[last];
    memcpy(task->o_shape, r->q.shape.items, r->q.shape.count * sizeof *shape);
    task->o_shape[r->q.shape.count - 1] = shape[last];
    BIND_TENSOR(task, v, r->v);
    return PD_OK;
}

static pd_status read_sequences(const paged_v1_SdpaRequest *r, pd_sdpa_task *task, pd_error *err) {
    bool head_major = r->layout == paged_v1_SdpaRequest_Layout_LAYOUT_BHSD;
    side q = {"q", r->q_offsets.items, r->q_lengths.items, r->q_offsets.count, .n_lengths = r->q_lengths.count};
    side kv = {"kv", r->kv_offsets.items, r->kv_lengths.items, r->kv_offsets.count, .n_lengths = r->kv_lengths.count};
    PD_TRY(read_side(&q, "q", &r->q, head_major, task->whole_offsets[0], err));
    PD_TRY(read_side(&kv, "k", &r->k, head_major, task->whole_offsets[1], err));
    PD_TRY(read_values(r, task, err));
    PD_TRY(read_pages(r, task, q.batch, &kv, err));
    REQUIRE(q.batch == kv.batch, "q has %u sequences, but k has %u", q.batch, kv.batch);
    REQUIRE(q.dim == kv.dim, "q has heads of size %u, but k of size %u", q.dim, kv.dim);

    pd_sdpa_desc *d = &task->forward;
    d->layout = head_major ? PD_SDPA_BHSD : PD_SDPA_BSHD;
    d->type = type_of(r->q.dtype), d->kv_type = type_of(r->k.dtype);
    d->batch = (int32_t)q.batch, d->qk_dim = (int32_t)q.dim;
    d->q_heads = (int32_t)q.heads, d->kv_heads = (int32_t)kv.heads;
    d->q_len = (int32_t)q.length, d->kv_len = (int32_t)kv.length;
    d->max_total_q = (int32_t)q.total, d->max_total_kv = (int32_t)kv.total;
    d->ragged_q = q.is_ragged, d->ragged_kv = kv.is_ragged;
    d->padded = q.n_lengths || kv.n_lengths;
    memcpy(task->stats_shape, (uint32_t[]){q.is_ragged ? q.total : q.batch, q.heads, q.length},
           sizeof task->stats_shape);
    BIND_TENSOR(task, q, r->q);
    BIND_TENSOR(task, k, r->k);
    PD_TRY(bind_sequences(task, &q, offsetof(pd_sdpa_args, q_offsets), offsetof(pd_sdpa_args, q_lengths), err));
    return bind_sequences(task, &kv, offsetof(pd_sdpa_args, kv_offsets), offsetof(pd_sdpa_args, kv_lengths), err);
}

/* ---------------------------------------------------------------- options */

/* Missing axes are the first ones. The library compares the shape with the scores'. */
static pd_status read_grid(const char *name, const paged_v1_Tensor *tensor, uint32_t types, pd_sdpa_grid *grid,
                           pd_error *err) {
    PD_TRY(check_tensor(name, tensor, types, err));
    REQUIRE(tensor->shape.count <= 4, "%s has %zu axes, and can have 4", name, tensor->shape.count);
    size_t n_missing = 4 - tensor->shape.count;
    for (size_t axis = 0; axis < 4; axis++)
        grid->shape[axis] = axis < n_missing ? 1 : tensor->shape.items[axis - n_missing];
    return PD_OK;
}

static pd_status read_scores(const paged_v1_SdpaRequest *r, pd_sdpa_task *task, pd_error *err) {
    pd_sdpa_desc *d = &task->forward;
    REQUIRE(!r->has_scale || r->scale > 0, "scale must be above 0");
    d->scale = r->scale;
    d->causal = r->causal, d->alibi = r->alibi;
    d->alignment = r->bottom_right ? PD_SDPA_BOTTOM_RIGHT : PD_SDPA_TOP_LEFT;
    d->left_bound = (int32_t)PD_MIN(r->left_bound, INT32_MAX);
    d->right_bound = (int32_t)PD_MIN(r->right_bound, MAX_SIZE);
    if (r->has_alibi_slopes) {
        REQUIRE(r->alibi, "alibi_slopes needs alibi");
        PD_TRY(check_like("alibi_slopes", &r->alibi_slopes, PD_DTYPE(F32), &task->stats_shape[1], 1, err));
        BIND_TENSOR(task, alibi_slopes, r->alibi_slopes);
    }
    if (r->has_bias) {
        PD_TRY(read_grid("bias", &r->bias, PD_FLOAT_DTYPES, &d->bias, err));
        d->bias_type = type_of(r->bias.dtype);
        BIND_TENSOR(task, bias, r->bias);
    }
    if (!r->has_mask) return PD_OK;
    BIND_TENSOR(task, mask, r->mask);
    return read_grid("mask", &r->mask, PD_DTYPE_BIT(BOOL), &d->mask, err);
}

static pd_status read_dropout(const paged_v1_SdpaRequest *r, pd_sdpa_task *task, pd_error *err) {
    pd_sdpa_desc *d = &task->forward;
    REQUIRE(r->dropout_probability >= 0 && r->dropout_probability < 1, "dropout_probability must be from 0 to below 1");
    REQUIRE(r->has_dropout_mask || !r->has_dropout_scale, "dropout_scale needs dropout_mask");
    bool is_drawn = !r->has_dropout_mask && r->dropout_probability > 0;
    REQUIRE(is_drawn || !r->return_dropout_mask, "return_dropout_mask needs a probability, and no given mask");
    if (r->has_dropout_mask) {
        d->dropout = PD_SDPA_DROPOUT_GIVEN;
        task->dropout_scale = r->has_dropout_scale ? r->dropout_scale : 1 / (1 - r->dropout_probability);
        REQUIRE(isfinite(task->dropout_scale) && task->dropout_scale > 0, "dropout_scale must be finite and above 0");
        BIND(task, dropout_scale, &task->dropout_scale, sizeof task->dropout_scale);
        BIND_TENSOR(task, dropout_mask, r->dropout_mask);
        return read_grid("dropout_mask", &r->dropout_mask, PD_DTYPE_BIT(BOOL), &d->dropout_mask, err);
    }
    if (!is_drawn) return PD_OK;
    d->dropout = PD_SDPA_DROPOUT_PHILOX;
    d->dropout_probability = r->dropout_probability;
    d->dump_dropout = r->return_dropout_mask;
    BIND(task, seed, &r->dropout_seed, sizeof r->dropout_seed);
    BIND(task, offset, &r->dropout_offset, sizeof r->dropout_offset);
    const uint32_t scores[] = {(uint32_t)d->batch, (uint32_t)d->q_heads, (uint32_t)d->q_len, (uint32_t)d->kv_len};
    if (d->dump_dropout) BIND(task, dropout_dump, NULL, bytes_of(scores, 4, sizeof(float)));
    return PD_OK;
}

static void read_fp8(const paged_v1_SdpaRequest *r, pd_sdpa_task *task) {
#define FACTOR(name) \
    if (r->fp8.has_##name) BIND(task, fp8.name, &r->fp8.name, sizeof(float));
#define MAXIMUM(name) BIND(task, fp8.name, NULL, sizeof(float));
    /* clang-format off */
    FACTOR(descale_q) FACTOR(descale_k) FACTOR(descale_v) FACTOR(scale_s) FACTOR(descale_s) FACTOR(scale_o)
    FACTOR(descale_o) FACTOR(descale_do) FACTOR(scale_dp) FACTOR(descale_dp)
    FACTOR(scale_dq) FACTOR(scale_dk) FACTOR(scale_dv)
    if (!pd_sdpa_is_fp8(task->forward.type)) return;
    MAXIMUM(amax_s) MAXIMUM(amax_o) MAXIMUM(amax_dq) MAXIMUM(amax_dk) MAXIMUM(amax_dv) MAXIMUM(amax_dp)
    /* clang-format on */
#undef FACTOR
#undef MAXIMUM
}

/* ---------------------------------------------------------------- the passes */

static pd_status read_forward(const paged_v1_SdpaRequest *r, pd_sdpa_task *task, pd_error *err) {
    size_t n_axes = r->q.shape.count, element_bytes = pd_wire_type_size(task->out_type);
    REQUIRE(r->has_o == r->has_stats && (r->has_d_o || !r->has_o), "o and stats go together, and need d_o");
    task->runs_forward = !r->has_o;
    task->forward.stats = r->return_stats || r->has_d_o;
    if (r->has_o) {
        PD_TRY(check_like("o", &r->o, task->out_type, task->o_shape, n_axes, err));
        PD_TRY(check_like("stats", &r->stats, PD_DTYPE(F32), task->stats_shape, n_axes - 1, err));
    }
    BIND(task, o, r->o.data.data, bytes_of(task->o_shape, n_axes, element_bytes));
    if (task->forward.stats)
        BIND(task, stats, r->stats.data.data, bytes_of(task->stats_shape, n_axes - 1, sizeof(float)));
    return pd_sdpa_check(pd_sdpa_validate(&task->forward, NULL), err);
}

static pd_status read_backward(const paged_v1_SdpaRequest *r, pd_sdpa_task *task, pd_error *err) {
    REQUIRE(!r->return_d_bias || (r->has_d_o && r->has_bias), "return_d_bias needs d_o and bias");
    if (!r->has_d_o) return PD_OK;
    PD_TRY(check_like("d_o", &r->d_o, task->out_type, task->o_shape, r->q.shape.count, err));
    task->runs_backward = true;
    task->backward = task->forward;
    task->backward.pass = PD_SDPA_BACKWARD;
    task->backward.dump_dropout &= !task->runs_forward;
    task->backward.bias_gradient = r->return_d_bias;
    task->backward.deterministic = r->deterministic;
    size_t element_bytes = pd_wire_type_size(task->out_type);
    BIND_TENSOR(task, d_o, r->d_o);
    BIND(task, d_q, NULL, bytes_of(r->q.shape.items, r->q.shape.count, element_bytes));
    BIND(task, d_k, NULL, bytes_of(r->k.shape.items, r->k.shape.count, element_bytes));
    BIND(task, d_v, NULL, bytes_of(r->v.shape.items, r->v.shape.count, element_bytes));
    if (r->return_d_bias) BIND(task, d_bias, NULL, r->bias.data.size);
    return pd_sdpa_check(pd_sdpa_validate(&task->backward, NULL), err);
}

pd_status pd_sdpa_task_read(const paged_v1_SdpaRequest *request, pd_sdpa_task *task, pd_error *err) {
    static const pd_sdpa_backend backends[] = {PD_SDPA_AUTO, PD_SDPA_CUDNN, PD_SDPA_NATIVE};
    REQUIRE((uint32_t)request->layout <= paged_v1_SdpaRequest_Layout_LAYOUT_BSHD, "there is no such layout");
    REQUIRE((uint32_t)request->backend < PD_COUNT(backends), "there is no such backend");
    REQUIRE((uint32_t)request->out_dtype <= PD_DTYPE(FP8_E5M2), "out_dtype must be a floating-point type");
    PD_TRY(read_sequences(request, task, err));
    task->backend = backends[request->backend];
    task->out_type = request->out_dtype ? request->out_dtype : request->q.dtype;
    task->forward.out_type = type_of(task->out_type);
    PD_TRY(read_scores(request, task, err));
    PD_TRY(read_dropout(request, task, err));
    read_fp8(request, task);
    PD_TRY(read_forward(request, task, err));
    return read_backward(request, task, err);
}

void pd_sdpa_task_free(pd_sdpa_task *task) { free(task->full_lengths); }
