/* The public batcher, on the device that rig.h picks. test_attention.c tests the kernels behind it in depth. */
#include "attention/sdpa/sdpa.h"
#include "tests/device/rig.h"

#include <math.h>

enum { Q_HEADS = 4, KV_HEADS = 2, DIM = 64, PAGE = 16, N_PAGES = 12, MAX_ROWS = 80, ROW = Q_HEADS * DIM };
enum { POOL = N_PAGES * KV_HEADS * PAGE * DIM, WINDOW = 70 };

static const int32_t long_pages[] = {7, 0, 11, 3, 5, 9}, short_pages[] = {2, 10};

static pd_sdpa_batcher_desc sound_desc(void) {
    return (pd_sdpa_batcher_desc){.type = pd_sdpa_type_of(rig->activation_type),
                                  .q_heads = Q_HEADS,
                                  .kv_heads = KV_HEADS,
                                  .dim = DIM,
                                  .page_tokens = PAGE,
                                  .n_pages = N_PAGES,
                                  .max_batch = 3,
                                  .max_total_q = MAX_ROWS,
                                  .max_kv_len = 6 * PAGE,
                                  .left_bound = WINDOW};
}

static pd_sdpa_status new_batcher(pd_sdpa_batcher_desc desc, pd_sdpa_batcher **out) {
    return pd_sdpa_batcher_new(&(pd_sdpa_config){.device = rig_is_gpu() ? PD_SDPA_CUDA : PD_SDPA_CPU}, &desc, out);
}

static void attend_one(const float *q, const float *k, const float *v, const int32_t *pages, int position, int kv_head,
                       double out[DIM]) {
    double total = 0;
    for (int key = PD_MAX(position + 1 - WINDOW, 0); key <= position; key++) {
        const int at = ((pages[key / PAGE] * KV_HEADS + kv_head) * PAGE + key % PAGE) * DIM;
        double score = 0;
        for (int i = 0; i < DIM; i++) score += (double)q[i] * k[at + i];
        const double weight = exp(score / sqrt(DIM));
        for (int i = 0; i < DIM; i++) out[i] += weight * v[at + i];
        total += weight;
    }
    for (int i = 0; i < DIM; i++) out[i] /= total;
}

/* Returns the number of rows. */
static size_t attend_all(const float *q, const float *k, const float *v, const pd_sdpa_sequence *seqs, int count,
                         double *out) {
    size_t at = 0;
    for (const pd_sdpa_sequence *seq = seqs; seq < seqs + count; seq++)
        for (int position = seq->kv_len - seq->q_len; position < seq->kv_len; position++)
            for (int head = 0; head < Q_HEADS; head++, at += DIM)
                attend_one(q + at, k, v, seq->pages, position, head / (Q_HEADS / KV_HEADS), out + at);
    return at / ROW;
}

static void check_batches(pd_sdpa_backend backend) {
    static const pd_sdpa_sequence batches[][3] = {{{1, 20, short_pages}, {5, 5, short_pages}, {70, 90, long_pages}},
                                                  {{1, 1, short_pages}, {1, 96, long_pages}, {1, 32, short_pages}},
                                                  {{2, 17, short_pages}, {2, 81, long_pages}, {9, 9, long_pages}}};
    enum { N_ELEMENTS = MAX_ROWS * ROW };
    const pd_dtype type = rig->activation_type;
    const float *q = rig_random(N_ELEMENTS, 0, 1, type);
    const float *k = rig_random(POOL, 0, 1, type), *v = rig_random(POOL, 0, 1, type);
    pd_sdpa_layer layer = {
        .q = rig_put_activations(q, N_ELEMENTS), .k = rig_put_activations(k, POOL), .v = rig_put_activations(v, POOL)};
    void *outputs[PD_COUNT(batches)];
    for (size_t i = 0; i < PD_COUNT(batches); i++) outputs[i] = rig_alloc(rig_bytes(N_ELEMENTS));
    CHECK_OK(rig->ops->sync(rig, &check_error));

    pd_sdpa_batcher_desc desc = sound_desc();
    desc.backend = backend;
    pd_sdpa_batcher *batcher;
    CHECK_OK(pd_sdpa_check(new_batcher(desc, &batcher), &check_error));
    for (size_t i = 0; i < PD_COUNT(batches); i++) {
        layer.o = outputs[i];
        CHECK_OK(pd_sdpa_check(pd_sdpa_batcher_prepare(batcher, batches[i], 3, NULL), &check_error));
        CHECK_OK(pd_sdpa_check(pd_sdpa_batcher_attend(batcher, &layer, NULL), &check_error));
    }
    pd_sdpa_batcher_free(batcher); /* which waits for the device */

    for (size_t i = 0; i < PD_COUNT(batches); i++) {
        double *want = check_alloc(N_ELEMENTS, sizeof *want);
        rig_case("%s, batch %zu", pd_sdpa_backend_name(backend), i);
        rig_expect("O", outputs[i], want, attend_all(q, k, v, batches[i], 3, want), ROW, rig_tolerance(type));
    }
}

TEST(batches_follow_each_other_without_waiting) {
    rig_open();
    check_batches(PD_SDPA_AUTO);
    if (rig_is_gpu()) check_batches(PD_SDPA_CUDNN);
    rig_close();
}

TEST(a_wrong_description_is_refused) {
    rig_open();
    pd_sdpa_batcher_desc descs[] = {sound_desc(), sound_desc(), sound_desc(), sound_desc()};
    descs[0].kv_heads = 3;
    descs[1].page_tokens = 0;
    descs[1].n_pages = 0;
    descs[2].type = rig_is_gpu() ? PD_SDPA_F32 : PD_SDPA_BF16;
    descs[3].reserved[3] = 1;
    static const char *const causes[] = {"cannot share", "page", "queries are F32", "reserved"};
    for (size_t i = 0; i < PD_COUNT(descs); i++) {
        pd_sdpa_batcher *batcher;
        CHECK(new_batcher(descs[i], &batcher) != PD_SDPA_OK && !batcher);
        CHECK_CONTAINS(pd_sdpa_last_error(), causes[i]);
    }
    rig_close();
}

TEST(a_wrong_batch_is_refused) {
    static const int32_t far_pages[] = {1, N_PAGES};
    static const struct {
        pd_sdpa_sequence seqs[2];
        const char *cause;
    } cases[] = {{{{2, 2, short_pages}, {1, 1, short_pages}}, "sequence 1: q_len"},
                 {{{2, 1, short_pages}}, "sequence 0: kv_len"},
                 {{{1, 97, long_pages}}, "sequence 0: kv_len"},
                 {{{1, 17, far_pages}}, "page 12"},
                 {{{41, 41, long_pages}, {41, 41, long_pages}}, "max_total_q"}};
    rig_open();
    pd_sdpa_batcher *batcher;
    CHECK_EQ(new_batcher(sound_desc(), &batcher), PD_SDPA_OK);
    for (size_t i = 0; i < PD_COUNT(cases); i++) {
        CHECK_EQ(pd_sdpa_batcher_prepare(batcher, cases[i].seqs, 2, NULL), PD_SDPA_INVALID);
        CHECK_CONTAINS(pd_sdpa_last_error(), cases[i].cause);
    }
    CHECK_EQ(pd_sdpa_batcher_attend(batcher, &(pd_sdpa_layer){0}, NULL), PD_SDPA_INVALID);
    CHECK_CONTAINS(pd_sdpa_last_error(), "no batch");
    pd_sdpa_batcher_free(batcher);
    rig_close();
}
