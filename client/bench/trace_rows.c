#include "client/bench/trace_rows.h"

#include "base/math.h"

#include <ctype.h>
#include <string.h>

enum { MAX_NAME = 32, MAX_SHOWN = 60 };

static bool starts_with(pd_str text, const char *start) {
    return text.size >= strlen(start) && memcmp(text.data, start, strlen(start)) == 0;
}

/* A spreadsheet shows a cell that is too narrow as ###, and an error as #REF! or the like. Those are rows. */
bool pd_trace_is_comment(pd_str line) {
    bool is_bad_cell =
        line.size > 2 &&
        (starts_with(line, "###") || (isupper((unsigned char)line.data[1]) && !islower((unsigned char)line.data[2])));
    return (starts_with(line, "#") && !is_bad_cell) || starts_with(line, "//") || starts_with(line, "```");
}

pd_trace_column pd_trace_column_named(pd_str name) {
    static const struct {
        const char *name;
        pd_trace_column column;
    } known[] = {
        {"timestamp", PD_COLUMN_TIME},      {"contexttokens", PD_COLUMN_INPUT},    {"inputlength", PD_COLUMN_INPUT},
        {"inputtokens", PD_COLUMN_INPUT},   {"generatedtokens", PD_COLUMN_OUTPUT}, {"outputlength", PD_COLUMN_OUTPUT},
        {"outputtokens", PD_COLUMN_OUTPUT}, {"hashids", PD_COLUMN_BLOCKS},
    };
    char letters[MAX_NAME + 1] = "";
    for (size_t i = 0, length = 0; i < name.size && length < MAX_NAME; i++)
        if (isalnum((unsigned char)name.data[i])) letters[length++] = (char)tolower((unsigned char)name.data[i]);
    for (size_t i = 0; i < PD_COUNT(known); i++)
        if (strcmp(letters, known[i].name) == 0) return known[i].column;
    return PD_COLUMN_OTHER;
}

static pd_status fail_cell(pd_error *err, uint32_t line, const char *what, pd_str cell, const char *problem) {
    return pd_fail(err, PD_INVALID, "line %u: the %s '%.*s' %s", line, what, (int)PD_MIN(cell.size, MAX_SHOWN),
                   cell.data, problem);
}

pd_status pd_trace_add_row(pd_trace_rows *rows, uint32_t line, const pd_str cells[PD_REQUIRED_COLUMNS], pd_error *err) {
    static const char *const names[PD_REQUIRED_COLUMNS] = {"timestamp", "input length", "output length"};
    for (int i = 0; i < PD_REQUIRED_COLUMNS; i++)
        if (!cells[i].size) return pd_fail(err, PD_INVALID, "line %u: the %s is missing", line, names[i]);
    size_t n_blocks = rows->blocks.size / sizeof(int64_t);
    pd_trace_row row = {.request = {.line = line,
                                    .first_block = rows->n_blocks_used,
                                    .n_blocks = (uint32_t)(n_blocks - rows->n_blocks_used)}};
    if (!pd_trace_read_time(cells[PD_COLUMN_TIME], &row.time))
        return fail_cell(err, line, names[PD_COLUMN_TIME], cells[PD_COLUMN_TIME],
                         "is neither a number nor a time such as 2023-11-16 18:15:46.68");
    for (int i = PD_COLUMN_INPUT; i <= PD_COLUMN_OUTPUT; i++) {
        const char *problem =
            pd_trace_read_count(cells[i], i == PD_COLUMN_INPUT ? &row.request.input_len : &row.request.output_len);
        if (problem) return fail_cell(err, line, names[i], cells[i], problem);
    }
    rows->n_blocks_used = n_blocks;
    pd_buf_append(&rows->rows, &row, sizeof row);
    return rows->rows.failed || rows->blocks.failed ? pd_fail_no_memory(err) : PD_OK;
}
