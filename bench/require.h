/* What the benchmark programs share. Unlike the daemon, they end at the first failure. */
#ifndef PD_BENCH_REQUIRE_H
#define PD_BENCH_REQUIRE_H

#include "base/status.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static pd_error bench_error;

/* `call` passes &bench_error as its pd_error. */
#define REQUIRE(call) ((call) == PD_OK ? (void)0 : (fprintf(stderr, "%s\n", bench_error.message), exit(1)))

static inline int bench_usage(const char *usage) {
    fprintf(stderr, "usage: %s\n", usage);
    return 2;
}

/* Reads numbers with colons between them, and returns what follows. */
static inline char *bench_read_counts(char *text, uint32_t *const *counts, size_t n_counts) {
    for (size_t i = 0; i < n_counts; i++, text += *text == ':') *counts[i] = (uint32_t)strtoul(text, &text, 10);
    return text;
}

static inline int bench_compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Sorts the samples. */
static inline double bench_median(double *samples, size_t count) {
    qsort(samples, count, sizeof *samples, bench_compare);
    return samples[count / 2];
}

#endif
