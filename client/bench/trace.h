/* Recorded traffic, in either of two shapes:
 *
 *   CSV, as Azure's     TIMESTAMP,ContextTokens,GeneratedTokens
 *   JSON Lines, as Mooncake's   {"timestamp": 0, "input_length": 9, "output_length": 5, "hash_ids": [0]}
 *
 * A file may have been through a spreadsheet or an editor. What is still clear is read, and what is malformed or
 * ambiguous is an error that names the line. */
#ifndef PD_CLIENT_BENCH_TRACE_H
#define PD_CLIENT_BENCH_TRACE_H

#include "client/bench/workload.h"

/* Of timestamps that are plain numbers. Automatic: milliseconds in JSON, seconds in CSV, and Unix times by size. */
typedef enum { PD_TIME_AUTO, PD_TIME_SECONDS, PD_TIME_MS, PD_TIME_DAYS } pd_time_unit;
/* Of dates that end in the year. Automatic: whichever the file's dates allow. */
typedef enum { PD_DATE_AUTO, PD_DATE_DAY_FIRST, PD_DATE_MONTH_FIRST } pd_date_order;

typedef struct {
    pd_time_unit time_unit;
    pd_date_order date_order;
    uint32_t block_tokens; /* that a hash id stands for */
} pd_trace_options;

/* The requests come in order of time, the first at 0. Lengths may be 0. */
pd_status pd_trace_parse(pd_str bytes, const pd_trace_options *options, pd_workload *workload, pd_error *err);
pd_status pd_trace_load(const char *path, const pd_trace_options *options, pd_workload *workload, pd_error *err);

#endif
