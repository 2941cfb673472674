/* Buckets, the plan cache and saved plans, with a library whose plans are copies of their keys. */
#include "attention/buckets.h"
#include "attention/plan_cache.h"
#include "attention/plan_file.h"
#include "base/file.h"
#include "base/math.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <glob.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { N_KEYS = 20, UNBUILDABLE_WINDOW = 13 };

static atomic_int n_built, n_alive;
static bool refuses_saved_plans;

static pd_status copy_plan(const void *key, void **plan, pd_error *err) {
    if (!(*plan = malloc(sizeof(pd_plan_key)))) return pd_fail_no_memory(err);
    memcpy(*plan, key, sizeof(pd_plan_key));
    n_alive++;
    return PD_OK;
}

static pd_status build(void *context, uint32_t builder, const pd_plan_key *key, void **plan, pd_error *err) {
    (void)context, (void)builder;
    if (key->window == UNBUILDABLE_WINDOW) return pd_fail(err, PD_UNSUPPORTED, "no such kernel");
    n_built++;
    return copy_plan(key, plan, err);
}

static pd_status load(void *context, uint32_t builder, pd_str saved, void **plan, pd_error *err) {
    (void)context, (void)builder;
    return refuses_saved_plans || saved.size != sizeof(pd_plan_key) ? PD_INVALID : copy_plan(saved.data, plan, err);
}

static pd_status save(void *plan, pd_buf *out, pd_error *err) {
    pd_buf_append(out, plan, sizeof(pd_plan_key));
    return out->failed ? pd_fail_no_memory(err) : PD_OK;
}

static void free_plan(void *plan) {
    n_alive--;
    free(plan);
}

static const pd_plan_maker maker = {NULL, build, load, save, free_plan};

/* Fills a cache with each key given twice, checks every plan, and returns how many had to be built. */
static int fill(const char *dir, uint32_t library_version) {
    pd_plan_key keys[2 * N_KEYS];
    for (uint32_t i = 0; i < PD_COUNT(keys); i++)
        keys[i] = (pd_plan_key){.max_seqs = i % N_KEYS, .library_version = library_version};
    pd_plan_cache *cache;
    n_built = 0;
    CHECK_OK(pd_plan_cache_new(&maker, keys, PD_COUNT(keys), dir, &cache, &check_error));
    CHECK_OK(pd_plan_cache_wait(cache, &check_error));
    for (size_t i = 0; i < PD_COUNT(keys); i++) {
        const void *plan = pd_plan_cache_find(cache, &keys[i]);
        CHECK(plan && memcmp(plan, &keys[i], sizeof *keys) == 0);
    }
    CHECK(pd_plan_cache_find(cache, &(pd_plan_key){.max_seqs = N_KEYS}) == NULL);
    CHECK(pd_plan_cache_at(cache, N_KEYS - 1) && !pd_plan_cache_at(cache, N_KEYS));
    pd_attn_stats stats = pd_plan_cache_stats(cache);
    CHECK(stats.n_plans == N_KEYS && stats.hits == PD_COUNT(keys) && stats.misses == N_KEYS + 1 && stats.build_ns > 0);
    CHECK_EQ(stats.loads, N_KEYS - n_built);
    pd_plan_cache_free(cache);
    CHECK_EQ(n_alive, 0);
    return n_built;
}

static glob_t list_files(const char *dir) {
    char pattern[PATH_MAX];
    glob_t files;
    snprintf(pattern, sizeof pattern, "%s/*", dir);
    CHECK_EQ(glob(pattern, 0, NULL, &files), 0);
    return files;
}

static void flip_byte(const char *path, size_t at) {
    pd_buf file = {0};
    CHECK_OK(pd_file_read(path, 4096, &file, &check_error));
    file.data[at] ^= 1;
    CHECK_OK(pd_file_replace(path, file.data, file.size, &check_error));
    pd_buf_free(&file);
}

TEST(saved_plans_are_used_unless_damaged_foreign_or_refused) {
    const char *dir = check_scratch_dir();
    CHECK_EQ(fill(dir, 1), N_KEYS);
    CHECK_EQ(fill(dir, 1), 0);

    glob_t files = list_files(dir);
    static const size_t magic_version_key_checksum_plan[] = {0, 8, 12, 64, 80};
    for (size_t i = 0; i < 5; i++) flip_byte(files.gl_pathv[i], magic_version_key_checksum_plan[i]);
    CHECK(truncate(files.gl_pathv[5], 30) == 0 && truncate(files.gl_pathv[6], 100) == 0);
    globfree(&files);
    CHECK_EQ(fill(dir, 1), 7);
    CHECK_EQ(fill(dir, 1), 0);

    CHECK_EQ(fill(dir, 2), N_KEYS);
    refuses_saved_plans = true;
    CHECK_EQ(fill(dir, 1), N_KEYS);
    refuses_saved_plans = false;
}

TEST(works_without_a_folder_to_save_in) {
    CHECK_EQ(fill(NULL, 1), N_KEYS);
    CHECK_EQ(fill("/dev/null/plans", 1), N_KEYS);
}

TEST(reports_a_plan_that_cannot_be_built_and_too_many_keys) {
    pd_plan_key *keys = check_alloc(PD_PLAN_CACHE_CAPACITY + 1, sizeof *keys);
    for (uint32_t i = 0; i <= PD_PLAN_CACHE_CAPACITY; i++) keys[i].window = i;
    pd_plan_cache *cache;
    CHECK_EQ(pd_plan_cache_new(&maker, keys, PD_PLAN_CACHE_CAPACITY + 1, NULL, &cache, &check_error), PD_UNSUPPORTED);
    CHECK_OK(pd_plan_cache_new(&maker, keys, N_KEYS, NULL, &cache, &check_error));
    CHECK_EQ(pd_plan_cache_wait(cache, &check_error), PD_UNSUPPORTED);
    CHECK_STR(check_error.message, "no such kernel");
    pd_plan_cache_free(cache);
    CHECK_EQ(n_alive, 0);
}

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

/* Later releases must go on opening these bytes. */
TEST(the_first_format_still_opens) {
    static const char file[] =
        "PDPLAN\0\0\1\0\0\0"
        "\2\0\0\0 \0\0\0\b\0\0\0\x80\0\0\0@\0\0\0\0\0\0\0\1\0\0\0\1\0\0\0\0\4\0\0\0\1\0\0Z\0\0\0\x84\0\0\0\xfc\x66\1\0"
        "\x16\x5c\x70\x27\xe1\xcd\x49\x13"
        "{}";
    const pd_plan_key key = {PD_BF16, 32, 8, 128, 64, 0, 1, 1, 1024, 256, 90, 132, 91900};
    const char *dir = check_scratch_dir();
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/664fa5860f1d3507.plan", dir);
    CHECK_OK(pd_file_replace(path, file, sizeof file - 1, &check_error));
    pd_buf plan = {0};
    CHECK(pd_plan_file_read(dir, &key, &plan));
    CHECK_STR(plan.data, "{}");
    pd_buf_free(&plan);
}
