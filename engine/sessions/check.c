#include "engine/sessions/check.h"

#include "base/math.h"

#include <math.h>
#include <string.h>

pd_status pd_session_check_open(const pd_session_call *call, pd_error *err) {
    const pd_attend_options *options = &call->options;
    if (!isfinite(options->scale)) return pd_fail(err, PD_INVALID, "scale must be finite");
    if (options->left_bound > INT32_MAX) return pd_fail(err, PD_INVALID, "left_bound must be at most %d", INT32_MAX);
    if (options->bidirectional && (options->left_bound || options->alibi))
        return pd_fail(err, PD_INVALID, "a bidirectional session can have neither a left_bound nor alibi");
    if (call->rolling && !options->left_bound) return pd_fail(err, PD_INVALID, "rolling needs a left_bound");
    return PD_OK;
}

/* Without its sign, a float's bits rise with its size, and NaN's lie above infinity's. The inner loops have a fixed
 * length so that they are vectorised. */
#define DEFINE_LARGEST_MAGNITUDE(name, word, mask)                                        \
    static word name(const char *data, size_t count) {                                    \
        word largest = 0, block[64];                                                      \
        for (size_t done = 0; done < count; done += PD_COUNT(block)) {                    \
            if (count - done >= PD_COUNT(block)) {                                        \
                memcpy(block, data + done * sizeof(word), sizeof block);                  \
            } else {                                                                      \
                memset(block, 0, sizeof block);                                           \
                memcpy(block, data + done * sizeof(word), (count - done) * sizeof(word)); \
            }                                                                             \
            for (size_t i = 0; i < PD_COUNT(block); i++) {                                \
                word magnitude = (word)(block[i] & (mask));                               \
                largest = magnitude > largest ? magnitude : largest;                      \
            }                                                                             \
        }                                                                                 \
        return largest;                                                                   \
    }

DEFINE_LARGEST_MAGNITUDE(largest_of_16_bits, int16_t, INT16_MAX)
DEFINE_LARGEST_MAGNITUDE(largest_of_32_bits, int32_t, INT32_MAX)

/* NaN if any element is. */
static float largest_magnitude(pd_host_rows rows, size_t count) {
    float largest;
    if (rows.type == PD_F32)
        pd_to_f32(&largest, &(int32_t){largest_of_32_bits(rows.data, count)}, PD_F32, 1);
    else
        pd_to_f32(&largest, &(int16_t){largest_of_16_bits(rows.data, count)}, rows.type, 1);
    return largest;
}

/* FP8 would saturate, and quietly give another result than the one that was asked for. */
static bool fits(float value, pd_dtype type) {
    if (type == PD_FP8_E4M3) return value <= PD_FP8_MAX;
    float stored, restored;
    pd_from_f32(&stored, type, &value, 1);
    pd_to_f32(&restored, &stored, type, 1);
    return isfinite(restored);
}

static pd_status check_values(const char *name, const pd_session_tensor *tensor, pd_dtype kept_as, pd_error *err) {
    float largest = largest_magnitude(tensor->rows, (size_t)tensor->n_tokens * tensor->n_heads * tensor->head_dim);
    if (!isfinite(largest)) return pd_fail(err, PD_INVALID, "%s holds a value that is not finite", name);
    if (fits(largest, kept_as)) return PD_OK;
    return pd_fail(err, PD_INVALID, "%s holds a value of size %g, which is not finite in this server's %s", name,
                   largest, pd_dtype_name(kept_as));
}

static pd_status check_shape(const char *name, const pd_session_tensor *tensor, uint32_t n_heads, uint32_t head_dim,
                             pd_error *err) {
    if (tensor->n_heads == n_heads && tensor->head_dim == head_dim) return PD_OK;
    return pd_fail(err, PD_INVALID, "%s has the shape [%u, %u, %u], and this model needs [tokens, %u, %u]", name,
                   tensor->n_tokens, tensor->n_heads, tensor->head_dim, n_heads, head_dim);
}

static pd_status check_token_counts(uint32_t n_queries, uint32_t n_keys, uint32_t n_values, pd_error *err) {
    if (n_keys != n_values) return pd_fail(err, PD_INVALID, "k has %u tokens, but v has %u", n_keys, n_values);
    if (!n_keys && !n_queries) return pd_fail(err, PD_INVALID, "q, k and v have no tokens");
    if (n_keys && n_queries > n_keys)
        return pd_fail(err, PD_INVALID, "q has %u tokens, but k has only %u", n_queries, n_keys);
    return PD_OK;
}

pd_status pd_session_check_attend(const pd_session_call *call, const pd_attend_geometry *geometry, pd_error *err) {
    const pd_kv_format *kv = &geometry->kv;
    if (call->layer >= geometry->n_layers)
        return pd_fail(err, PD_INVALID, "there is no layer %u: the model has %u", call->layer, geometry->n_layers);
    PD_TRY(check_shape("q", &call->q, geometry->n_q_heads, kv->head_dim, err));
    PD_TRY(check_shape("k", &call->k, kv->n_heads, kv->head_dim, err));
    PD_TRY(check_shape("v", &call->v, kv->n_heads, kv->head_dim, err));
    PD_TRY(check_token_counts(call->q.n_tokens, call->k.n_tokens, call->v.n_tokens, err));
    PD_TRY(check_values("k", &call->k, kv->type, err));
    PD_TRY(check_values("v", &call->v, kv->type, err));
    return check_values("q", &call->q, geometry->q_type, err);
}
