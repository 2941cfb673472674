/* Rotary position embeddings: the settings in config.json, and the frequencies that follow from them. */
#ifndef PD_MODEL_ROPE_H
#define PD_MODEL_ROPE_H

#include <stdbool.h>
#include <stdint.h>

typedef enum { PD_ROPE_NONE, PD_ROPE_DEFAULT, PD_ROPE_LINEAR, PD_ROPE_LLAMA3, PD_ROPE_YARN } pd_rope_kind;

typedef struct {
    pd_rope_kind kind;
    double theta;
    double factor;                            /* by which the context was stretched */
    double gain;                              /* multiplies cosine and sine */
    uint32_t original_positions;              /* llama3 and YaRN: the context before stretching */
    double low_freq_factor, high_freq_factor; /* llama3 */
    double beta_fast, beta_slow;              /* YaRN */
    bool truncate;                            /* YaRN */
} pd_rope;

/* Fills head_dim / 2 angles per position. */
void pd_rope_frequencies(const pd_rope *rope, uint32_t head_dim, float *frequencies);

#endif
