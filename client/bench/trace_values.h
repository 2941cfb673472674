/* The values in a trace's cells, in the spellings that people and spreadsheets give them. */
#ifndef PD_CLIENT_BENCH_TRACE_VALUES_H
#define PD_CLIENT_BENCH_TRACE_VALUES_H

#include "base/buffer.h"

#include <stdint.h>

/* Without spaces, no-break spaces and byte order marks at either end. */
pd_str pd_trace_trim(pd_str text);

/* 1234, 1234.0, 1.234e3, 1,234 or 1 234. Returns NULL, or what is wrong with it. */
const char *pd_trace_read_count(pd_str text, uint32_t *count);

typedef struct {
    bool is_number;       /* then only `seconds` is set, and its unit is the caller's to choose */
    int year, month, day; /* all 0 for a time of day alone */
    bool may_swap;        /* a date such as 01/02/2024, read here with the month first */
    double seconds;       /* since midnight, in UTC if there is an offset */
} pd_trace_time;

bool pd_trace_read_time(pd_str text, pd_trace_time *time);
/* Days since 1970. False if there is no such date. */
bool pd_trace_day_number(int year, int month, int day, int64_t *number);

#endif
