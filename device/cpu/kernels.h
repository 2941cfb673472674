/* The single-threaded loops under the CPU's operations: one table for each instruction set. */
#ifndef PD_DEVICE_CPU_KERNELS_H
#define PD_DEVICE_CPU_KERNELS_H

#include "device/cpu/matrix.h"

/* A few rows times one strip. Each output adds up its inputs in order, so its value depends neither on the other rows
 * nor on how the work was divided. */
typedef struct {
    const pd_linear_op *op;
    const float *in; /* [run][row][PD_RUN_INPUTS], padded with zeros */
    uint32_t first_row, n_rows, strip;
    /* Weights that a later call will want. They are fetched a little at a time, behind the arithmetic. */
    const char *upcoming;
    size_t upcoming_bytes;
} pd_cpu_tile;

typedef struct {
    uint32_t max_tile_rows;
    void (*multiply)(const pd_cpu_tile *tile);

    /* Each run of PD_RUN_INPUTS results starts `run_stride` floats after the last. */
    void (*normalize)(float *out, size_t run_stride, const float *in, uint32_t width, const pd_norm *norm);
    /* to += gain * from */
    void (*add)(float *to, const float *from, float gain, uint32_t count);
    /* Turns each pair (head[i], head[i + n_pairs]). */
    void (*rotate)(float *head, const float *cosines, const float *sines, uint32_t n_pairs);
    /* Zeroes what is NaN or at least `limit` in size, and tells whether there was any. */
    bool (*zero_beyond)(float *values, uint32_t count, float limit);

    /* NaN if a value is NaN or +infinity. */
    float (*largest)(const float *values, uint32_t count);
    /* out = exp((in - shift) * gain), or 0 where in < floor. Returns the sum. */
    double (*exponentiate)(float *out, const float *in, uint32_t count, float shift, float gain, float floor);
} pd_cpu_kernels;

extern const pd_cpu_kernels pd_cpu_kernels_portable, pd_cpu_kernels_avx2, pd_cpu_kernels_avx512;

#endif
