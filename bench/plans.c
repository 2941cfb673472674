/* What it takes to get a plan from the shared attention library: building, a cache hit, and loading. One JSON line.
 *
 *   bench_plans cpu|cuda
 *
 * A hit is a pd_sdpa_get_plan and its release, on each of the cached descriptions in turn. Loads are on a context that
 * has built nothing. Times are medians. */
#include "attention/paged_attention.h"
#include "base/clock.h"
#include "bench/require.h"

#include <string.h>

enum { N_PLANS = 2, N_SAMPLES = 21, HITS_PER_SAMPLE = 1000 };

static void require(pd_sdpa_status status) {
    snprintf(bench_error.message, sizeof bench_error.message, "%s", pd_sdpa_last_error());
    REQUIRE(status == PD_SDPA_OK ? PD_OK : PD_INTERNAL);
}

static double hit_seconds(pd_sdpa_context *context, const pd_sdpa_desc descs[N_PLANS]) {
    double samples[N_SAMPLES];
    for (int i = 0; i < N_SAMPLES; i++) {
        const uint64_t start_ns = pd_now_ns();
        for (int hit = 0; hit < HITS_PER_SAMPLE; hit++) {
            pd_sdpa_plan *plan;
            const pd_sdpa_status status = pd_sdpa_get_plan(context, &descs[hit % N_PLANS], PD_SDPA_AUTO, &plan);
            if (status != PD_SDPA_OK) require(status);
            pd_sdpa_release(plan);
        }
        samples[i] = pd_seconds_since(start_ns) / HITS_PER_SAMPLE;
    }
    return bench_median(samples, N_SAMPLES);
}

static double load_seconds(pd_sdpa_context *context, const void *saved, size_t size) {
    pd_sdpa_plan *plan;
    bool rebuilt;
    const uint64_t start_ns = pd_now_ns();
    const pd_sdpa_status status = pd_sdpa_load(context, saved, size, &plan, &rebuilt);
    const double seconds = pd_seconds_since(start_ns);
    require(status);
    snprintf(bench_error.message, sizeof bench_error.message, "the saved plan was rebuilt");
    REQUIRE(rebuilt ? PD_INTERNAL : PD_OK);
    pd_sdpa_release(plan);
    return seconds;
}

int main(int argc, char **argv) {
    if (argc != 2 || (strcmp(argv[1], "cpu") != 0 && strcmp(argv[1], "cuda") != 0))
        return bench_usage("bench_plans cpu|cuda");
    const pd_sdpa_config config = {.device = strcmp(argv[1], "cuda") == 0 ? PD_SDPA_CUDA : PD_SDPA_CPU};
    pd_sdpa_desc descs[N_PLANS] = {
        {.type = PD_SDPA_BF16, .batch = 4, .q_heads = 32, .kv_heads = 8, .q_len = 2048, .qk_dim = 128, .causal = true}};
    descs[1] = descs[0];
    descs[1].pass = PD_SDPA_BACKWARD;
    pd_sdpa_context *builder, *loader;
    require(pd_sdpa_context_new(&config, &builder));
    require(pd_sdpa_context_new(&config, &loader));

    printf("{");
    for (int i = 0; i < N_PLANS; i++) {
        const char *pass = descs[i].pass == PD_SDPA_FORWARD ? "forward" : "backward";
        pd_sdpa_plan *plan;
        const uint64_t start_ns = pd_now_ns();
        require(pd_sdpa_get_plan(builder, &descs[i], PD_SDPA_AUTO, &plan));
        printf("\"%s_build_ms\": %.4f, ", pass, pd_seconds_since(start_ns) * 1e3);
        void *saved;
        size_t size;
        require(pd_sdpa_save(plan, &saved, &size));
        pd_sdpa_release(plan);
        double samples[N_SAMPLES];
        for (int n = 0; n < N_SAMPLES; n++) samples[n] = load_seconds(loader, saved, size);
        printf("\"%s_first_load_ms\": %.4f, ", pass, samples[0] * 1e3);
        printf("\"%s_load_ms\": %.4f, ", pass, bench_median(samples, N_SAMPLES) * 1e3);
        free(saved);
    }
    printf("\"hit_us\": %.3f}\n", hit_seconds(builder, descs) * 1e6);
    pd_sdpa_context_free(loader);
    pd_sdpa_context_free(builder);
    return 0;
}
