/* Every back end against float64. cuDNN builds plans for each configuration, so a test has just one. */
#include "tests/attention/scene.h"

enum { MAX_SEQS = 16, MAX_ROWS = 512, MAX_KEYS = 4096, POOL_TOKENS = 8192 };

/* A GPU's pool is in its own type or FP8. */
static pd_dtype pool_type(pd_dtype wanted) {
    return rig_is_gpu() && wanted != PD_FP8_E4M3 ? rig->activation_type : wanted;
}

static void check_decodes(scene *s, uint32_t page) {
    SCENE_CHECK(s, "one key", 0, {1, 1, 1});
    SCENE_CHECK(s, "one long decode", 0, {1, 1, MAX_KEYS});
    SCENE_CHECK(s, "decodes around page borders", 0, {1, 1, 2}, {1, 1, page + 1}, {1, 1, page}, {1, 1, 2 * page - 1},
                {1, 1, 2 * page}, {1, 1, 2 * page + 1}, {1, 1, 255}, {1, 1, 256}, {1, 1, 257}, {1, 1, 1023},
                {1, 1, 1025});
    SCENE_CHECK(s, "one long among short", SCENE_FOLLOWED, {7, 1, 40}, {1, 1, 3001}, {8, 1, 7});
    SCENE_CHECK(s, "decodes that fill no bucket", SCENE_UNPADDED, {2, 1, 100}, {3, 1, 33});
    SCENE_CHECK(s, "a graph's recording", SCENE_IN_GRAPH | SCENE_STORED, {8, 1, 3});
    SCENE_CHECK(s, "a replay on longer and fewer", SCENE_IN_GRAPH | SCENE_STORED, {1, 1, 2500}, {4, 1, 130});
    SCENE_CHECK(s, "a replay on shorter again", SCENE_IN_GRAPH | SCENE_STORED, {3, 1, 1}, {4, 1, 65});
}

static void check_chunks(scene *s, uint32_t page) {
    uint32_t n_rows = rig_is_gpu() ? MAX_ROWS : 150;
    SCENE_CHECK(s, "a prompt of two", 0, {1, 2, 2});
    SCENE_CHECK(s, "a whole prompt", 0, {1, n_rows, n_rows});
    SCENE_CHECK(s, "prompts around page borders", 0, {1, page + 1, page + 1}, {1, page + 2, 2 * page + 1},
                {1, page + 2, 3 * page});
    SCENE_CHECK(s, "a chunk", SCENE_STORED, {1, n_rows - 21, n_rows + 190});
    SCENE_CHECK(s, "a few queries behind long prefixes", 0, {1, 2, 1500}, {1, 5, 1027}, {1, 16, 2048});
    SCENE_CHECK(s, "decodes beside chunks", SCENE_FOLLOWED | SCENE_STORED, {3, 1, 77}, {1, 1, 1300}, {1, 1, 1},
                {1, 3, 3}, {2, 4, 200}, {1, 17, 64}, {1, 65, 131});
}

/* Where a deterministic GPU restarts its sums. */
static void check_span_borders(scene *s) {
    SCENE_CHECK(s, "chunks across spans", 0, {1, 7, 1027}, {1, 33, 2049}, {1, 50, 4096});
    if (rig_is_gpu()) SCENE_CHECK(s, "long chunks across spans", 0, {1, 200, 1100}, {1, 300, 2250});
}

static void check_on_rig(pd_kv_format kv, uint32_t n_q_heads, uint32_t n_groups, const uint32_t *windows) {
    kv.type = pool_type(kv.type);
    pd_attn_config config = {.kv = kv,
                             .n_q_heads = n_q_heads,
                             .n_groups = n_groups,
                             .max_seqs = MAX_SEQS,
                             .max_rows = MAX_ROWS,
                             .max_keys = MAX_KEYS};
    for (uint32_t i = 0; i < n_groups && windows; i++) config.windows[i] = windows[i];
    scene *s = scene_new(config, POOL_TOKENS, rig_is_gpu() ? 25000000 : 1500000);
    check_decodes(s, kv.page_tokens);
    check_chunks(s, kv.page_tokens);
    if (rig->deterministic) check_span_borders(s);
    scene_free(s);
    rig_close();
}

static void check_geometry(pd_kv_format kv, uint32_t n_q_heads, uint32_t n_groups, const uint32_t *windows) {
    rig_open();
    check_on_rig(kv, n_q_heads, n_groups, windows);
}

static void check_deterministic(pd_kv_format kv, uint32_t n_q_heads, uint32_t n_groups, const uint32_t *windows) {
    rig_open_deterministic();
    check_on_rig(kv, n_q_heads, n_groups, windows);
}

TEST(dim_16_ratio_2) { check_geometry((pd_kv_format){PD_F32, 2, 16, 16}, 4, 1, NULL); }
TEST(dim_64_ratio_1) { check_geometry((pd_kv_format){PD_F16, 3, 64, 64}, 3, 1, NULL); }
TEST(dim_64_ratio_3) { check_geometry((pd_kv_format){PD_BF16, 3, 64, 64}, 9, 1, NULL); }
TEST(dim_96_ratio_7) { check_geometry((pd_kv_format){PD_BF16, 1, 96, 16}, 7, 1, NULL); }
TEST(dim_128_ratio_16) { check_geometry((pd_kv_format){PD_BF16, 1, 128, 16}, 16, 1, NULL); }
TEST(dim_128_ratio_4_fp8) { check_geometry((pd_kv_format){PD_FP8_E4M3, 2, 128, 64}, 8, 1, NULL); }

TEST(dim_128_ratio_8_window) { check_geometry((pd_kv_format){PD_BF16, 1, 128, 64}, 8, 1, (const uint32_t[]){1100}); }

TEST(dim_256_ratio_4_full_and_window) {
    check_geometry((pd_kv_format){PD_BF16, 1, 256, 64}, 4, 2, (const uint32_t[]){0, 128});
}

TEST(dim_64_ratio_2_fp8_small_windows) {
    check_geometry((pd_kv_format){PD_FP8_E4M3, 2, 64, 16}, 4, 3, (const uint32_t[]){1, 37, 37});
}

TEST(dim_22_ratio_40_pages_of_one) { check_geometry((pd_kv_format){PD_F16, 1, 22, 1}, 40, 1, NULL); }

TEST(deterministic_dim_48_ratio_3_windows) {
    check_deterministic((pd_kv_format){PD_BF16, 2, 48, 16}, 6, 3, (const uint32_t[]){0, 37, 1100});
}

TEST(deterministic_dim_256_ratio_4_window) {
    check_deterministic((pd_kv_format){PD_BF16, 1, 256, 64}, 4, 1, (const uint32_t[]){2100});
}

/* Llama 3.1 8B at the sizes that the benchmarks use. */
static void check_large_batches(void) {
    if (!rig_is_gpu()) {
        rig_close();
        check_skip("too slow for a CPU");
    }
    pd_attn_config config = {.kv = {rig->activation_type, 8, 128, 64},
                             .n_q_heads = 32,
                             .n_groups = 1,
                             .max_seqs = 256,
                             .max_rows = 2048,
                             .max_keys = 32768};
    scene *s = scene_new(config, 70000, 200000000);
    check_decodes(s, 64);
    check_chunks(s, 64);
    SCENE_CHECK(s, "1 x 32768", 0, {1, 1, 32768});
    SCENE_CHECK(s, "8 x 4096", 0, {8, 1, 4096});
    SCENE_CHECK(s, "64 x 1024", SCENE_IN_GRAPH, {64, 1, 1024});
    SCENE_CHECK(s, "63 x 256 + 1 x 32768", SCENE_IN_GRAPH, {63, 1, 256}, {1, 1, 32768});
    SCENE_CHECK(s, "250 ragged decodes", 0, {100, 1, 193}, {100, 1, 31}, {50, 1, 700});
    SCENE_CHECK(s, "2 prompts of 1024", 0, {2, 1024, 1024});
    SCENE_CHECK(s, "chunk 2048 of 16384", 0, {1, 2048, 16384});
    SCENE_CHECK(s, "chunk 16 of 16384", 0, {1, 16, 16384});
    SCENE_CHECK(s, "63 x 1024 + chunk 1985 of 4096", SCENE_STORED, {63, 1, 1024}, {1, 1985, 4096});
    SCENE_CHECK(s, "200 short prompts", 0, {150, 5, 5}, {50, 20, 90});
    SCENE_CHECK(s, "past 2^31 elements", SCENE_FAR_PAGES | SCENE_STORED, {3, 1, 700}, {1, 100, 300});
    scene_free(s);
    rig_close();
}

TEST(large_batches) {
    rig_open();
    check_large_batches();
}

TEST(deterministic_in_large_batches) {
    rig_open_deterministic();
    check_large_batches();
}

TEST(refuses_impossible_configurations) {
    const pd_attn_config sound = {.kv = {PD_BF16, 2, 64, 16},
                                  .n_q_heads = 4,
                                  .scale = 1,
                                  .n_groups = 1,
                                  .max_seqs = 1,
                                  .max_rows = 1,
                                  .max_keys = 1};
    pd_attn_config configs[] = {sound, sound, sound, sound};
    static const char *const causes[] = {"query heads", "power of two", "groups", "limits"};
    configs[0].n_q_heads = 3;
    configs[1].kv.page_tokens = 48;
    configs[2].n_groups = PD_MAX_KV_GROUPS + 1;
    configs[3].max_keys = 0;
    rig_open();
    for (size_t i = 0; i < PD_COUNT(configs); i++) {
        pd_attn *attn;
        CHECK_EQ(pd_attn_new(rig, &configs[i], &attn, &check_error), PD_INVALID);
        CHECK_CONTAINS(check_error.message, causes[i]);
    }
    rig_close();
}
