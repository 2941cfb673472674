/* The few shapes that plans are built for. A plan for far more keys than a batch has costs nothing, so all share one
 * key limit. Spare sequences and queries cost a little, so those come in steps. */
#ifndef PD_ATTENTION_BUCKETS_H
#define PD_ATTENTION_BUCKETS_H

#include "attention/attention.h"

typedef struct {
    uint32_t n_seqs, n_queries; /* one query means a batch of decodes */
} pd_bucket;

/* The bucket of n_seqs chunks, of which the longest has n_queries. It has more than one query. */
pd_bucket pd_chunk_bucket(uint32_t n_seqs, uint32_t n_queries);

enum { PD_MAX_BUCKETS = 256 };

/* Every bucket that sequences of at least min_queries can need within the limits. Returns their number, which may be
 * more than the PD_MAX_BUCKETS that it stores. */
uint32_t pd_list_buckets(const pd_attn_config *config, uint32_t min_queries, pd_bucket buckets[PD_MAX_BUCKETS]);

#endif
