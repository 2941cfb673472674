/* Random weights on the device, with plain float64 loops that say what they must give. */
#ifndef PD_TESTS_DEVICE_REFERENCE_H
#define PD_TESTS_DEVICE_REFERENCE_H

#include "tests/device/rig.h"

typedef struct {
    pd_norm on_device;
    const float *weight, *bias;
} ref_norm;

ref_norm ref_norm_new(pd_norm_kind kind, bool has_bias, uint32_t width);
void ref_normalize(const ref_norm *norm, double *row, uint32_t width);

typedef enum { FROM_MEMORY, FROM_UNALIGNED_MEMORY, FROM_FILE, FROM_SEED } ref_origin;

typedef struct {
    uint32_t n_inputs, part_outputs[PD_MAX_MATRIX_PARTS];
    pd_dtype type;
    bool mixed; /* each part has the type after the last part's */
    bool transposed, gated, has_bias;
    ref_origin origin;
    pd_fp8_scaling fp8; /* the device rounds the weights, unless their type is FP8 */
} ref_matrix_spec;

typedef struct {
    pd_matrix *on_device; /* NULL if the device refused it */
    pd_matrix_source source;
    uint32_t n_stacked, n_outputs;
    float *fp8_weights; /* what they stand for, if they are FP8 */
} ref_matrix;

/* The matrix lasts as long as the test. */
ref_matrix *ref_matrix_load(const ref_matrix_spec *spec);
/* Call after rig_reserve. */
void ref_matrix_close_files(ref_matrix *matrix);
/* As the device holds it: a GPU rounds weights to its type. */
void ref_matrix_row(const ref_matrix *matrix, uint32_t stacked, float *row);

/* out = activation(matrix * norm(in) + bias). Errors in an output are in proportion to its entry in `magnitudes`, which
 * may be NULL. Overwrites `in`. */
void ref_linear(const ref_matrix *matrix, const ref_norm *norm, pd_activation activation, double *in, size_t n_rows,
                double *out, double *magnitudes);

double *ref_widen(const float *values, size_t count);

#endif
