/* The search for the highest load that passes: double or halve until one load passes and a higher one fails, then
 * bisect. It only chooses loads; the caller runs them. Zero-initialise it. */
#ifndef PD_CLIENT_BENCH_SWEEP_H
#define PD_CLIENT_BENCH_SWEEP_H

#include <math.h>
#include <stdbool.h>

typedef struct {
    double highest_pass, lowest_failure; /* 0 until there is one */
} pd_sweep;

/* Takes a load's verdict and returns the next to try, or 0 once the answer is known to within `tolerance`, a ratio. */
static inline double pd_sweep_next(pd_sweep *sweep, double load, bool passed, double tolerance) {
    *(passed ? &sweep->highest_pass : &sweep->lowest_failure) = load;
    if (sweep->lowest_failure == 0) return load * 2;
    if (sweep->highest_pass == 0) return load / 2;
    if (sweep->lowest_failure <= sweep->highest_pass * (1 + tolerance)) return 0;
    return sqrt(sweep->highest_pass * sweep->lowest_failure);
}

#endif
