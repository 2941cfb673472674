/* One execution on the CPU: its description and arguments, in the terms that the loops use. */
#ifndef PD_ATTENTION_CPU_CALL_H
#define PD_ATTENTION_CPU_CALL_H

#include "attention/sdpa/sdpa.h"

typedef struct {
    char *data;
    pd_sdpa_type type;
    uint32_t dim;
    pd_sdpa_strides strides; /* in bytes */
    float factor;            /* FP8's descale if it is read, and its scale if it is written */
    float *amax;
} pd_flash_tensor;

/* How a matrix between two products is rounded to FP8: what multiplies it before, and the next product after. */
typedef struct {
    float scale, descale;
} pd_flash_rounding;

typedef struct {
    const pd_sdpa_desc *desc;
    const pd_sdpa_args *args;
    pd_flash_tensor q, k, v, o, stats, d_o, d_q, d_k, d_v;
    uint32_t group; /* query heads for each KV head */
    float scale;
    float score_scale;   /* turns a product of stored Q and K into a score */
    float dropout_scale; /* 1 without dropout */
    pd_flash_rounding weights, d_scores;
    bool has_addends; /* a bias, a mask or ALiBi */
    bool rounds;      /* to FP8 between products */
    bool kv_alike;    /* a key and its value lie at the same offset */
} pd_flash_call;

typedef struct {
    int32_t index, n_tokens, n_keys;
    int32_t q_start, kv_start; /* in ragged tensors, and else 0 */
    int32_t diagonal;          /* the key on the first token's */
} pd_flash_sequence;

typedef struct {
    int32_t first, end;
} pd_flash_keys;

/* Refuses lengths, offsets and pages that would lead outside the tensors. Borrows the description and the arguments. */
pd_status pd_flash_call_init(pd_flash_call *call, const pd_sdpa_desc *desc, const pd_sdpa_args *args, pd_error *err);

pd_flash_sequence pd_flash_sequence_at(const pd_flash_call *call, int32_t index);
/* Those within the bounds of any token from the first to the last. Neither end ever falls from token to token. */
pd_flash_keys pd_flash_keys_for(const pd_flash_call *call, const pd_flash_sequence *seq, int32_t first_token,
                                int32_t last_token);

/* Of a row, in bytes. `token` counts from the tensor's start, so it includes q_start or kv_start. */
static inline int64_t pd_flash_offset(const pd_flash_tensor *tensor, int64_t batch, int64_t head, int64_t token) {
    return batch * tensor->strides.batch + head * tensor->strides.head + token * tensor->strides.token;
}

/* Those of the grid's shape without gaps, and 0 where it is broadcast. */
void pd_flash_dense_strides(const pd_sdpa_grid *grid, int64_t strides[4]);

/* Safe from any thread. `amax` may be NULL. */
void pd_flash_raise_amax(float *amax, float magnitude);

#endif
