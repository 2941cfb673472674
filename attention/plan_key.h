#ifndef PD_ATTENTION_PLAN_KEY_H
#define PD_ATTENTION_PLAN_KEY_H

#include <stdint.h>

/* All that a plan fixes. True lengths, page tables and the scale are run-time data, and strides follow from the sizes.
 * It has no padding, so it is compared, hashed and stored as bytes. */
typedef struct {
    uint32_t dtype;
    uint32_t n_q_heads, n_kv_heads, head_dim, page_tokens;
    uint32_t window;                          /* 0 for none */
    uint32_t max_seqs, max_queries, max_keys; /* bucketed; one query means dense rows, more mean ragged ones */
    uint32_t max_pages;
    uint32_t capability, n_sms, library_version;
} pd_plan_key;

#endif
