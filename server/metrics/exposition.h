/* Prometheus's text format, version 0.0.4. */
#ifndef PD_SERVER_METRICS_EXPOSITION_H
#define PD_SERVER_METRICS_EXPOSITION_H

#include "base/buffer.h"

#include <stdint.h>

enum { PD_MAX_BUCKETS = 32 };

typedef struct {
    const double *bounds; /* ascending; borrowed */
    size_t n_bounds;      /* below PD_MAX_BUCKETS */
    uint64_t counts[PD_MAX_BUCKETS];
    double sum;
} pd_histogram;

void pd_histogram_observe(pd_histogram *histogram, double value);

typedef struct {
    pd_buf *out;
    const char *labels; /* that every sample has; at least one */
    const char *family; /* the name last begun */
} pd_exposition;

/* Appends `name="value"`, escaped, after a comma unless it is the first. */
void pd_labels_add(pd_buf *labels, const char *name, const char *value);

/* A name that ends in _total is a counter's, any other a gauge's. */
void pd_expose_family(pd_exposition *page, const char *name, const char *help);
/* `labels` are further ones, or NULL. */
void pd_expose_sample(pd_exposition *page, const char *labels, double value);
/* A family of one sample. */
void pd_expose_value(pd_exposition *page, const char *name, const char *help, double value);
void pd_expose_histogram(pd_exposition *page, const char *name, const char *help, const pd_histogram *histogram);

#endif
