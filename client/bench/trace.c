#include "client/bench/trace.h"

#include "base/file.h"
#include "base/math.h"
#include "base/utf8.h"
#include "client/bench/trace_rows.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MAX_TRACE_BYTES ((size_t)4 << 30)
enum { DAY_SECONDS = 86400, MAX_LINES_SNIFFED = 50 };

/* Windows tools write UTF-16, with a byte order mark or without. All that we read from a trace is ASCII, so the
 * halves of a surrogate pair need not be joined. Lines come out ending in a line feed. */
static void decode(pd_str bytes, pd_buf *text) {
    const uint8_t *data = (const uint8_t *)bytes.data;
    bool is_little = bytes.size >= 2 && (!data[1] || (data[0] == 0xff && data[1] == 0xfe));
    bool is_big = bytes.size >= 2 && !is_little && (!data[0] || (data[0] == 0xfe && data[1] == 0xff));
    size_t width = is_little || is_big ? 2 : 1;
    uint32_t previous = 0;
    for (size_t at = 0; at + width <= bytes.size; at += width) {
        if (width == 1 && bytes.size - at >= 3 && memcmp(data + at, "\xef\xbb\xbf", 3) == 0) {
            at += 2;
            continue;
        }
        uint32_t code = width == 1 ? data[at] : (uint32_t)data[at + is_little] << 8 | data[at + is_big];
        bool is_dropped = code == 0xfeff || code == 0x1a || (code == '\n' && previous == '\r') ||
                          (code == '\r' && width == 1 && bytes.size - at >= 3 && memcmp(data + at, "\r\r\n", 3) == 0);
        previous = code;
        if (is_dropped) continue;
        if (width == 1 || code < 0x80)
            pd_buf_putc(text, (char)(code == '\r' ? '\n' : code));
        else
            pd_utf8_append(text, code);
    }
}

static bool looks_like_json(pd_str text) {
    const char *at = text.data;
    for (int line = 0; line < MAX_LINES_SNIFFED && *at; line++) {
        at += strspn(at, " \t\n[");
        if (*at == '{') return true;
        at += strcspn(at, "\n");
    }
    return false;
}

static pd_status check_kinds(const pd_trace_row *rows, size_t n_rows, pd_error *err) {
    for (size_t i = 1; i < n_rows; i++)
        if (rows[i].time.is_number != rows[0].time.is_number || !rows[i].time.year != !rows[0].time.year)
            return pd_fail(err, PD_INVALID, "line %u: the timestamp is of another kind than that of line %u",
                           rows[i].request.line, rows[0].request.line);
    return PD_OK;
}

static pd_status place_numbers(pd_trace_row *rows, size_t n_rows, pd_time_unit unit, bool is_json, pd_error *err) {
    static const double unit_seconds[] = {[PD_TIME_SECONDS] = 1, [PD_TIME_MS] = 1e-3, [PD_TIME_DAYS] = DAY_SECONDS};
    double first = rows[0].time.seconds, scale = unit_seconds[unit];
    /* A spreadsheet counts this century's days from 36,526 to 73,050. */
    if (unit == PD_TIME_AUTO && !is_json && first > 36526 && first < 73050)
        return pd_fail(err, PD_INVALID,
                       "line %u: the timestamp %.10g may count a spreadsheet's days or seconds; give --trace-time-unit",
                       rows[0].request.line, first);
    if (unit == PD_TIME_AUTO)
        scale = first > 1e17 ? 1e-9 : first > 1e14 ? 1e-6 : first > 1e11 ? 1e-3 : first > 1e9 || !is_json ? 1 : 1e-3;
    for (size_t i = 0; i < n_rows; i++) {
        rows[i].request.at_seconds = (rows[i].time.seconds - first) * scale;
        if (!(fabs(rows[i].request.at_seconds) < 1e10))
            return pd_fail(err, PD_INVALID, "line %u: the timestamp is centuries from the first", rows[i].request.line);
    }
    return PD_OK;
}

/* The order does not matter while all rows have one date. */
static pd_status choose_date_order(const pd_trace_row *rows, size_t n_rows, pd_date_order *order, pd_error *err) {
    const pd_trace_row *other_date = NULL;
    for (const pd_trace_row *row = rows; row < rows + n_rows && *order == PD_DATE_AUTO; row++) {
        if (!row->time.may_swap) continue;
        if (row->time.month > 12) *order = PD_DATE_DAY_FIRST;
        if (row->time.day > 12) *order = PD_DATE_MONTH_FIRST;
        if (!other_date && (row->time.day != rows->time.day || row->time.month != rows->time.month)) other_date = row;
    }
    if (*order != PD_DATE_AUTO || !other_date) return PD_OK;
    return pd_fail(err, PD_INVALID,
                   "line %u: the date %d/%d may have its day or its month first; give --trace-date-order",
                   other_date->request.line, other_date->time.month, other_date->time.day);
}

static pd_status place_dates(pd_trace_row *rows, size_t n_rows, pd_date_order order, pd_error *err) {
    PD_TRY(choose_date_order(rows, n_rows, &order, err));
    int64_t first_day = 0, day = 0;
    for (size_t i = 0; i < n_rows; i++) {
        const pd_trace_time *t = &rows[i].time;
        bool swaps = t->may_swap && order == PD_DATE_DAY_FIRST;
        if (!t->year)
            day += i && t->seconds < rows[i - 1].time.seconds - DAY_SECONDS / 2.0; /* past midnight */
        else if (!pd_trace_day_number(t->year, swaps ? t->day : t->month, swaps ? t->month : t->day, &day))
            return pd_fail(err, PD_INVALID, "line %u: there is no such date", rows[i].request.line);
        if (!i) first_day = day;
        rows[i].request.at_seconds = (double)(day - first_day) * DAY_SECONDS + (t->seconds - rows[0].time.seconds);
    }
    return PD_OK;
}

static int compare_requests(const void *a, const void *b) {
    const pd_trace_row *x = a, *y = b;
    if (x->request.at_seconds != y->request.at_seconds) return x->request.at_seconds < y->request.at_seconds ? -1 : 1;
    if (x->request.line != y->request.line) return x->request.line < y->request.line ? -1 : 1;
    return (x->request.first_block > y->request.first_block) - (x->request.first_block < y->request.first_block);
}

static pd_status make_workload(pd_trace_rows *read, const pd_trace_options *options, bool is_json,
                               pd_workload *workload, pd_error *err) {
    pd_trace_row *rows = (pd_trace_row *)read->rows.data;
    size_t n_rows = read->rows.size / sizeof *rows;
    if (!n_rows) return pd_fail(err, PD_INVALID, "the trace has no rows");
    PD_TRY(check_kinds(rows, n_rows, err));
    PD_TRY(rows[0].time.is_number ? place_numbers(rows, n_rows, options->time_unit, is_json, err)
                                  : place_dates(rows, n_rows, options->date_order, err));
    qsort(rows, n_rows, sizeof *rows, compare_requests);
    pd_bench_request *requests = calloc(n_rows, sizeof *requests);
    if (!requests) return pd_fail_no_memory(err);
    for (size_t i = 0; i < n_rows; i++) {
        requests[i] = rows[i].request;
        requests[i].at_seconds -= rows[0].request.at_seconds;
    }
    *workload =
        (pd_workload){requests, n_rows, (int64_t *)read->blocks.data, read->blocks.size ? options->block_tokens : 0};
    read->blocks = (pd_buf){0};
    return PD_OK;
}

pd_status pd_trace_parse(pd_str bytes, const pd_trace_options *options, pd_workload *workload, pd_error *err) {
    if (bytes.size >= 4 && (memcmp(bytes.data, "PK\3\4", 4) == 0 || memcmp(bytes.data, "\x1f\x8b", 2) == 0))
        return pd_fail(err, PD_INVALID, "this is a workbook or a compressed file; save it as CSV or unpack it");
    pd_buf text = {0};
    pd_trace_rows rows = {0};
    decode(bytes, &text);
    bool is_json = looks_like_json(pd_buf_str(&text));
    pd_status status = text.failed ? pd_fail_no_memory(err)
                                   : (is_json ? pd_trace_read_jsonl : pd_trace_read_csv)(pd_buf_str(&text), &rows, err);
    pd_buf_free(&text);
    if (status == PD_OK) status = make_workload(&rows, options, is_json, workload, err);
    pd_buf_free(&rows.rows);
    pd_buf_free(&rows.blocks);
    return status;
}

pd_status pd_trace_load(const char *path, const pd_trace_options *options, pd_workload *workload, pd_error *err) {
    pd_buf bytes = {0};
    pd_status status = pd_file_read(path, MAX_TRACE_BYTES, &bytes, err);
    if (status == PD_OK) {
        status = pd_trace_parse(pd_buf_str(&bytes), options, workload, err);
        if (status != PD_OK) pd_error_prefix(err, "%s", path);
    }
    pd_buf_free(&bytes);
    return status;
}
