#include "attention/attention.h"
#include "tests/device/rig.h"

enum { Q_HEADS = 6, KV_HEADS = 2, DIM = 32, PAGE = 16, KEYS = 3008, ROWS = 42 };

/* A decode whose keys are cut into spans, a short one and a chunk, all on the same pages. */
static const float *attend(uint32_t n_threads) {
    rig_open_with_threads(n_threads);
    if (rig_is_gpu()) {
        rig_close();
        check_skip("this test is for the CPU");
    }
    int32_t pages[KEYS / PAGE];
    for (size_t i = 0; i < PD_COUNT(pages); i++) pages[i] = (int32_t)i;
    const pd_attn_seq seqs[] = {{1, KEYS, {pages}}, {1, 9, {pages}}, {ROWS - 2, 500, {pages}}};
    const pd_attn_config config = {.kv = {PD_F32, KV_HEADS, DIM, PAGE},
                                   .n_q_heads = Q_HEADS,
                                   .scale = 0.2F,
                                   .n_groups = 1,
                                   .max_seqs = PD_COUNT(seqs),
                                   .max_rows = ROWS,
                                   .max_keys = KEYS};
    size_t pool_count = (size_t)KEYS * KV_HEADS * DIM, count = (size_t)ROWS * Q_HEADS * DIM;
    pd_kv_layer layer = {rig_random(pool_count, 0, 1, PD_F32), rig_random(pool_count, 0, 1, PD_F32), 1, 1};
    float *q = rig_random(count, 0, 1, PD_F32), *out = check_alloc(count, sizeof *out);
    pd_attn *attn;
    CHECK_OK(pd_attn_new(rig, &config, &attn, &check_error));
    CHECK_OK(pd_attn_ready(attn, &check_error));
    pd_attn_prepare(attn, &(pd_attn_batch){seqs, PD_COUNT(seqs), ROWS});
    pd_attn_run(attn, 0, &layer, q, out);
    pd_attn_free(attn);
    rig_close();
    CHECK(out[0] != 0 && out[count - 1] != 0);
    return out;
}

TEST(results_do_not_depend_on_the_thread_count) {
    const float *want = attend(1);
    for (uint32_t n_threads = 2; n_threads < 9; n_threads += 3)
        CHECK_CLOSE(attend(n_threads), want, (size_t)ROWS * Q_HEADS * DIM, 0);
}
