/* Products checked against float64 at many numbers of rows. On a deterministic device, a row must also give the same
 * bits at each of them, and wherever it stands. */
#ifndef PD_TESTS_DEVICE_LINEAR_CASES_H
#define PD_TESTS_DEVICE_LINEAR_CASES_H

#include "tests/device/reference.h"

enum { MAX_ROWS = 300, PROMPT_ROWS = 2500 };

typedef struct {
    ref_matrix_spec matrix;
    pd_norm_kind norm;
    bool norm_has_bias;
    pd_activation activation;
    pd_output_mode mode;
    uint32_t max_rows; /* 0 for MAX_ROWS */
} linear_case;

/* Follows rig_open, and ends with rig_close. */
void check_cases(const linear_case *cases, size_t n_cases);
/* Skips the test on a CPU. */
void check_large_cases(const linear_case *cases, size_t n_cases);

#endif
