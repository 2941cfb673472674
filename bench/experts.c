/* One sparse MLP on random rows, which choose their experts evenly, as a JSON line for each count of rows. A model with
 * dummy weights chooses less evenly, and so reads fewer weights.
 *
 *   bench_experts EXPERTS:CHOSEN:WIDTH:SIZE bf16|fp8|fp8-blocks ROWS...      128:8:2048:768 is Qwen3-30B-A3B's */
#include "base/clock.h"
#include "base/math.h"
#include "bench/random_array.h"

#include <math.h>
#include <string.h>

/* The layers together must be far larger than the caches. */
enum { N_LAYERS = 4, N_ROUNDS = 7, MAX_ROWS = 8192 };

static pd_device *device;
static pd_rng rng;

static pd_matrix_source random_source(uint32_t n_parts, uint32_t n_outputs, uint32_t n_inputs, pd_fp8_scaling fp8) {
    pd_matrix_source source = {.n_parts = n_parts, .n_inputs = n_inputs, .gated = n_parts == 2, .fp8 = fp8};
    for (uint32_t i = 0; i < n_parts; i++)
        source.parts[i] =
            (pd_matrix_part){.fd = -1, .seed = pd_rng_next(&rng), .type = PD_BF16, .n_outputs = n_outputs};
    return source;
}

static pd_matrix *random_stack(uint32_t count, pd_matrix_source like) {
    static pd_matrix_source sources[PD_MAX_EXPERTS];
    for (uint32_t i = 0; i < count; i++)
        sources[i] = random_source(like.n_parts, like.parts[0].n_outputs, like.n_inputs, like.fp8);
    pd_matrix *stack;
    REQUIRE(device->ops->load_stack(device, sources, count, &stack, &bench_error));
    return stack;
}

static void load_layers(pd_experts_shape shape, pd_fp8_scaling fp8, pd_experts_op *layers) {
    for (pd_experts_op *op = layers; op < layers + N_LAYERS; op++) {
        pd_matrix_source source = random_source(1, shape.n_experts, shape.width, PD_FP8_OFF);
        pd_matrix *router;
        REQUIRE(device->ops->load_matrix(device, &source, &router, &bench_error));
        *op = (pd_experts_op){.router = router, .activation = PD_ACT_SILU, .renormalised = true};
        op->input = random_stack(shape.n_experts, random_source(2, shape.expert_size, shape.width, fp8));
        op->output = random_stack(shape.n_experts, random_source(1, shape.width, shape.expert_size, fp8));
    }
    REQUIRE(device->ops->finish_loading(device, &bench_error));
    pd_device_limits limits = {MAX_ROWS, PD_MAX(shape.width, shape.expert_size), shape.n_experts, 256, PD_MAX_EXPERTS};
    pd_experts_scratch *scratch;
    REQUIRE(device->ops->reserve(device, &limits, &bench_error));
    REQUIRE(device->ops->reserve_experts(device, &shape, &scratch, &bench_error));
    const void *in = bench_random_array(device, device->activation_type, (size_t)MAX_ROWS * shape.width);
    void *out;
    REQUIRE(device->ops->alloc(device, sizeof(float) * MAX_ROWS * shape.width, &out, &bench_error));
    pd_norm norm = {PD_NORM_RMS, 1e-6F, bench_random_array(device, PD_F32, shape.width), NULL};
    for (pd_experts_op *op = layers; op < layers + N_LAYERS; op++)
        op->in = in, op->out = out, op->scratch = scratch, op->norm = norm;
}

static void run_layers(const pd_experts_op *layers, uint32_t count, uint32_t n_rows) {
    for (uint32_t i = 0; i < count; i++) {
        pd_experts_op op = layers[i % N_LAYERS];
        op.n_rows = n_rows;
        device->ops->experts(device, &op);
    }
}

static double layer_seconds(const pd_experts_op *layers, uint32_t n_rows) {
    const uint32_t count = N_LAYERS * (n_rows <= 4 ? 12 : 1);
    pd_graph *graph = NULL;
    run_layers(layers, 1, n_rows);
    if (device->ops->begin_graph) {
        device->ops->begin_graph(device);
        run_layers(layers, count, n_rows);
        REQUIRE(device->ops->end_graph(device, &graph, &bench_error));
    }
    double samples[N_ROUNDS];
    for (size_t round = 0; round < N_ROUNDS; round++) {
        uint64_t start_ns = pd_now_ns();
        graph ? device->ops->replay(device, graph) : run_layers(layers, count, n_rows);
        REQUIRE(device->ops->sync(device, &bench_error));
        samples[round] = pd_seconds_since(start_ns) / count;
    }
    return bench_median(samples, N_ROUNDS);
}

static bool parse_shape(char *text, pd_experts_shape *s) {
    uint32_t *const counts[] = {&s->n_experts, &s->n_chosen, &s->width, &s->expert_size};
    return !*bench_read_counts(text, counts, PD_COUNT(counts)) && s->n_experts <= PD_MAX_EXPERTS && s->n_chosen &&
           s->n_chosen <= PD_MIN(s->n_experts, PD_MAX_CHOSEN_EXPERTS) && s->width && s->expert_size;
}

int main(int argc, char **argv) {
    static const char *const kinds[] = {
        [PD_FP8_OFF] = "bf16", [PD_FP8_PER_OUTPUT] = "fp8", [PD_FP8_PER_BLOCK] = "fp8-blocks"};
    static const char usage[] = "bench_experts EXPERTS:CHOSEN:WIDTH:SIZE bf16|fp8|fp8-blocks ROWS...";
    pd_experts_shape shape;
    pd_fp8_scaling fp8 = 0;
    while (argc > 3 && fp8 < PD_COUNT(kinds) && strcmp(argv[2], kinds[fp8]) != 0) fp8++;
    if (argc <= 3 || fp8 == PD_COUNT(kinds) || !parse_shape(argv[1], &shape)) return bench_usage(usage);

    pd_experts_op layers[N_LAYERS];
    REQUIRE(pd_device_open(&(pd_device_config){.dtype = PD_BF16}, &device, &bench_error));
    load_layers(shape, fp8, layers);
    const double weights = 3.0 * shape.width * shape.expert_size;
    for (int i = 3; i < argc; i++) {
        const unsigned long n_rows = strtoul(argv[i], NULL, 10);
        if (n_rows == 0 || n_rows > MAX_ROWS) return bench_usage(usage);
        const double seconds = layer_seconds(layers, (uint32_t)n_rows);
        const double n_used = shape.n_experts * (1 - pow(1 - (double)shape.n_chosen / shape.n_experts, (double)n_rows));
        printf("{\"rows\": %lu, \"us\": %.1f, \"GB/s\": %.0f, \"TFLOP/s\": %.0f}\n", n_rows, seconds * 1e6,
               n_used * weights * (fp8 ? 1 : 2) / seconds / 1e9,
               2 * weights * shape.n_chosen * (double)n_rows / seconds / 1e12);
    }
    pd_device_close(device);
    return 0;
}
