#include "attention/sdpa/desc.h"

#include "attention/sdpa/context.h"
#include "base/math.h"

#include <math.h>
#include <string.h>

/* Keys and saved plans are these bytes, so there is no padding among them. */
_Static_assert(sizeof(pd_sdpa_desc) == 672, "new fields take the place of reserved ones");

/* No sum of a few offsets below this overflows, in bytes either. */
#define MAX_ELEMENTS ((double)((int64_t)1 << 48))

#define REQUIRE(condition, ...)                                         \
    do {                                                                \
        if (!(condition)) return pd_fail(err, PD_INVALID, __VA_ARGS__); \
    } while (0)

typedef struct {
    const char *name;
    int64_t value, least, most;
} bounded;

static pd_status check_bounds(const bounded *fields, size_t count, pd_error *err) {
    for (const bounded *f = fields; f < fields + count; f++) {
        REQUIRE(f->value >= f->least, "%s is %lld, and must be at least %lld", f->name, (long long)f->value,
                (long long)f->least);
        REQUIRE(f->value <= f->most, "%s is %lld, and must be at most %lld", f->name, (long long)f->value,
                (long long)f->most);
    }
    return PD_OK;
}

/* ---------------------------------------------------------------- sizes and options */

static pd_status check_ranges(const pd_sdpa_desc *d, pd_error *err) {
    enum { MAX_SIZE = 1 << 30, MAX_HEADS = 1 << 16, MAX_DIM = 1 << 16, LAST_TYPE = PD_SDPA_FP8_E5M2 };
#define FIELD(name, least, most) \
    { #name, d->name, least, most }
    const bounded fields[] = {
        FIELD(pass, 0, PD_SDPA_BACKWARD),
        FIELD(layout, 0, PD_SDPA_PACKED_QKV),
        FIELD(type, PD_SDPA_F32, LAST_TYPE),
        FIELD(kv_type, 0, LAST_TYPE),
        FIELD(out_type, 0, LAST_TYPE),
        FIELD(bias_type, 0, PD_SDPA_BF16),
        FIELD(compute_type, 0, PD_SDPA_BF16),
        FIELD(batch, 1, MAX_SIZE),
        FIELD(q_heads, 1, MAX_HEADS),
        FIELD(kv_heads, 0, MAX_HEADS),
        FIELD(q_len, 1, MAX_SIZE),
        FIELD(kv_len, 0, MAX_SIZE),
        FIELD(qk_dim, 1, MAX_DIM),
        FIELD(v_dim, 0, MAX_DIM),
        FIELD(alignment, 0, PD_SDPA_BOTTOM_RIGHT),
        FIELD(left_bound, 0, INT32_MAX),
        FIELD(right_bound, 0, MAX_SIZE),
        FIELD(dropout, 0, PD_SDPA_DROPOUT_GIVEN),
        FIELD(page_tokens, 0, MAX_SIZE),
        FIELD(n_pages, 0, INT32_MAX),
        FIELD(table_stride, 0, INT32_MAX),
        FIELD(max_total_q, 0, INT32_MAX),
        FIELD(max_total_kv, 0, INT32_MAX),
        FIELD(sm_limit, 0, INT32_MAX),
    };
#undef FIELD
    PD_TRY(check_bounds(fields, PD_COUNT(fields), err));
    for (size_t at = offsetof(pd_sdpa_desc, causal); at < offsetof(pd_sdpa_desc, reserved_flags); at++)
        REQUIRE(((const uint8_t *)d)[at] <= 1, "a flag of the description is neither true nor false");
    PD_TRY(pd_sdpa_check_reserved(d->reserved_flags, sizeof d->reserved_flags, "description", err));
    return pd_sdpa_check_reserved(d->reserved, sizeof d->reserved, "description", err);
}

static float default_scale(int32_t dim) { return (float)(1 / sqrt(dim)); }

static int32_t total_tokens(const pd_sdpa_desc *d, int32_t length) {
    return (int32_t)PD_MIN((int64_t)d->batch * length, INT32_MAX);
}

static void fill_defaults(pd_sdpa_desc *d) {
    if (!d->kv_type) d->kv_type = d->type;
    if (!d->out_type) d->out_type = d->type;
    if (!d->bias_type || !pd_sdpa_has(&d->bias)) d->bias_type = pd_sdpa_is_fp8(d->type) ? PD_SDPA_F32 : d->type;
    if (!d->compute_type) d->compute_type = PD_SDPA_F32;
    if (!d->kv_heads) d->kv_heads = d->q_heads;
    if (!d->kv_len) d->kv_len = d->q_len;
    if (!d->v_dim) d->v_dim = d->qk_dim;
    if (d->scale == 0) d->scale = d->device_scale ? 0 : default_scale(d->qk_dim);
    if (!d->max_total_q) d->max_total_q = total_tokens(d, d->q_len);
    if (!d->max_total_kv) d->max_total_kv = total_tokens(d, d->kv_len);
    if (!d->causal && !d->left_bound && !d->alibi) d->alignment = PD_SDPA_TOP_LEFT;
    if (d->pass == PD_SDPA_FORWARD) d->deterministic = false;
    if (d->pass == PD_SDPA_BACKWARD) d->stats = d->loose_rows = false;
    if (d->page_tokens) d->padded = true;
    if (d->page_tokens && !d->table_stride) d->table_stride = PD_DIV_UP(d->kv_len, d->page_tokens);
}

static pd_status check_options(const pd_sdpa_desc *d, pd_error *err) {
    const bool backward = d->pass == PD_SDPA_BACKWARD, philox = d->dropout == PD_SDPA_DROPOUT_PHILOX;
    REQUIRE(d->q_heads % d->kv_heads == 0, "%d query heads cannot share %d KV heads", d->q_heads, d->kv_heads);
    REQUIRE(isfinite(d->scale), "the scale is not finite");
    REQUIRE(!d->device_scale || d->scale == 0, "the scale is given both as a constant and by device_scale");
    REQUIRE(d->causal || !d->right_bound, "right_bound needs `causal`");
    REQUIRE(!philox || (d->dropout_probability > 0 && d->dropout_probability < 1),
            "dropout_probability is %g, and must be above 0 and below 1", d->dropout_probability);
    REQUIRE(philox || d->dropout_probability == 0, "dropout_probability needs PD_SDPA_DROPOUT_PHILOX");
    REQUIRE(philox || !d->dump_dropout, "dump_dropout needs PD_SDPA_DROPOUT_PHILOX");
    REQUIRE((d->dropout == PD_SDPA_DROPOUT_GIVEN) == pd_sdpa_has(&d->dropout_mask),
            "PD_SDPA_DROPOUT_GIVEN and dropout_mask need each other");
    REQUIRE(!d->bias_gradient || (backward && pd_sdpa_has(&d->bias)), "bias_gradient needs a bias and a backward pass");
    REQUIRE(!d->invariant || !backward, "`invariant` is for a forward pass; a backward one can be `deterministic`");
    REQUIRE(d->ragged_q || d->max_total_q == total_tokens(d, d->q_len), "max_total_q needs ragged_q");
    REQUIRE(d->ragged_kv || d->max_total_kv == total_tokens(d, d->kv_len), "max_total_kv needs ragged_kv");
    if (d->layout != PD_SDPA_PACKED_QKV) return PD_OK;
    REQUIRE(d->q_len == d->kv_len && d->ragged_q == d->ragged_kv && d->type == d->kv_type && !d->page_tokens,
            "packed QKV needs one length and one type, Q as ragged as K and V, and no pages");
    return PD_OK;
}

static pd_status check_pages(const pd_sdpa_desc *d, pd_error *err) {
    if (!d->page_tokens) {
        REQUIRE(!d->n_pages && !d->table_stride, "n_pages and table_stride need page_tokens");
        return PD_OK;
    }
    REQUIRE(!(d->page_tokens & (d->page_tokens - 1)), "a page of %d tokens is not a power of two", d->page_tokens);
    REQUIRE(d->n_pages, "pages need n_pages");
    REQUIRE((int64_t)d->table_stride * d->page_tokens >= d->kv_len, "a table of %d pages cannot hold %d keys",
            d->table_stride, d->kv_len);
    REQUIRE(!d->ragged_kv, "K and V cannot be both paged and ragged");
    return d->pass == PD_SDPA_FORWARD ? PD_OK : pd_fail(err, PD_UNSUPPORTED, "a backward pass cannot read pages");
}

/* ---------------------------------------------------------------- strides */

typedef struct {
    int64_t batch, heads, tokens, dim;
    bool ragged;
} extent;

/* Saturates, so that check_span can refuse what is too large. */
static int64_t times(int64_t a, int64_t b) { return (int64_t)fmin((double)a * (double)b, 2 * MAX_ELEMENTS); }

static pd_sdpa_strides token_major(extent e, int64_t token_elements) {
    return (pd_sdpa_strides){times(e.tokens, token_elements), e.dim, token_elements, 1};
}

static pd_sdpa_strides dense(extent e, bool head_major) {
    if (!head_major || e.ragged) return token_major(e, e.heads * e.dim);
    return (pd_sdpa_strides){times(e.heads, e.tokens * e.dim), e.tokens * e.dim, e.dim, 1};
}

static pd_status check_span(const char *name, const int64_t sizes[4], const int64_t strides[4], bool written,
                            pd_error *err) {
    double span = 0;
    for (int axis = 0; axis < 4; axis++) {
        REQUIRE(strides[axis] >= 0, "%s has a negative stride", name);
        REQUIRE(!written || strides[axis] || sizes[axis] == 1, "%s is written, so it cannot have a stride of 0", name);
        span += (double)sizes[axis] * (double)strides[axis];
    }
    REQUIRE(span <= MAX_ELEMENTS, "%s spans more than 2^48 elements", name);
    return PD_OK;
}

static pd_status complete_strides(const char *name, pd_sdpa_strides *s, pd_sdpa_strides fallback, extent e,
                                  bool written, pd_error *err) {
    if (!s->batch && !s->head && !s->token && !s->dim) *s = fallback;
    if (e.ragged) s->batch = 0;
    return check_span(
        name, (int64_t[]){e.ragged ? 1 : e.batch, e.heads, e.ragged ? times(e.batch, e.tokens) : e.tokens, e.dim},
        (int64_t[]){s->batch, s->head, s->token, s->dim}, written, err);
}

static pd_status complete_tensors(pd_sdpa_desc *d, pd_error *err) {
    const bool forward = d->pass == PD_SDPA_FORWARD, packed = d->layout == PD_SDPA_PACKED_QKV;
    const bool head_major = d->layout == PD_SDPA_BHSD;
    const int64_t blocks = d->page_tokens ? d->n_pages : d->batch, keys = d->page_tokens ? d->page_tokens : d->kv_len;
    const extent q = {d->batch, d->q_heads, d->q_len, d->qk_dim, d->ragged_q};
    const extent o = {d->batch, d->q_heads, d->q_len, d->v_dim, d->ragged_q};
    const extent stats = {d->batch, d->q_heads, d->q_len, 1, d->ragged_q};
    const extent k = {blocks, d->kv_heads, keys, d->qk_dim, d->ragged_kv};
    const extent v = {blocks, d->kv_heads, keys, d->v_dim, d->ragged_kv};
    const int64_t row = q.heads * q.dim + k.heads * (k.dim + v.dim);
    PD_TRY(complete_strides("Q", &d->q_strides, packed ? token_major(q, row) : dense(q, head_major), q, false, err));
    PD_TRY(complete_strides("K", &d->k_strides, packed ? token_major(k, row) : dense(k, head_major), k, false, err));
    PD_TRY(complete_strides("V", &d->v_strides, packed ? token_major(v, row) : dense(v, head_major), v, false, err));
    PD_TRY(complete_strides("O", &d->o_strides, dense(o, head_major), o, forward, err));
    PD_TRY(complete_strides("the statistics", &d->stats_strides, dense(stats, true), stats, forward, err));
    d->stats_strides.dim = 1;
    if (forward) {
        d->dq_strides = d->dk_strides = d->dv_strides = d->do_strides = (pd_sdpa_strides){0};
        return PD_OK;
    }
    PD_TRY(complete_strides("dQ", &d->dq_strides, d->q_strides, q, true, err));
    PD_TRY(complete_strides("dK", &d->dk_strides, d->k_strides, k, true, err));
    PD_TRY(complete_strides("dV", &d->dv_strides, d->v_strides, v, true, err));
    return complete_strides("dO", &d->do_strides, d->o_strides, o, false, err);
}

static pd_status complete_grid(const pd_sdpa_desc *d, const char *name, pd_sdpa_grid *grid, bool written,
                               pd_error *err) {
    static const char *const axes[] = {"batch", "head", "query", "key"};
    static const pd_sdpa_grid absent;
    if (memcmp(grid, &absent, sizeof absent) == 0) return PD_OK;
    const int64_t full[] = {d->batch, d->q_heads, d->q_len, d->kv_len};
    const bool is_dense = memcmp(grid->strides, absent.strides, sizeof absent.strides) == 0;
    int64_t dense_stride = 1;
    for (int axis = 3; axis >= 0; axis--) {
        const int64_t size = grid->shape[axis];
        REQUIRE(size == 1 || size == full[axis], "the %s axis of %s has size %lld, and must have 1 or %lld", axes[axis],
                name, (long long)size, (long long)full[axis]);
        if (is_dense || size == 1) grid->strides[axis] = size == 1 ? 0 : dense_stride;
        dense_stride = times(dense_stride, size);
    }
    return check_span(name, grid->shape, grid->strides, written, err);
}

pd_status pd_sdpa_complete(pd_sdpa_desc *desc, pd_error *err) {
    PD_TRY(check_ranges(desc, err));
    fill_defaults(desc);
    PD_TRY(check_options(desc, err));
    PD_TRY(check_pages(desc, err));
    PD_TRY(complete_tensors(desc, err));
    PD_TRY(complete_grid(desc, "the bias", &desc->bias, desc->bias_gradient, err));
    PD_TRY(complete_grid(desc, "the mask", &desc->mask, false, err));
    return complete_grid(desc, "the dropout mask", &desc->dropout_mask, false, err);
}

bool pd_sdpa_same(const pd_sdpa_desc *a, const pd_sdpa_desc *b) {
    return memcmp((const char *)a, (const char *)b, sizeof *a) == 0;
}

pd_sdpa_status pd_sdpa_validate(const pd_sdpa_desc *desc, pd_sdpa_desc *complete) {
    PD_SDPA_NEED(desc);
    pd_sdpa_desc copy = *desc;
    pd_status status = pd_sdpa_complete(&copy, pd_sdpa_error());
    if (status == PD_OK && complete) *complete = copy;
    return pd_sdpa_result(status);
}

/* ---------------------------------------------------------------- arguments */

typedef enum { UNUSED, OPTIONAL, NEEDED } use;

static use needed_if(bool condition) { return condition ? NEEDED : UNUSED; }
static use optional_if(bool condition) { return condition ? OPTIONAL : UNUSED; }
static use lengths_use(const pd_sdpa_desc *d, bool ragged) { return ragged ? OPTIONAL : needed_if(d->padded); }

pd_status pd_sdpa_complete_args(const pd_sdpa_desc *d, pd_sdpa_args *args, pd_error *err) {
    const bool backward = d->pass == PD_SDPA_BACKWARD;
    const bool philox = d->dropout == PD_SDPA_DROPOUT_PHILOX, given = d->dropout == PD_SDPA_DROPOUT_GIVEN;
#define ARGUMENT(name, use) \
    { #name, args->name, use }
    const struct {
        const char *name;
        const void *pointer;
        use use;
    } arguments[] = {
        ARGUMENT(q, NEEDED),
        ARGUMENT(k, NEEDED),
        ARGUMENT(v, NEEDED),
        ARGUMENT(o, NEEDED),
        ARGUMENT(stats, needed_if(backward || d->stats)),
        /* So that both passes can take the same arguments. */
        ARGUMENT(d_o, backward ? NEEDED : OPTIONAL),
        ARGUMENT(d_q, backward ? NEEDED : OPTIONAL),
        ARGUMENT(d_k, backward ? NEEDED : OPTIONAL),
        ARGUMENT(d_v, backward ? NEEDED : OPTIONAL),
        ARGUMENT(d_bias, backward ? needed_if(d->bias_gradient) : OPTIONAL),
        ARGUMENT(bias, needed_if(pd_sdpa_has(&d->bias))),
        ARGUMENT(mask, needed_if(pd_sdpa_has(&d->mask))),
        ARGUMENT(scale, needed_if(d->device_scale)),
        ARGUMENT(alibi_slopes, optional_if(d->alibi)),
        ARGUMENT(q_lengths, lengths_use(d, d->ragged_q)),
        ARGUMENT(kv_lengths, lengths_use(d, d->ragged_kv)),
        ARGUMENT(q_offsets, needed_if(d->ragged_q)),
        ARGUMENT(kv_offsets, needed_if(d->ragged_kv)),
        ARGUMENT(k_pages, needed_if(d->page_tokens)),
        ARGUMENT(v_pages, optional_if(d->page_tokens)),
        ARGUMENT(seed, needed_if(philox)),
        ARGUMENT(offset, needed_if(philox)),
        ARGUMENT(dropout_dump, d->dump_dropout ? NEEDED : optional_if(backward && philox)),
        ARGUMENT(dropout_mask, needed_if(given)),
        ARGUMENT(dropout_scale, needed_if(given)),
        ARGUMENT(dropout_scale_inverse, optional_if(given)),
    };
#undef ARGUMENT
    for (size_t i = 0; i < PD_COUNT(arguments); i++) {
        REQUIRE(arguments[i].pointer || arguments[i].use != NEEDED, "args.%s is NULL", arguments[i].name);
        REQUIRE(!arguments[i].pointer || arguments[i].use != UNUSED,
                "args.%s is set, but the description has no use for it", arguments[i].name);
    }
    const bool has_fp8 = pd_sdpa_is_fp8(d->type) || pd_sdpa_is_fp8(d->kv_type) || pd_sdpa_is_fp8(d->out_type);
    REQUIRE(has_fp8 || memcmp(&args->fp8, &(pd_sdpa_fp8_args){0}, sizeof args->fp8) == 0,
            "args.fp8 is set, but no type is FP8");
    if (!args->v_pages) args->v_pages = args->k_pages;
    if (!d->dump_dropout) args->dropout_dump = NULL;
    if (!backward) args->d_o = args->d_q = args->d_k = args->d_v = args->d_bias = NULL;
    return pd_sdpa_check_reserved(args->reserved, sizeof args->reserved, "arguments", err);
}

pd_status pd_sdpa_complete_split(pd_sdpa_qkv_split *s, pd_error *err) {
    if (!s->kv_heads) s->kv_heads = s->q_heads;
    const bounded fields[] = {
        {"type", s->type, PD_SDPA_F32, PD_SDPA_BF16},
        {"layout", s->layout, 0, PD_SDPA_BSHD},
        {"batch", s->batch, 1, INT32_MAX},
        {"tokens", s->tokens, 1, INT32_MAX},
        {"q_heads", s->q_heads, 1, UINT16_MAX},
        {"kv_heads", s->kv_heads, 1, UINT16_MAX},
        {"dim", s->dim, 1, UINT16_MAX},
    };
    PD_TRY(check_bounds(fields, PD_COUNT(fields), err));
    REQUIRE((double)s->batch * s->tokens * (s->q_heads + 2 * s->kv_heads) * s->dim <= MAX_ELEMENTS,
            "the projection has more than 2^48 elements");
    REQUIRE(s->qkv && s->q && s->k && s->v, "qkv, q, k or v is NULL");
    REQUIRE(isfinite(s->q_scale), "q_scale is not finite");
    if (s->q_scale == 0) s->q_scale = default_scale(s->dim);
    return pd_sdpa_check_reserved(s->reserved, sizeof s->reserved, "split", err);
}

/* Past the largest power of two, heads take every other slope of twice as many. */
float pd_sdpa_alibi_slope(int32_t head, int32_t n_heads) {
    int64_t power = 1;
    while (2 * power <= n_heads) power *= 2;
    const double steps = head < power ? head + 1.0 : (double)(head - power) + 0.5;
    return (float)exp2(-8 * steps / (double)power);
}
