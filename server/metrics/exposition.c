#include "server/metrics/exposition.h"

#include "base/json_writer.h"
#include "base/utf8.h"

#include <string.h>

void pd_histogram_observe(pd_histogram *histogram, double value) {
    size_t bucket = 0;
    while (bucket < histogram->n_bounds && value > histogram->bounds[bucket]) bucket++;
    histogram->counts[bucket]++;
    histogram->sum += value;
}

void pd_labels_add(pd_buf *labels, const char *name, const char *value) {
    pd_buf_printf(labels, "%s%s=\"", labels->size ? "," : "", name);
    for (;;) {
        size_t plain = strcspn(value, "\\\"\n");
        pd_utf8_append_lossy(labels, (pd_str){value, plain});
        if (!value[plain]) break;
        pd_buf_printf(labels, "\\%c", value[plain] == '\n' ? 'n' : value[plain]);
        value += plain + 1;
    }
    pd_buf_putc(labels, '"');
}

static void begin_family(pd_exposition *page, const char *name, const char *help, const char *type) {
    page->family = name;
    pd_buf_printf(page->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void end_sample(pd_exposition *page, double value) {
    pd_buf_puts(page->out, "} ");
    /* Most values are counts, and finding a real's shortest spelling takes ten times as long. */
    if (value >= 0 && value < 0x1p63 && value == (double)(uint64_t)value)
        pd_buf_printf(page->out, "%llu", (unsigned long long)value);
    else
        pd_buf_put_double(page->out, value);
    pd_buf_putc(page->out, '\n');
}

void pd_expose_family(pd_exposition *page, const char *name, const char *help) {
    const char *suffix = strrchr(name, '_');
    begin_family(page, name, help, suffix && strcmp(suffix, "_total") == 0 ? "counter" : "gauge");
}

void pd_expose_sample(pd_exposition *page, const char *labels, double value) {
    pd_buf_printf(page->out, "%s{%s%s%s", page->family, page->labels, labels ? "," : "", labels ? labels : "");
    end_sample(page, value);
}

void pd_expose_value(pd_exposition *page, const char *name, const char *help, double value) {
    pd_expose_family(page, name, help);
    pd_expose_sample(page, NULL, value);
}

void pd_expose_histogram(pd_exposition *page, const char *name, const char *help, const pd_histogram *histogram) {
    begin_family(page, name, help, "histogram");
    uint64_t count = 0;
    for (size_t i = 0; i <= histogram->n_bounds; i++) {
        count += histogram->counts[i];
        pd_buf_printf(page->out, "%s_bucket{%s,le=\"", name, page->labels);
        /* Queries match `le` as text, so it is spelt as Python's client spells it: 1.0, not 1. */
        if (i < histogram->n_bounds)
            pd_buf_put_double(page->out, histogram->bounds[i]);
        else
            pd_buf_puts(page->out, "+Inf");
        pd_buf_putc(page->out, '"');
        end_sample(page, (double)count);
    }
    pd_buf_printf(page->out, "%s_count{%s", name, page->labels);
    end_sample(page, (double)count);
    pd_buf_printf(page->out, "%s_sum{%s", name, page->labels);
    end_sample(page, histogram->sum);
}
