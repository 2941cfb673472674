/* One layer of paged attention on a GPU, with Llama 3.1 8B's heads, as a JSON line per batch.
 *
 *   bench_attention auto|cudnn|native [fp8|deterministic]
 *
 * A time is the median over replays of a CUDA graph of many calls, on enough pools that none stays in L2. */
#include "attention/attention.h"
#include "base/clock.h"
#include "base/math.h"
#include "bench/random_array.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

enum { Q_HEADS = 32, KV_HEADS = 8, DIM = 128, PAGE = 64, MAX_SEQS = 256, MAX_ROWS = 8192, MAX_KEYS = 131072 };
enum {
    PAGE_ELEMENTS = KV_HEADS * PAGE * DIM,
    POOL_PAGES = 8193,
    CYCLE_BYTES = 256 << 20,
    MIN_CALLS = 16,
    N_SAMPLES = 9
};

enum { COOLING_US = 200000 }; /* so that the power limit does not carry over from one batch to the next */

typedef struct {
    uint32_t count, n_queries, n_keys; /* 0 keys: a different random number up to 4,096 for each */
} seq_run;

static const struct {
    const char *name;
    seq_run runs[2];
} batches[] = {
    {"1x1024", {{1, 1, 1024}}},
    {"1x32768", {{1, 1, 32768}}},
    {"8x4096", {{8, 1, 4096}}},
    {"63x256", {{63, 1, 256}}},
    {"64x1024", {{64, 1, 1024}}},
    {"64x4096", {{64, 1, 4096}}},
    {"256x1024", {{256, 1, 1024}}},
    {"63x256+1x32768", {{63, 1, 256}, {1, 1, 32768}}},
    {"64x(1..4096)", {{64, 1, 0}}},
    {"prompt 8192", {{1, 8192, 8192}}},
    {"8 prompts 1024", {{8, 1024, 1024}}},
    {"chunk 2048 of 16384", {{1, 2048, 16384}}},
    {"chunk 16 of 16384", {{1, 16, 16384}}},
    {"chunk 256 of 16384", {{1, 256, 16384}}},
    {"chunk 1985 of 4096", {{1, 1985, 4096}}},
    {"63x1024 + chunk 1985 of 4096", {{63, 1, 1024}, {1, 1985, 4096}}},
};

typedef struct {
    pd_device *device;
    pd_attn *attn;
    size_t page_bytes;
    char *keys, *values;
    void *q, *out;
    pd_rng rng;
} bench;

/* The lengths of Python's random.Random(0).sample(range(1, 4097), 64), which the peers are measured on. */
static const uint16_t ragged_lengths[64] = {
    3156, 3446, 332,  2122, 3981, 3318, 2485, 3905, 2934, 1790, 1141, 2309, 1145, 777,  2053, 1204,
    2541, 810,  605,  2705, 3868, 825,  2899, 3557, 2591, 1676, 3908, 3627, 2134, 511,  116,  765,
    3268, 10,   4044, 2730, 1999, 2665, 516,  1566, 1817, 1955, 1168, 3670, 748,  660,  2622, 4009,
    894,  2470, 2385, 1023, 2726, 1665, 2357, 3646, 751,  3154, 2598, 1984, 2379, 1507, 1552, 1530};

/* Returns the number of pages, which are dealt out in random order. */
static uint32_t prepare(bench *b, const seq_run runs[2]) {
    static pd_attn_seq seqs[MAX_SEQS];
    static int32_t pages[POOL_PAGES];
    pd_attn_batch batch = {.seqs = seqs};
    uint32_t n_pages = 0;
    for (const seq_run *run = runs; run < runs + 2; run++)
        for (uint32_t i = 0; i < run->count; i++) {
            uint32_t n_keys = run->n_keys ? run->n_keys : ragged_lengths[i];
            seqs[batch.n_seqs++] = (pd_attn_seq){run->n_queries, n_keys, {pages + n_pages}};
            batch.n_rows += run->n_queries;
            n_pages += PD_DIV_UP(n_keys, PAGE);
        }
    for (uint32_t i = 0; i < n_pages; i++) {
        uint32_t other = pd_rng_below(&b->rng, i + 1);
        pages[i] = pages[other];
        pages[other] = (int32_t)i;
    }
    if (batch.n_rows == batch.n_seqs) batch.n_rows = pd_attn_decode_bucket(batch.n_seqs);
    pd_attn_prepare(b->attn, &batch);
    return n_pages;
}

static double replay_seconds(pd_device *device, pd_graph *graph, uint32_t n_replays) {
    uint64_t start_ns = pd_now_ns();
    for (uint32_t i = 0; i < n_replays; i++) device->ops->replay(device, graph);
    REQUIRE(device->ops->sync(device, &bench_error));
    return pd_seconds_since(start_ns) / n_replays;
}

static double call_seconds(bench *b, uint32_t n_pages) {
    const size_t layer_bytes = n_pages * b->page_bytes, n_layers = PD_MAX(CYCLE_BYTES / PD_MAX(2 * layer_bytes, 1), 2);
    const size_t n_calls = PD_ROUND_UP(MIN_CALLS, n_layers);
    pd_graph *graph;
    pd_attn_run(b->attn, 0, &(pd_kv_layer){b->keys, b->values, 1, 1}, b->q, b->out);
    b->device->ops->begin_graph(b->device);
    for (size_t i = 0; i < n_calls; i++) {
        size_t at = i % n_layers * layer_bytes;
        pd_attn_run(b->attn, 0, &(pd_kv_layer){b->keys + at, b->values + at, 1, 1}, b->q, b->out);
    }
    REQUIRE(b->device->ops->end_graph(b->device, &graph, &bench_error));
    usleep(COOLING_US);
    const uint32_t n_replays = (uint32_t)ceil(0.01 / replay_seconds(b->device, graph, 2));
    double samples[N_SAMPLES];
    for (int i = 0; i < N_SAMPLES; i++) samples[i] = replay_seconds(b->device, graph, n_replays);
    return bench_median(samples, N_SAMPLES) / (double)n_calls;
}

int main(int argc, char **argv) {
    static const char *const choices[] = {
        [PD_ATTN_AUTO] = "auto", [PD_ATTN_CUDNN] = "cudnn", [PD_ATTN_NATIVE] = "native"};
    const bool fp8 = argc == 3 && strcmp(argv[2], "fp8") == 0;
    const bool deterministic = argc == 3 && strcmp(argv[2], "deterministic") == 0;
    pd_attn_config config = {.kv = {fp8 ? PD_FP8_E4M3 : PD_BF16, KV_HEADS, DIM, PAGE},
                             .n_q_heads = Q_HEADS,
                             .scale = 1 / sqrtf(DIM),
                             .n_groups = 1,
                             .max_seqs = MAX_SEQS,
                             .max_rows = MAX_ROWS,
                             .max_keys = MAX_KEYS};
    while (argc > 1 && config.choice < PD_COUNT(choices) && strcmp(argv[1], choices[config.choice]) != 0)
        config.choice++;
    if (argc != 2 + fp8 + deterministic || config.choice == PD_COUNT(choices))
        return bench_usage("bench_attention auto|cudnn|native [fp8|deterministic]");

    bench b = {.page_bytes = PAGE_ELEMENTS * pd_dtype_size(config.kv.type)};
    const pd_device_config gpu = {.kind = PD_DEVICE_CUDA, .dtype = PD_BF16, .deterministic = deterministic};
    REQUIRE(pd_device_open(&gpu, &b.device, &bench_error));
    REQUIRE(pd_attn_new(b.device, &config, &b.attn, &bench_error));
    b.keys = bench_random_array(b.device, config.kv.type, (size_t)POOL_PAGES * PAGE_ELEMENTS);
    b.values = bench_random_array(b.device, config.kv.type, (size_t)POOL_PAGES * PAGE_ELEMENTS);
    b.q = bench_random_array(b.device, PD_BF16, (size_t)MAX_ROWS * Q_HEADS * DIM);
    b.out = bench_random_array(b.device, PD_BF16, (size_t)MAX_ROWS * Q_HEADS * DIM);
    REQUIRE(pd_attn_ready(b.attn, &bench_error));
    for (size_t i = 0; i < PD_COUNT(batches); i++)
        printf("{\"shape\": \"%s\", \"us\": %.1f}\n", batches[i].name,
               call_seconds(&b, prepare(&b, batches[i].runs)) * 1e6);
    pd_attn_free(b.attn);
    pd_device_close(b.device);
    return 0;
}
