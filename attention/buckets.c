#include "attention/buckets.h"

#include "base/math.h"

enum { SEQ_STEP = 4, QUERY_STEP = 4, FEWEST_QUERIES = 2048 };

pd_bucket pd_chunk_bucket(uint32_t n_seqs, uint32_t n_queries) {
    pd_bucket bucket = {1, FEWEST_QUERIES};
    while (bucket.n_seqs < n_seqs) bucket.n_seqs *= SEQ_STEP;
    while (bucket.n_queries < n_queries) bucket.n_queries *= QUERY_STEP;
    return bucket;
}

static uint32_t add(pd_bucket buckets[PD_MAX_BUCKETS], uint32_t count, pd_bucket bucket) {
    if (count < PD_MAX_BUCKETS) buckets[count] = bucket;
    return count + 1;
}

uint32_t pd_list_buckets(const pd_attn_config *config, uint32_t min_queries, pd_bucket buckets[PD_MAX_BUCKETS]) {
    uint32_t count = 0;
    for (uint32_t n = 1; min_queries == 1 && n <= config->max_seqs; n = pd_attn_decode_bucket(n) + 1)
        count = add(buckets, count, (pd_bucket){pd_attn_decode_bucket(n), 1});
    /* Each bucket is reached from the smallest batch in it: one longest chunk, and the others as short as can be. */
    for (uint32_t longest = min_queries; longest <= PD_MIN(config->max_rows, config->max_keys);
         longest = pd_chunk_bucket(1, longest).n_queries + 1)
        for (uint32_t n = 1; n <= config->max_seqs && longest + (uint64_t)(n - 1) * min_queries <= config->max_rows;
             n = pd_chunk_bucket(n, longest).n_seqs + 1)
            count = add(buckets, count, pd_chunk_bucket(n, longest));
    return count;
}
