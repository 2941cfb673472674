#include "model/rope.h"

#include <math.h>

/* Each scaling leaves fast rotations alone, slows the slow ones by its factor, and blends between. These functions give
 * the slowed share, before it is clamped to [0, 1]. */

static double llama3_slowed_share(const pd_rope *rope, double frequency) {
    double turns = rope->original_positions * frequency / (2 * M_PI);
    return (rope->high_freq_factor - turns) / (rope->high_freq_factor - rope->low_freq_factor);
}

/* The pair that makes this many turns over the original context. */
static double pair_with_turns(const pd_rope *rope, uint32_t head_dim, double turns) {
    return head_dim * log(rope->original_positions / (turns * 2 * M_PI)) / (2 * log(rope->theta));
}

static double yarn_slowed_share(const pd_rope *rope, uint32_t head_dim, uint32_t pair) {
    double first = pair_with_turns(rope, head_dim, rope->beta_fast);
    double last = pair_with_turns(rope, head_dim, rope->beta_slow);
    first = fmax(rope->truncate ? floor(first) : first, 0);
    last = fmin(rope->truncate ? ceil(last) : last, head_dim - 1);
    return (pair - first) / (first == last ? 0.001 : last - first);
}

void pd_rope_frequencies(const pd_rope *rope, uint32_t head_dim, float *frequencies) {
    for (uint32_t pair = 0; pair < head_dim / 2; pair++) {
        double frequency = pow(rope->theta, -2.0 * pair / head_dim);
        double share = rope->kind == PD_ROPE_LINEAR   ? 1
                       : rope->kind == PD_ROPE_LLAMA3 ? llama3_slowed_share(rope, frequency)
                       : rope->kind == PD_ROPE_YARN   ? yarn_slowed_share(rope, head_dim, pair)
                                                      : 0;
        share = fmin(fmax(share, 0), 1);
        frequencies[pair] = (float)(frequency * (1 - share + share / rope->factor));
    }
}
