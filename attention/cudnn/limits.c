/* What cuDNN's attention cannot do. It refuses much of this itself, but with no reason that a user could act on. */
#include "attention/cudnn/recipe.h"

#include "base/math.h"

enum { OLDEST_VERSION = 91002, VECTOR_BYTES = 16 };

#define MAX_SCORES 0x1p56 /* so that no size in bytes overflows */

#define REFUSE_IF(condition, ...)                                        \
    do {                                                                 \
        if (condition) return pd_fail(err, PD_UNSUPPORTED, __VA_ARGS__); \
    } while (0)

static pd_status check_types(const pd_sdpa_desc *d, pd_error *err) {
    REFUSE_IF(d->type == PD_SDPA_F32, "it takes f16, bf16 and FP8, not f32");
    REFUSE_IF(d->kv_type != d->type, "K and V must have the type of Q");
    REFUSE_IF(d->out_type != d->type, "the results must have the type of Q");
    REFUSE_IF(d->compute_type != PD_SDPA_F32, "the compute type must be f32");
    return PD_OK;
}

static pd_status check_sizes(const pd_sdpa_desc *d, int capability, pd_error *err) {
    const int step = VECTOR_BYTES / (int)pd_sdpa_type_size(d->type);
    const int most = d->pass == PD_SDPA_BACKWARD && capability < PD_HOPPER ? 128 : 256;
    REFUSE_IF(d->qk_dim % step || d->v_dim % step || d->qk_dim > most || d->v_dim > most,
              "head sizes must be multiples of %d up to %d, not %d and %d", step, most, d->qk_dim, d->v_dim);
    REFUSE_IF((double)d->batch * d->q_heads * d->q_len * d->kv_len > MAX_SCORES, "there are more than 2^56 scores");
    REFUSE_IF(d->dropout && d->q_len == 1, "dropout needs more than one query");
    REFUSE_IF(d->pass == PD_SDPA_BACKWARD && d->q_len == 1 && d->kv_len == 1,
              "a backward pass needs more than one query or key");
    return PD_OK;
}

static pd_status check_strides(const pd_sdpa_desc *d, pd_error *err) {
    const int64_t step = VECTOR_BYTES / (int64_t)pd_sdpa_type_size(d->type);
    const int64_t blocks = d->page_tokens ? d->n_pages : d->batch, keys = d->page_tokens ? d->page_tokens : d->kv_len;
    const struct {
        const char *name;
        pd_sdpa_strides strides;
        bool of_keys;
    } tensors[] = {{"Q", d->q_strides, false},  {"K", d->k_strides, true},    {"V", d->v_strides, true},
                   {"O", d->o_strides, false},  {"dO", d->do_strides, false}, {"dQ", d->dq_strides, false},
                   {"dK", d->dk_strides, true}, {"dV", d->dv_strides, true}};
    for (size_t i = 0; i < PD_COUNT(tensors) / (d->pass == PD_SDPA_BACKWARD ? 1 : 2); i++) {
        const pd_sdpa_strides s = tensors[i].strides;
        const bool of_keys = tensors[i].of_keys, ragged = of_keys ? d->ragged_kv : d->ragged_q;
        REFUSE_IF(s.dim != 1, "the elements of a head of %s must follow each other", tensors[i].name);
        REFUSE_IF(s.batch % step || s.head % step || s.token % step, "the strides of %s must be multiples of %d bytes",
                  tensors[i].name, VECTOR_BYTES);
        const int offset_bits = d->ragged_q ? 40 : 31;
        REFUSE_IF(ragged &&
                      (double)s.token * (of_keys ? d->max_total_kv : d->max_total_q) >= (double)(1LL << offset_bits),
                  "ragged %s must span fewer than 2^%d elements", tensors[i].name, offset_bits);
        REFUSE_IF((!s.batch && !ragged && (of_keys ? blocks : d->batch) > 1) ||
                      (!s.head && (of_keys ? d->kv_heads : d->q_heads) > 1) ||
                      (!s.token && (ragged || (of_keys ? keys : d->q_len) > 1)),
                  "%s cannot be broadcast by a stride of 0", tensors[i].name);
    }
    return PD_OK;
}

static pd_status check_scores(const pd_sdpa_desc *d, pd_error *err) {
    const bool is_shifted =
        d->alignment == PD_SDPA_BOTTOM_RIGHT && (d->q_len != d->kv_len || d->padded || d->ragged_q || d->ragged_kv);
    REFUSE_IF(d->scale < 0, "the scale must be positive"); /* it multiplies the masks' -infinity */
    REFUSE_IF(d->bias_gradient && d->device_scale, "dBias needs a constant scale");
    REFUSE_IF(d->alibi && is_shifted && d->pass == PD_SDPA_FORWARD && d->q_len > 1 && (!d->causal || d->right_bound),
              "ALiBi from the bottom right needs a causal mask with a right bound of 0");
    return PD_OK;
}

static pd_status check_fp8(const pd_sdpa_desc *d, int capability, pd_error *err) {
    REFUSE_IF(capability < PD_HOPPER, "FP8 needs Hopper");
    REFUSE_IF(d->deterministic, "an FP8 backward pass cannot be deterministic");
    REFUSE_IF(pd_sdpa_has(&d->bias) || pd_sdpa_has(&d->mask) || d->alibi, "FP8 takes no bias, mask or ALiBi");
    REFUSE_IF(d->dropout, "FP8 takes no dropout");
    REFUSE_IF(d->pass == PD_SDPA_BACKWARD && (d->ragged_q || d->ragged_kv), "an FP8 backward pass cannot be ragged");
    REFUSE_IF(d->pass == PD_SDPA_BACKWARD && d->q_len % 64,
              "an FP8 backward pass needs a q_len that is a multiple of 64");
    REFUSE_IF(d->pass == PD_SDPA_BACKWARD && (d->qk_dim != 128 || d->v_dim != 128),
              "an FP8 backward pass needs head sizes of 128");
    REFUSE_IF(d->pass == PD_SDPA_FORWARD && d->q_len == 1, "FP8 needs more than one query");
    return PD_OK;
}

pd_status pd_cudnn_check(const pd_sdpa_desc *d, int capability, pd_error *err) {
    REFUSE_IF(cudnnGetVersion() < OLDEST_VERSION, "this version is too old: 9.10.2 is needed");
    REFUSE_IF(cudnnGetVersion() == 91400 && d->left_bound && !d->causal && d->kv_len > 1024,
              "9.14.0 miscomputes a left bound without a right one on more than 1,024 keys");
    REFUSE_IF(d->invariant, "it does not promise that a query's bits are the same in every batch");
    PD_TRY(check_types(d, err));
    PD_TRY(check_scores(d, err));
    PD_TRY(check_sizes(d, capability, err));
    PD_TRY(check_strides(d, err));
    return pd_sdpa_is_fp8(d->type) ? check_fp8(d, capability, err) : PD_OK;
}
