/* What the two readers of traces share: the columns, and the rows that they collect. */
#ifndef PD_CLIENT_BENCH_TRACE_ROWS_H
#define PD_CLIENT_BENCH_TRACE_ROWS_H

#include "client/bench/trace.h"
#include "client/bench/trace_values.h"

typedef enum { PD_COLUMN_TIME, PD_COLUMN_INPUT, PD_COLUMN_OUTPUT, PD_COLUMN_BLOCKS, PD_COLUMN_OTHER } pd_trace_column;
enum { PD_REQUIRED_COLUMNS = PD_COLUMN_BLOCKS };

/* Whether a line that starts so is a comment, or the fence around a pasted block. */
bool pd_trace_is_comment(pd_str line);
/* Letter case, spaces and punctuation do not count. */
pd_trace_column pd_trace_column_named(pd_str name);

typedef struct {
    pd_trace_time time;
    pd_bench_request request;
} pd_trace_row;

typedef struct {
    pd_buf rows;   /* pd_trace_row */
    pd_buf blocks; /* int64_t */
    size_t n_blocks_used;
} pd_trace_rows;

/* The row gets the blocks that were appended since the row before. */
pd_status pd_trace_add_row(pd_trace_rows *rows, uint32_t line, const pd_str cells[PD_REQUIRED_COLUMNS], pd_error *err);

/* Both take UTF-8 whose lines end in a line feed alone. */
pd_status pd_trace_read_csv(pd_str text, pd_trace_rows *rows, pd_error *err);
pd_status pd_trace_read_jsonl(pd_str text, pd_trace_rows *rows, pd_error *err);

#endif
