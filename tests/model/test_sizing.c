#include "base/math.h"
#include "model/kv_memory.h"
#include "model/sizing.h"
#include "tests/support/check.h"

#define GIB ((uint64_t)1 << 30)

static pd_kv_memory plan(uint32_t n_layers, uint32_t period, uint32_t context) {
    pd_model_config config = {.n_layers = n_layers, .n_kv_heads = 8, .head_dim = 128, .window = 1024};
    for (uint32_t i = 0; i < n_layers; i++) config.layer_kinds[i] = (i + 1) % period != 0;
    pd_kv_memory kv;
    pd_kv_memory_plan(&kv, &config, PD_BF16, 64, context);
    return kv;
}

TEST(every_layer_has_a_place_of_its_own) {
    for (uint32_t n_layers = 1; n_layers <= PD_MAX_LAYERS; n_layers++) {
        for (uint32_t period = 1; period <= 12; period++) {
            check_context("%u layers, every %u-th full", n_layers, period);
            pd_kv_memory kv = plan(n_layers, period, 4096);
            bool taken[PD_MAX_KV_GROUPS][PD_MAX_LAYERS] = {0};
            CHECK(kv.layout.n_groups <= PD_MAX_KV_GROUPS);
            for (uint32_t i = 0; i < n_layers; i++) {
                uint32_t group = kv.places[i].group, slab = kv.places[i].slab;
                CHECK(group < kv.layout.n_groups && slab < kv.group_size && !taken[group][slab]);
                CHECK_EQ(kv.layout.windows[group], (i + 1) % period ? 1024 : 0);
                taken[group][slab] = true;
            }
        }
    }
}

TEST(gemma_wastes_few_places) {
    static const uint32_t layers_and_places[][2] = {{26, 28}, {34, 35}, {48, 48}, {62, 66}};
    for (size_t i = 0; i < PD_COUNT(layers_and_places); i++) {
        pd_kv_memory kv = plan(layers_and_places[i][0], 6, 4096);
        CHECK_EQ(kv.layout.n_groups * kv.group_size, layers_and_places[i][1]);
    }
}

TEST(a_window_that_covers_the_context_is_none) {
    pd_kv_layout layout = plan(26, 6, 1024).layout;
    CHECK(layout.n_groups == 1 && layout.windows[0] == 0);
    CHECK_EQ(plan(26, 6, 1025).layout.n_groups, 7);
}

static uint64_t pool_bytes(pd_device_kind device, double fraction, pd_memory_use memory) {
    pd_kv_layout layout = plan(32, 1, 4096).layout;
    uint64_t n_pages;
    pd_model_options options = {.memory_fraction = fraction};
    return pd_size_pool(&layout, &options, device, memory, &n_pages, &check_error) == PD_OK
               ? n_pages * layout.page_bytes
               : 0;
}

TEST(the_pool_takes_what_is_left_of_the_share) {
    CHECK_EQ(pool_bytes(PD_DEVICE_CUDA, 0, (pd_memory_use){80 * GIB, 63 * GIB, 16 * GIB}), 56 * GIB - GIB / 2);
    /* Beside another process. */
    CHECK_EQ(pool_bytes(PD_DEVICE_CUDA, 0.25, (pd_memory_use){80 * GIB, 24 * GIB, 16 * GIB}), 4 * GIB - GIB / 2);
    CHECK_EQ(pool_bytes(PD_DEVICE_CUDA, 0.9, (pd_memory_use){80 * GIB, 24 * GIB, 16 * GIB}), 24 * GIB - GIB / 2);
    CHECK_EQ(pool_bytes(PD_DEVICE_CUDA, 0.2, (pd_memory_use){80 * GIB, 63 * GIB, 16 * GIB}), 0);
    CHECK_CONTAINS(check_error.message, "--gpu-memory-utilization 0.20");
    CHECK_EQ(pool_bytes(PD_DEVICE_CPU, 0, (pd_memory_use){64 * GIB, 60 * GIB, 0}), 4 * GIB);
    CHECK_EQ(pool_bytes(PD_DEVICE_CPU, 0, (pd_memory_use){4 * GIB, 2 * GIB, 0}), GIB);
}

TEST(step_limits_agree_with_each_other) {
    pd_model_config config = {.max_positions = 4096};
    pd_step_limits limits;
    CHECK_OK(pd_size_steps(&config, &(pd_model_options){0}, PD_DEVICE_CUDA, &limits, &check_error));
    CHECK(limits.max_seqs == 256 && limits.max_tokens == 8192 && limits.max_seq_tokens == 4096);
    CHECK_OK(pd_size_steps(&config, &(pd_model_options){.max_step_tokens = 7}, PD_DEVICE_CPU, &limits, &check_error));
    CHECK(limits.max_seqs == 7 && limits.max_logit_rows == 7);
    CHECK_OK(pd_size_steps(&config, &(pd_model_options){.max_seqs = 1000}, PD_DEVICE_CPU, &limits, &check_error));
    CHECK(limits.max_tokens == 1000 && limits.max_logit_rows == 1000);
    pd_model_options clashing = {.max_seqs = 8, .max_step_tokens = 7};
    CHECK_EQ(pd_size_steps(&config, &clashing, PD_DEVICE_CPU, &limits, &check_error), PD_INVALID);
}
