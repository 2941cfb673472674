/* The library's cache, files and choice of engines, on a made-up back end that compiles. */
#include "attention/sdpa/context.h"
#include "base/checksum.h"
#include "base/file.h"
#include "base/math.h"
#include "tests/faults/inject.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Engine 0 never builds, and the workspace of a kernel tells its engine and batch. */
enum { N_ENGINES = 3, UNSUPPORTED_BATCH = 99 };

static atomic_int n_builds, n_kernels;
static atomic_bool holds_builds;

static pd_status describe(pd_sdpa_platform *platform, const pd_sdpa_desc *desc, uint32_t heuristics, void **graph,
                          pd_sdpa_engine engines[PD_SDPA_MAX_ENGINES], uint32_t *n_engines, pd_error *err) {
    (void)platform, (void)heuristics;
    if (desc->batch == UNSUPPORTED_BATCH) return pd_fail(err, PD_UNSUPPORTED, "an odd batch");
    for (*n_engines = 0; *n_engines < N_ENGINES; ++*n_engines)
        snprintf(engines[*n_engines].name, sizeof engines->name, "engine %u", *n_engines);
    *graph = (void *)desc;
    return PD_OK;
}

static pd_status new_kernel(uint64_t workspace_bytes, void **kernel, pd_error *err) {
    if (!(*kernel = malloc(sizeof workspace_bytes))) return pd_fail_no_memory(err);
    *(uint64_t *)*kernel = workspace_bytes;
    n_kernels++;
    return PD_OK;
}

static pd_status build(void *graph, uint32_t engine, void **kernel, pd_error *err) {
    if (engine == 0) return pd_fail(err, PD_UNSUPPORTED, "it does not compile");
    while (holds_builds) usleep(100);
    n_builds++;
    return new_kernel(1000 * engine + ((const pd_sdpa_desc *)graph)->batch, kernel, err);
}

static pd_status save(const void *kernel, pd_buf *out, pd_error *err) {
    pd_buf_append(out, kernel, sizeof(uint64_t));
    return out->failed ? pd_fail_no_memory(err) : PD_OK;
}

static pd_status load(pd_sdpa_platform *platform, const pd_sdpa_desc *desc, pd_str saved, void **kernel,
                      pd_error *err) {
    (void)platform, (void)desc;
    uint64_t workspace_bytes;
    memcpy(&workspace_bytes, saved.data, sizeof workspace_bytes);
    return new_kernel(workspace_bytes, kernel, err);
}

static void free_graph(void *graph) { (void)graph; }
static void free_kernel(void *kernel) {
    n_kernels--;
    free(kernel);
}
static size_t workspace_of(const void *kernel) { return *(const uint64_t *)kernel; }
static void close_platform(pd_sdpa_platform *platform) { (void)platform; }

static pd_status try_context(const char *identity, pd_sdpa_config config, pd_sdpa_context **out) {
    static const pd_sdpa_platform_ops ops = {.close = close_platform};
    static const pd_sdpa_backend_ops backend = {.id = PD_SDPA_CUDNN,
                                                .compiles = true,
                                                .describe = describe,
                                                .free_graph = free_graph,
                                                .build = build,
                                                .save = save,
                                                .load = load,
                                                .free_kernel = free_kernel,
                                                .workspace_bytes = workspace_of};
    static pd_sdpa_platform platform = {.ops = &ops, .backends = {&backend}};
    snprintf(platform.identity, sizeof platform.identity, "%s", identity);
    n_builds = 0;
    return pd_sdpa_context_with(&platform, &config, out, &check_error);
}

static pd_sdpa_context *new_context(const char *identity, pd_sdpa_config config) {
    pd_sdpa_context *context;
    CHECK_OK(try_context(identity, config, &context));
    return context;
}

static void free_context(pd_sdpa_context *context) {
    pd_sdpa_context_free(context);
    CHECK_EQ(n_kernels, 0);
}

#define DESC(n) (&(pd_sdpa_desc){.type = PD_SDPA_BF16, .batch = (n), .q_heads = 2, .q_len = 8, .qk_dim = 16})

static bool gets_right_plan(pd_sdpa_context *context, int32_t batch) {
    pd_sdpa_plan *plan;
    const bool right = pd_sdpa_get_plan(context, DESC(batch), PD_SDPA_AUTO, &plan) == PD_SDPA_OK &&
                       pd_sdpa_workspace_bytes(plan) == 1000 + (size_t)batch;
    pd_sdpa_release(plan);
    return right;
}

TEST(the_least_recently_used_plan_goes_but_outlives_the_cache_entry) {
    pd_sdpa_context *context = new_context("card", (pd_sdpa_config){.cache_capacity = 2});
    pd_sdpa_plan *held;
    CHECK_EQ(pd_sdpa_get_plan(context, DESC(2), PD_SDPA_AUTO, &held), PD_SDPA_OK);
    static const int32_t batches[] = {1, 2, 1, 3, 1};
    for (size_t i = 0; i < PD_COUNT(batches); i++) CHECK(gets_right_plan(context, batches[i]));
    const pd_sdpa_cache_stats stats = pd_sdpa_get_cache_stats(context);
    CHECK(n_builds == 3 && n_kernels == 3 && stats.hits == 3 && stats.misses == 3 && stats.n_plans == 2);
    CHECK_EQ(pd_sdpa_workspace_bytes(held), 1002);
    CHECK_EQ(pd_sdpa_select(held, 2), PD_SDPA_INVALID);
    pd_sdpa_release(held);
    free_context(context);
}

TEST(a_refusal_names_its_back_end_and_reason) {
    pd_sdpa_context *context = new_context("card", (pd_sdpa_config){0});
    for (int i = 0; i < 2; i++) {
        CHECK(!gets_right_plan(context, UNSUPPORTED_BATCH));
        CHECK_STR(pd_sdpa_last_error(), "cudnn: an odd batch");
    }
    CHECK_EQ(pd_sdpa_supports(context, DESC(1), PD_SDPA_NATIVE), PD_SDPA_UNSUPPORTED);
    free_context(context);
}

TEST(a_request_never_waits_for_the_compiler) {
    pd_sdpa_context *context = new_context("card", (pd_sdpa_config){0});
    CHECK(gets_right_plan(context, 1));
    holds_builds = true;
    for (int32_t batch = 2; batch < 20; batch++)
        CHECK_EQ(pd_sdpa_request_plan(context, DESC(batch), PD_SDPA_AUTO, NULL), PD_SDPA_PENDING);
    CHECK_EQ(pd_sdpa_request_plan(context, DESC(1), PD_SDPA_AUTO, NULL), PD_SDPA_OK);
    holds_builds = false;
    for (int32_t batch = 2; batch < 20; batch++) CHECK(gets_right_plan(context, batch));
    CHECK_EQ(n_builds, 19);
    free_context(context);
}

enum { N_THREADS = 6, N_SHAPES = 16 };

/* Returns NULL if a plan was wrong. */
static void *ask_often(void *context) {
    static atomic_int n_started;
    const int stride = 2 * n_started++ + 1;
    for (int i = 0; i < 1000; i++) {
        if (i % 3 == 0) pd_sdpa_request_plan(context, DESC(1 + i % N_SHAPES), PD_SDPA_AUTO, NULL);
        if (!gets_right_plan(context, 1 + i * stride % N_SHAPES)) return NULL;
    }
    return context;
}

TEST(threads_share_each_build_and_survive_evictions) {
    for (uint32_t capacity = 2; capacity <= N_SHAPES; capacity *= 8) {
        pd_sdpa_context *context = new_context("card", (pd_sdpa_config){.cache_capacity = capacity});
        pthread_t threads[N_THREADS];
        void *results[N_THREADS];
        for (int i = 0; i < N_THREADS; i++) CHECK_EQ(pthread_create(&threads[i], NULL, ask_often, context), 0);
        for (int i = 0; i < N_THREADS; i++) pthread_join(threads[i], &results[i]);
        for (int i = 0; i < N_THREADS; i++) CHECK(results[i]);
        if (capacity == N_SHAPES) CHECK_EQ(n_builds, N_SHAPES);
        free_context(context);
    }
}

TEST(a_workspace_limit_holds_for_what_an_engine_turns_out_to_need) {
    pd_sdpa_context *context = new_context("card", (pd_sdpa_config){0});
    pd_sdpa_plan *plan;
    CHECK_EQ(pd_sdpa_plan_new(context, DESC(1), PD_SDPA_AUTO, 0, &plan), PD_SDPA_OK);
    CHECK_EQ(pd_sdpa_filter_engines(plan, &(pd_sdpa_filter){.limit_workspace = true, .max_workspace_bytes = 1500}),
             PD_SDPA_OK);
    CHECK_EQ(pd_sdpa_build(plan, PD_SDPA_ALL_THAT_BUILD), PD_SDPA_OK);
    CHECK(pd_sdpa_engine_at(plan, 1)->selected && !pd_sdpa_engine_at(plan, 2)->built);
    CHECK_EQ(pd_sdpa_select(plan, 2), PD_SDPA_UNSUPPORTED);
    CHECK_EQ(pd_sdpa_workspace_bytes(plan), 1001);
    pd_sdpa_release(plan);
    free_context(context);
}

/* ---------------------------------------------------------------- files */

static int builds_at_start(const char *identity, const char *dir) {
    pd_sdpa_context *context = new_context(identity, (pd_sdpa_config){.plan_dir = dir});
    CHECK(gets_right_plan(context, 1));
    CHECK_EQ(pd_sdpa_get_cache_stats(context).loads, !n_builds);
    free_context(context);
    return n_builds;
}

static void find_only_file(const char *dir, char path[PATH_MAX]) {
    glob_t found;
    snprintf(path, PATH_MAX, "%s/*", dir);
    CHECK(glob(path, 0, NULL, &found) == 0 && found.gl_pathc == 1);
    snprintf(path, PATH_MAX, "%s", found.gl_pathv[0]);
    globfree(&found);
}

TEST(a_file_that_is_damaged_or_of_another_device_is_rebuilt) {
    const char *dir = check_scratch_dir();
    char path[PATH_MAX];
    pd_buf file = {0};
    CHECK_EQ(builds_at_start("card", dir), 1);
    find_only_file(dir, path);
    CHECK_OK(pd_file_read(path, SIZE_MAX, &file, &check_error));
    for (size_t at = 0; at < file.size; at += at < 32 ? 4 : 241) {
        check_context("byte %zu", at);
        CHECK_EQ(builds_at_start("card", dir), 0);
        file.data[at] ^= 1;
        CHECK_OK(pd_file_replace(path, file.data, at % 2 ? at : file.size, &check_error));
        file.data[at] ^= 1;
        CHECK_EQ(builds_at_start("card", dir), 1);
    }
    CHECK_EQ(builds_at_start("another card", dir), 1);
    pd_buf_free(&file);
}

TEST(a_run_saves_no_more_new_plans_than_its_cache_holds) {
    const pd_sdpa_config config = {.cache_capacity = 3, .plan_dir = check_scratch_dir()};
    for (int run = 0; run < 3; run++) {
        pd_sdpa_context *context = new_context("card", config);
        for (int32_t batch = 1; batch <= 10; batch++) CHECK(gets_right_plan(context, batch));
        CHECK_EQ(pd_sdpa_get_cache_stats(context).loads, 3 * run);
        free_context(context);
    }
}

TEST(a_file_of_format_version_1_does_no_harm) {
    static const char file[] =
        "PDPLAN\0\0\1\0\0\0"
        "\2\0\0\0 \0\0\0\b\0\0\0\x80\0\0\0@\0\0\0\0\0\0\0\1\0\0\0\1\0\0\0\0\4\0\0\0\1\0\0Z\0\0\0\x84\0\0\0\xfc\x66\1\0"
        "\x16\x5c\x70\x27\xe1\xcd\x49\x13"
        "{}";
    const char *dir = check_scratch_dir();
    char path[PATH_MAX], old_path[PATH_MAX];
    CHECK_EQ(builds_at_start("card", dir), 1);
    find_only_file(dir, path);
    snprintf(old_path, sizeof old_path, "%s/664fa5860f1d3507.plan", dir);
    CHECK_OK(pd_file_replace(old_path, file, sizeof file - 1, &check_error));
    CHECK_OK(pd_file_replace(path, file, sizeof file - 1, &check_error));
    CHECK_EQ(builds_at_start("card", dir), 1);
    CHECK_EQ(builds_at_start("card", dir), 0);
    CHECK_EQ(access(old_path, R_OK), 0); /* an older release may share the folder */
}

/* Written as saved.h describes it, so that a change to the format or to the description's fields fails here. */
TEST(format_version_2_opens) {
    uint8_t file[1000] = "PDPLAN\0\0\2";
    const int32_t fields[] = {PD_SDPA_FORWARD, PD_SDPA_BSHD, PD_SDPA_BF16, 0, 0, 0, 0, 7, 4, 2, 8, 9, 16, 32};
    memcpy(file + 24, fields, sizeof fields);
    file[24 + 104] = true; /* causal */
    snprintf((char *)file + 696, 192, "paged " PD_VERSION ", card");
    snprintf((char *)file + 888, 96, "engine 2");
    file[984] = PD_SDPA_CUDNN;
    file[992] = 42;
    memcpy(file + 16, &(uint64_t){pd_checksum(file + 24, sizeof file - 24)}, 8);

    for (int foreign = 0; foreign < 2; foreign++) {
        pd_sdpa_context *context = new_context(foreign ? "another card" : "card", (pd_sdpa_config){0});
        pd_sdpa_plan *plan;
        bool rebuilt;
        CHECK_OK(pd_sdpa_check(pd_sdpa_load(context, file, sizeof file, &plan, &rebuilt), &check_error));
        const pd_sdpa_desc *d = pd_sdpa_plan_desc(plan);
        CHECK(d->layout == PD_SDPA_BSHD && d->kv_heads == 2 && d->kv_len == 9 && d->v_dim == 32 && d->causal);
        CHECK_EQ(rebuilt, foreign);
        CHECK_EQ(pd_sdpa_workspace_bytes(plan), foreign ? 1007 : 42);
        pd_sdpa_release(plan);
        free_context(context);
    }
}

static void sweep_plans(fault_kind kind) {
    for (fault_sweep sweep = {kind, "plans", .stride = 1}; fault_next(&sweep);) {
        const pd_sdpa_config config = {.plan_dir = check_scratch_dir()};
        for (int start = 0; start < 2; start++) {
            pd_sdpa_context *context = NULL;
            fault_expose(true);
            if (try_context("card", config, &context) == PD_OK && !gets_right_plan(context, 1))
                CHECK(kind == FAULT_MEMORY && strstr(pd_sdpa_last_error(), "memory") && gets_right_plan(context, 1));
            fault_expose(false);
            free_context(context);
        }
    }
}

TEST(a_lack_of_memory_is_not_remembered) { sweep_plans(FAULT_MEMORY); }
TEST(a_failing_disk_fails_no_plan) { sweep_plans(FAULT_DISK); }
