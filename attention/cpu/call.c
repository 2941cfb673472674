#include "attention/cpu/call.h"

#include "attention/cpu/elements.h"

#include <string.h>

/* ---------------------------------------------------------------- sequences */

static int64_t length_of(const int32_t *lengths, const int32_t *offsets, int32_t index, int32_t longest) {
    return lengths ? lengths[index] : offsets ? (int64_t)offsets[index + 1] - offsets[index] : longest;
}

pd_flash_sequence pd_flash_sequence_at(const pd_flash_call *call, int32_t index) {
    const pd_sdpa_args *args = call->args;
    pd_flash_sequence seq = {
        .index = index,
        .n_tokens = (int32_t)length_of(args->q_lengths, args->q_offsets, index, call->desc->q_len),
        .n_keys = (int32_t)length_of(args->kv_lengths, args->kv_offsets, index, call->desc->kv_len),
        .q_start = args->q_offsets ? args->q_offsets[index] : 0,
        .kv_start = args->kv_offsets ? args->kv_offsets[index] : 0,
    };
    if (call->desc->alignment == PD_SDPA_BOTTOM_RIGHT) seq.diagonal = seq.n_keys - seq.n_tokens;
    return seq;
}

static int32_t clamp_key(const pd_flash_sequence *seq, int64_t key) {
    return key < 0 ? 0 : key > seq->n_keys ? seq->n_keys : (int32_t)key;
}

pd_flash_keys pd_flash_keys_for(const pd_flash_call *call, const pd_flash_sequence *seq, int32_t first_token,
                                int32_t last_token) {
    const pd_sdpa_desc *d = call->desc;
    const int64_t past_diagonal = (int64_t)seq->diagonal + 1;
    return (pd_flash_keys){d->left_bound ? clamp_key(seq, past_diagonal + first_token - d->left_bound) : 0,
                           d->causal ? clamp_key(seq, past_diagonal + last_token + d->right_bound) : seq->n_keys};
}

/* ---------------------------------------------------------------- checks */

static pd_status check_side(const char *side, const int32_t *lengths, const int32_t *offsets, int32_t batch,
                            int32_t longest, int32_t max_total, pd_error *err) {
    for (int32_t i = 0; i < batch && (lengths || offsets); i++) {
        const int64_t length = length_of(lengths, offsets, i, longest);
        if (length < 0 || length > longest)
            return pd_fail(err, PD_INVALID, "%s_%s gives sequence %d a length of %lld, and %s_len is %d", side,
                           lengths ? "lengths" : "offsets", i, (long long)length, side, longest);
        if (offsets && (offsets[i] < 0 || offsets[i] + length > offsets[i + 1]))
            return pd_fail(err, PD_INVALID, "%s_offsets of %d and %d cannot hold the %lld tokens of sequence %d", side,
                           offsets[i], offsets[i + 1], (long long)length, i);
    }
    if (offsets && offsets[batch] > max_total)
        return pd_fail(err, PD_INVALID, "%s_offsets end at %d, and max_total_%s is %d", side, offsets[batch], side,
                       max_total);
    return PD_OK;
}

/* Only the pages that some query may see. */
static pd_status check_table(const pd_flash_call *call, const char *name, const int32_t *table, pd_error *err) {
    const pd_sdpa_desc *d = call->desc;
    const int shift = __builtin_ctz(d->page_tokens);
    for (int32_t i = 0; i < d->batch; i++, table += d->table_stride) {
        const pd_flash_sequence seq = pd_flash_sequence_at(call, i);
        const pd_flash_keys keys = pd_flash_keys_for(call, &seq, 0, seq.n_tokens - 1);
        if (!seq.n_tokens || keys.first >= keys.end) continue;
        for (int32_t at = keys.first >> shift; at <= (keys.end - 1) >> shift; at++)
            if ((uint32_t)table[at] >= (uint32_t)d->n_pages)
                return pd_fail(err, PD_INVALID, "%s[%d][%d] is %d, and n_pages is %d", name, i, at, table[at],
                               d->n_pages);
    }
    return PD_OK;
}

static pd_status check_indices(const pd_flash_call *call, pd_error *err) {
    const pd_sdpa_desc *d = call->desc;
    const pd_sdpa_args *args = call->args;
    PD_TRY(check_side("q", args->q_lengths, args->q_offsets, d->batch, d->q_len, d->max_total_q, err));
    PD_TRY(check_side("kv", args->kv_lengths, args->kv_offsets, d->batch, d->kv_len, d->max_total_kv, err));
    if (args->k_pages) PD_TRY(check_table(call, "k_pages", args->k_pages, err));
    return args->v_pages == args->k_pages ? PD_OK : check_table(call, "v_pages", args->v_pages, err);
}

/* ---------------------------------------------------------------- tensors and factors */

static float or_one(const float *factor) { return factor ? *factor : 1; }

static pd_flash_tensor tensor(const void *data, pd_sdpa_type type, int32_t dim, pd_sdpa_strides s, const float *factor,
                              float *amax) {
    const int64_t size = (int64_t)pd_sdpa_type_size(type);
    const pd_sdpa_strides bytes = {s.batch * size, s.head * size, s.token * size, s.dim * size};
    if (amax) *amax = 0;
    return (pd_flash_tensor){(char *)data, type, dim, bytes, or_one(factor), amax};
}

static void add_forward(pd_flash_call *call, const pd_sdpa_desc *d, const pd_sdpa_args *args) {
    call->o = tensor(args->o, d->out_type, d->v_dim, d->o_strides, args->fp8.scale_o, args->fp8.amax_o);
    if (args->fp8.amax_s) *args->fp8.amax_s = 0;
    /* Weights are rounded before their sum is known, when the largest is 1. A scale that suits the probabilities would
     * saturate them, so its excess is applied afterwards. */
    const float excess = call->weights.scale / pd_flash_fp8_max(d->type);
    if (call->rounds && excess > 1)
        call->weights = (pd_flash_rounding){pd_flash_fp8_max(d->type), call->weights.descale * excess};
}

static void add_backward(pd_flash_call *call, const pd_sdpa_desc *d, const pd_sdpa_args *args) {
    const pd_sdpa_fp8_args *fp8 = &args->fp8;
    call->o = tensor(args->o, d->out_type, d->v_dim, d->o_strides, fp8->descale_o, NULL);
    call->d_o = tensor(args->d_o, d->out_type, d->v_dim, d->do_strides, fp8->descale_do, NULL);
    call->d_q = tensor(args->d_q, d->out_type, d->qk_dim, d->dq_strides, fp8->scale_dq, fp8->amax_dq);
    call->d_k = tensor(args->d_k, d->out_type, d->qk_dim, d->dk_strides, fp8->scale_dk, fp8->amax_dk);
    call->d_v = tensor(args->d_v, d->out_type, d->v_dim, d->dv_strides, fp8->scale_dv, fp8->amax_dv);
    if (fp8->amax_dp) *fp8->amax_dp = 0;
    if (call->rounds) call->d_scores = (pd_flash_rounding){or_one(fp8->scale_dp), or_one(fp8->descale_dp)};
}

pd_status pd_flash_call_init(pd_flash_call *call, const pd_sdpa_desc *desc, const pd_sdpa_args *args, pd_error *err) {
    const pd_sdpa_fp8_args *fp8 = &args->fp8;
    *call = (pd_flash_call){
        .desc = desc,
        .args = args,
        .q = tensor(args->q, desc->type, desc->qk_dim, desc->q_strides, fp8->descale_q, NULL),
        .k = tensor(args->k, desc->kv_type, desc->qk_dim, desc->k_strides, fp8->descale_k, NULL),
        .v = tensor(args->v, desc->kv_type, desc->v_dim, desc->v_strides, fp8->descale_v, NULL),
        .stats = tensor(args->stats, PD_SDPA_F32, 1, desc->stats_strides, NULL, NULL),
        .group = desc->q_heads / desc->kv_heads,
        .scale = args->scale ? *args->scale : desc->scale,
        .dropout_scale = args->dropout_scale ? *args->dropout_scale : 1 / (1 - desc->dropout_probability),
        .weights = {1, 1},
        .d_scores = {1, 1},
        .has_addends = args->bias || args->mask || desc->alibi,
        .rounds = pd_sdpa_is_fp8(desc->type),
        .kv_alike =
            args->k_pages == args->v_pages && !memcmp(&desc->k_strides, &desc->v_strides, sizeof desc->k_strides),
    };
    PD_TRY(check_indices(call, err));
    call->score_scale = call->scale * call->q.factor * call->k.factor;
    if (call->rounds) call->weights = (pd_flash_rounding){or_one(fp8->scale_s), or_one(fp8->descale_s)};
    (desc->pass == PD_SDPA_FORWARD ? add_forward : add_backward)(call, desc, args);
    return PD_OK;
}

void pd_flash_dense_strides(const pd_sdpa_grid *grid, int64_t strides[4]) {
    for (int64_t axis = 3, step = 1; axis >= 0; step *= grid->shape[axis--])
        strides[axis] = grid->shape[axis] > 1 ? step : 0;
}

void pd_flash_raise_amax(float *amax, float magnitude) {
    if (!amax) return;
    float seen;
    __atomic_load(amax, &seen, __ATOMIC_RELAXED);
    while (magnitude > seen &&
           !__atomic_compare_exchange(amax, &seen, &magnitude, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}
