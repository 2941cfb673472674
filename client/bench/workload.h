/* What a run sends, and when. Prompts are not stored: each is a function of the seed, made when it is sent.
 *
 *   prompt = [ shared block ][ shared block ][ tokens of its own ]
 *
 * Equal block ids stand for equal tokens, which is how both a common prefix and a Mooncake trace are described. */
#ifndef PD_CLIENT_BENCH_WORKLOAD_H
#define PD_CLIENT_BENCH_WORKLOAD_H

#include "base/buffer.h"

#include <stdint.h>

enum { PD_BENCH_MAX_TOKENS = 1 << 26, PD_BENCH_MAX_REQUESTS = 100000000 };

typedef struct {
    double at_seconds;
    uint32_t input_len, output_len;
    uint32_t line; /* in the trace, or 0 */
    uint32_t n_blocks;
    size_t first_block;
} pd_bench_request;

/* Zero-initialise it. */
typedef struct {
    pd_bench_request *requests; /* in order of time */
    size_t n_requests;
    int64_t *blocks;
    uint32_t block_tokens;
} pd_workload;

typedef struct {
    uint32_t input_len, output_len;
    double range_ratio;              /* lengths are uniform within this share of the two above */
    uint32_t prefix_len, n_prefixes; /* a prefix comes on top of input_len */
    double burstiness;               /* the shape of the gamma distribution of gaps; 1 is a Poisson process */
} pd_workload_shape;

/* The requests arrive at one a second on average; a run scales that. */
pd_status pd_workload_random(const pd_workload_shape *shape, size_t n_requests, uint64_t seed, pd_workload *workload,
                             pd_error *err);
void pd_workload_free(pd_workload *workload);
/* The most tokens that a request of this shape can take, prompt and output together. */
uint32_t pd_workload_longest(const pd_workload_shape *shape);

/* Fills `tokens` with the input_len tokens of a request's prompt, each below `vocab_size`. */
void pd_workload_prompt(const pd_workload *workload, size_t index, uint64_t seed, uint32_t vocab_size,
                        uint32_t *tokens);

/* For servers whose vocabulary is unknown: words that common tokenizers take as one token each. */
enum { PD_WORKLOAD_WORDS = 64 };
void pd_workload_spell(const uint32_t *words, size_t n_words, pd_buf *out);

#endif
