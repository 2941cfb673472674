/* The four products of a Llama 3.1 8B layer on a GPU, with their norms, as a JSON line of microseconds for each number
 * of rows.
 *
 *   bench_linear bf16|deterministic|fp8|fp8-blocks ROWS...
 *
 * A time is the median over replays of a CUDA graph, which takes turns on enough matrices that none stays in L2. */
#include "base/clock.h"
#include "bench/random_array.h"

#include <string.h>

enum { HIDDEN = 4096, INNER = 14336, MAX_ROWS = 8192, N_COPIES = 6, N_SAMPLES = 3 };
enum { BF16, DETERMINISTIC, FP8, FP8_BLOCKS, N_WAYS };

static const struct {
    const char *name;
    uint32_t n_inputs, n_outputs;
    bool gated, adds;
} products[] = {
    {"qkv", HIDDEN, 6144, false, false},
    {"out", HIDDEN, HIDDEN, false, true},
    {"gate_up", HIDDEN, INNER, true, false},
    {"down", INNER, HIDDEN, false, true},
};

typedef struct {
    pd_device *device;
    pd_matrix *matrices[PD_COUNT(products)][N_COPIES];
    void *in, *out, *norm_weight;
} bench;

static void load_matrices(bench *b, pd_fp8_scaling fp8) {
    for (size_t i = 0; i < PD_COUNT(products) * N_COPIES; i++) {
        const size_t p = i / N_COPIES;
        pd_matrix_source source = {.n_inputs = products[p].n_inputs, .gated = products[p].gated, .fp8 = fp8};
        for (; source.n_parts <= source.gated; source.n_parts++)
            source.parts[source.n_parts] = (pd_matrix_part){
                .fd = -1, .seed = 2 * i + source.n_parts, .type = PD_BF16, .n_outputs = products[p].n_outputs};
        REQUIRE(b->device->ops->load_matrix(b->device, &source, &b->matrices[p][i % N_COPIES], &bench_error));
    }
    REQUIRE(b->device->ops->finish_loading(b->device, &bench_error));
}

static double call_seconds(const bench *b, size_t p, uint32_t n_rows) {
    const pd_device_ops *ops = b->device->ops;
    pd_linear_op op = {b->out, b->in, b->matrices[p][0], .n_rows = n_rows};
    op.norm = (pd_norm){products[p].adds ? PD_NORM_NONE : PD_NORM_RMS, 1e-5F, b->norm_weight, NULL};
    op.activation = products[p].gated ? PD_ACT_SILU : PD_ACT_NONE;
    op.mode = products[p].adds ? PD_OUT_ADD : PD_OUT_STORE;
    const uint32_t n_calls = N_COPIES * PD_DIV_UP(1024, n_rows + 128);
    pd_graph *graph;
    ops->linear(b->device, &op);
    ops->begin_graph(b->device);
    for (uint32_t i = 0; i < n_calls; i++) op.matrix = b->matrices[p][i % N_COPIES], ops->linear(b->device, &op);
    REQUIRE(ops->end_graph(b->device, &graph, &bench_error));
    double samples[N_SAMPLES];
    for (int i = 0; i < N_SAMPLES; i++) {
        const uint64_t start_ns = pd_now_ns();
        ops->replay(b->device, graph);
        REQUIRE(ops->sync(b->device, &bench_error));
        samples[i] = pd_seconds_since(start_ns) / n_calls;
    }
    return bench_median(samples, N_SAMPLES);
}

int main(int argc, char **argv) {
    static const char *const ways[N_WAYS] = {"bf16", "deterministic", "fp8", "fp8-blocks"};
    int way = 0;
    while (argc > 2 && way < N_WAYS && strcmp(argv[1], ways[way]) != 0) way++;
    bool valid = argc > 2 && way < N_WAYS;
    for (int i = 2; i < argc; i++) valid &= strtoul(argv[i], NULL, 10) - 1 < MAX_ROWS;
    if (!valid) return bench_usage("bench_linear bf16|deterministic|fp8|fp8-blocks ROWS...");

    bench b;
    const pd_device_config gpu = {.kind = PD_DEVICE_CUDA, .dtype = PD_BF16, .deterministic = way == DETERMINISTIC};
    REQUIRE(pd_device_open(&gpu, &b.device, &bench_error));
    load_matrices(&b, way == FP8 ? PD_FP8_PER_OUTPUT : way == FP8_BLOCKS ? PD_FP8_PER_BLOCK : PD_FP8_OFF);
    REQUIRE(b.device->ops->reserve(b.device, &(pd_device_limits){MAX_ROWS, INNER, 2 * INNER, 1, 8}, &bench_error));
    b.in = bench_random_array(b.device, PD_BF16, (size_t)MAX_ROWS * INNER);
    b.out = bench_random_array(b.device, PD_BF16, (size_t)MAX_ROWS * INNER);
    b.norm_weight = bench_random_array(b.device, PD_F32, HIDDEN);
    for (int i = 2; i < argc; i++) {
        const uint32_t n_rows = (uint32_t)strtoul(argv[i], NULL, 10);
        printf("{\"rows\": %u", n_rows);
        for (size_t p = 0; p < PD_COUNT(products); p++)
            printf(", \"%s\": %.1f", products[p].name, call_seconds(&b, p, n_rows) * 1e6);
        puts("}");
    }
    pd_device_close(b.device);
    return 0;
}
