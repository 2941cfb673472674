#include "tests/device/rig.h"

#include <string.h>

static unsigned char *host_bytes(size_t count, bool random) {
    void *memory = NULL;
    CHECK_OK(rig->ops->alloc_host(rig, count, &memory, &check_error));
    unsigned char *bytes = memory;
    for (size_t i = 0; i < count && random; i++) bytes[i] = (unsigned char)pd_rng_next(&rig_rng);
    return bytes;
}

TEST(memory_comes_zeroed_and_aligned) {
    static const size_t sizes[] = {1, 255, 4097, 3 << 20};
    rig_open();
    const void *zeros = check_alloc(3 << 20, 1);
    for (size_t i = 0; i < PD_COUNT(sizes); i++) {
        rig_case("bytes=%zu", sizes[i]);
        void *on_device = rig_alloc(sizes[i]), *on_host = host_bytes(sizes[i], false);
        CHECK_EQ((uintptr_t)on_device % 256, 0);
        CHECK_EQ((uintptr_t)on_host % 256, 0);
        CHECK(memcmp(rig_get(on_device, sizes[i]), zeros, sizes[i]) == 0);
        CHECK(memcmp(on_host, zeros, sizes[i]) == 0);
    }
    rig_close();
}

TEST(too_much_memory_is_refused_and_harms_nothing) {
    rig_open();
    uint64_t free_bytes = 0, total_bytes = 0;
    rig->ops->memory(rig, &free_bytes, &total_bytes);
    CHECK(free_bytes > 0 && free_bytes <= total_bytes);
    void *memory;
    CHECK_EQ(rig->ops->alloc(rig, (size_t)1 << 60, &memory, &check_error), PD_NO_MEMORY);
    CHECK_STR(rig_get(rig_put("works", 6), 6), "works");
    rig_close();
}

TEST(a_write_needs_its_source_only_until_it_returns) {
    enum { BYTES = 1 << 20 };
    rig_open();
    unsigned char *want = host_bytes(BYTES, true), *source = memcpy(check_alloc(BYTES, 1), want, BYTES);
    char *memory = rig_alloc(BYTES);
    rig->ops->upload(rig, memory, want, 1001);
    rig->ops->write(rig, memory + 1001, source + 1001, BYTES - 1001);
    memset(source, 0, BYTES);
    CHECK(memcmp(rig_get(memory, BYTES), want, BYTES) == 0);
    rig_close();
}

static void copy_and_wait(pd_stream stream, pd_event *event, pd_strided_copy copy) {
    bool reached = false;
    rig->ops->copy(rig, stream, &copy);
    rig->ops->record(rig, stream, event);
    CHECK_OK(rig->ops->wait(rig, event, &check_error));
    CHECK_OK(rig->ops->poll(rig, event, &reached, &check_error));
    CHECK(reached);
}

TEST(strided_copies_go_in_across_and_out) {
    static const size_t run_sizes[] = {48, 4096, 131072};
    enum { N_RUNS = 6 };
    rig_open();
    pd_event *event = NULL;
    CHECK_OK(rig->ops->new_event(rig, &event, &check_error));
    for (size_t i = 0; i < PD_COUNT(run_sizes); i++) {
        size_t run = run_sizes[i], bytes = N_RUNS * run;
        rig_case("run_bytes=%zu", run);
        unsigned char *sent = host_bytes(bytes, true), *received = host_bytes(bytes, false);
        char *pool = rig_alloc(3 * bytes);
        rig_poison(pool, 3 * bytes);
        CHECK_OK(rig->ops->sync(rig, &check_error));
        copy_and_wait(PD_STREAM_RESTORE, event, (pd_strided_copy){pool, sent, run, N_RUNS, 3 * run, run});
        copy_and_wait(PD_STREAM_COMPUTE, event, (pd_strided_copy){pool + 2 * run, pool, run, N_RUNS, 3 * run, 3 * run});
        copy_and_wait(PD_STREAM_SAVE, event, (pd_strided_copy){received, pool + 2 * run, run, N_RUNS, run, 3 * run});
        CHECK(memcmp(received, sent, bytes) == 0);
        for (size_t r = 0; r < N_RUNS; r++) rig_expect_poison("a gap between runs", pool + (3 * r + 1) * run, run);
    }
    rig_close();
}
