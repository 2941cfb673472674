#include "attention/buckets.h"
#include "base/math.h"
#include "tests/support/check.h"

static bool listed(const pd_bucket *buckets, uint32_t count, pd_bucket wanted) {
    for (uint32_t i = 0; i < count; i++)
        if (buckets[i].n_seqs == wanted.n_seqs && buckets[i].n_queries == wanted.n_queries) return true;
    return false;
}

TEST(every_batch_within_the_limits_has_a_listed_bucket) {
    for (uint64_t seed = 0; seed < 100; seed++) {
        pd_rng rng = {.seed = seed};
        pd_attn_config config = {.max_seqs = 1 + pd_rng_below(&rng, 300)};
        config.max_rows = config.max_seqs + pd_rng_below(&rng, 9000);
        config.max_keys = 1 + pd_rng_below(&rng, 9000);
        uint32_t fewest = seed % 2 ? 1 : 1 + pd_rng_below(&rng, 1100);
        pd_bucket buckets[PD_MAX_BUCKETS];
        uint32_t count = pd_list_buckets(&config, fewest, buckets);
        check_context("seed %d", (int)seed);
        CHECK(count <= PD_MAX_BUCKETS);
        for (uint32_t n = 1; n <= config.max_seqs; n++) {
            CHECK(fewest > 1 || listed(buckets, count, (pd_bucket){pd_attn_decode_bucket(n), 1}));
            for (uint32_t longest = fewest; longest <= config.max_keys && longest + (n - 1) * fewest <= config.max_rows;
                 longest += 1 + pd_rng_below(&rng, 200)) {
                pd_bucket bucket = pd_chunk_bucket(n, longest);
                CHECK(bucket.n_seqs >= n && bucket.n_queries >= PD_MAX(longest, 2) && listed(buckets, count, bucket));
            }
        }
    }
}
