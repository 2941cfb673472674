/* Weights keep their type but are reordered at load, so that a product reads them as one stream, front to back, and
 * never adds across a vector's lanes:
 *
 *   matrix = [strip][input][32 columns]    inputs are padded with zeros to a multiple of PD_RUN_INPUTS
 *
 * A column is an output. In a gated matrix, a strip's first half holds gates and its second the matching ups. In
 * bfloat16 the two halves alternate element by element, so that one shift and one mask widen both.
 *
 * An FP8 matrix also has scales, [strip][span][32 columns], each for a span of inputs: a block, or all of them. */
#ifndef PD_DEVICE_CPU_MATRIX_H
#define PD_DEVICE_CPU_MATRIX_H

#include "device/ops.h"

enum { PD_STRIP_COLUMNS = 32, PD_HALF_COLUMNS = 16, PD_RUN_INPUTS = 16 };

/* A stack is an array of these. */
struct pd_matrix {
    char *strips;
    float *bias;   /* by column, or NULL */
    float *scales; /* NULL unless the type is FP8 */
    uint32_t n_spans, span_inputs;
    pd_dtype type;
    bool gated;
    uint32_t n_strips, n_inputs, padded_inputs;
    uint32_t n_outputs; /* of the product */
    size_t strip_bytes;
};

/* The weights of one output of a matrix that is neither gated nor in FP8. */
void pd_cpu_matrix_row(const pd_matrix *matrix, uint32_t output, float *row);

#endif
