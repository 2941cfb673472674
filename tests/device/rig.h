/* What the suites that every device must pass share. The environment picks the device:
 *
 *   PD_TEST_DEVICE=cpu|cuda   PD_TEST_DTYPE=bfloat16|float16 (of a GPU)
 *
 * A wrong number is reported and the test goes on, so that one run shows every case that fails. A test begins with
 * rig_open and ends with rig_close, which fails it if anything was reported. */
#ifndef PD_TESTS_DEVICE_RIG_H
#define PD_TESTS_DEVICE_RIG_H

#include "base/math.h"
#include "device/device.h"
#include "tests/support/check.h"

extern pd_device *rig;
extern pd_rng rig_rng;

/* Skips the test if the device is absent. */
void rig_open(void);
void rig_open_with_threads(uint32_t n_threads);
/* Also skips if the device refuses. */
void rig_open_deterministic(void);
/* Ends the loading of matrices. Operations may follow. */
void rig_reserve(pd_device_limits limits);
void rig_close(void);
static inline bool rig_is_gpu(void) { return rig->kind != PD_DEVICE_CPU; }

/* The index in `names` of an environment variable's value; 0 if it is unset. */
size_t rig_setting(const char *variable, const char *const *names, size_t n_names);
/* Names the case in later reports and failures. */
void rig_case(const char *format, ...) PD_PRINTF(1, 2);
void rig_report(const char *format, ...) PD_PRINTF(1, 2);
/* True, with a note, if a GPU said PD_UNSUPPORTED. Any other failure ends the test. */
bool rig_refused(pd_status status);

void *rig_alloc(size_t bytes);
/* A copy in device memory. */
void *rig_put(const void *host, size_t bytes);
/* Waits for the device. The copy lasts until the next rig_get or rig_get_floats. */
const void *rig_get(const void *from, size_t bytes);
/* Sets every bit, which is NaN in each of the types. */
void rig_poison(void *to, size_t bytes);

/* Host memory: uniform around `mean`, with that standard deviation, and exact in `type`. */
float *rig_random(size_t count, float mean, float deviation, pd_dtype type);
void rig_round(float *values, size_t count, pd_dtype type);
static inline size_t rig_bytes(size_t n_activations) { return n_activations * pd_dtype_size(rig->activation_type); }
void rig_write_activations(void *to, const float *values, size_t count);
void *rig_put_activations(const float *values, size_t count);
const float *rig_get_floats(const void *from, pd_dtype type, size_t count);

/* The error allowed in a result of magnitude 1 that passed through `type`: a few roundings. */
double rig_tolerance(pd_dtype type);

/* Gathers the comparisons of one array, to report the first wrong element and how far the fault reaches. */
typedef struct {
    const char *name;
    size_t n_seen, n_wrong, first_row, first_column, last_row, last_column;
    double got, want, allowed;
} rig_tally;

/* NaN is wrong. */
void rig_compare(rig_tally *tally, size_t row, size_t column, double got, double want, double allowed);
void rig_conclude(const rig_tally *tally);
/* Allows `tolerance` * (1 + |want|) in each of the activations. */
void rig_expect(const char *name, const void *got, const double *want, size_t n_rows, size_t width, double tolerance);
void rig_expect_poison(const char *name, const void *from, size_t bytes);

#endif
