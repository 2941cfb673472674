#include "client/bench/trace_rows.h"

#include "base/math.h"

#include <string.h>

enum { MAX_TITLE_LINES = 50 };

typedef struct {
    pd_str rest;
    char delimiter;
    uint32_t line;
    bool at_row_end, has_open_quote;
} cursor;

static void advance(cursor *c, size_t size) { c->rest = (pd_str){c->rest.data + size, c->rest.size - size}; }

/* Quotes stay doubled: no cell that we read can hold one. */
static pd_str next_cell(cursor *c) {
    while (c->rest.size && c->rest.data[0] == ' ') advance(c, 1);
    bool is_quoted = c->rest.size && c->rest.data[0] == '"', in_quotes = false;
    size_t size = 0;
    for (; size < c->rest.size; size++) {
        char byte = c->rest.data[size];
        if (!in_quotes && (byte == c->delimiter || byte == '\n')) break;
        in_quotes ^= is_quoted && byte == '"';
        c->line += byte == '\n';
    }
    pd_str cell = pd_trace_trim((pd_str){c->rest.data, size});
    c->has_open_quote = in_quotes;
    c->at_row_end = size == c->rest.size || c->rest.data[size] == '\n';
    c->line += c->at_row_end;
    advance(c, PD_MIN(size + 1, c->rest.size));
    if (is_quoted && cell.size >= 2 && cell.data[cell.size - 1] == '"')
        cell = pd_trace_trim((pd_str){cell.data + 1, cell.size - 2});
    return cell;
}

typedef struct {
    size_t positions[PD_REQUIRED_COLUMNS];
    size_t n_columns, n_found;
    bool has_blocks, has_repeat;
} header;

static header read_header(cursor *c) {
    header h = {0};
    bool seen[PD_REQUIRED_COLUMNS] = {0};
    do {
        pd_trace_column column = pd_trace_column_named(next_cell(c));
        h.has_blocks |= column == PD_COLUMN_BLOCKS;
        if (column < PD_COLUMN_BLOCKS) {
            h.has_repeat |= seen[column];
            h.n_found += !seen[column];
            seen[column] = true;
            h.positions[column] = h.n_columns;
        }
        h.n_columns++;
    } while (!c->at_row_end);
    return h;
}

/* The header is the first line that names all the columns, and it shows the delimiter. */
static pd_status find_header(cursor *c, header *h, pd_error *err) {
    size_t most_found = 0;
    uint32_t likeliest_line = 1;
    for (c->line = 1; c->rest.size && c->line <= MAX_TITLE_LINES; c->line++) {
        for (const char *delimiter = ",;\t|"; *delimiter; delimiter++) {
            cursor trial = {c->rest, *delimiter, c->line, false, false};
            *h = read_header(&trial);
            if (h->n_found > most_found) likeliest_line = c->line;
            most_found = PD_MAX(most_found, h->n_found);
            if (h->n_found < PD_REQUIRED_COLUMNS) continue;
            if (h->has_repeat) return pd_fail(err, PD_INVALID, "line %u: two columns have the same meaning", c->line);
            if (h->has_blocks) return pd_fail(err, PD_INVALID, "line %u: hash_ids need a JSON Lines trace", c->line);
            *c = trial;
            return PD_OK;
        }
        const char *end = memchr(c->rest.data, '\n', c->rest.size);
        advance(c, end ? (size_t)(end + 1 - c->rest.data) : c->rest.size);
    }
    return pd_fail(err, PD_INVALID,
                   "line %u: expected a header with the columns TIMESTAMP, ContextTokens and GeneratedTokens, or a "
                   "JSON object",
                   likeliest_line);
}

/* Files that were joined have one of these in the middle. */
static bool repeats_header(const pd_str cells[PD_REQUIRED_COLUMNS]) {
    for (int i = 0; i < PD_REQUIRED_COLUMNS; i++)
        if (pd_trace_column_named(cells[i]) != (pd_trace_column)i) return false;
    return true;
}

static pd_status read_row(cursor *c, const header *h, pd_trace_rows *rows, pd_error *err) {
    uint32_t line = c->line;
    pd_str cells[PD_REQUIRED_COLUMNS] = {0};
    size_t n_cells = 0, n_used = 0;
    do {
        pd_str cell = next_cell(c);
        for (int i = 0; i < PD_REQUIRED_COLUMNS; i++)
            if (h->positions[i] == n_cells) cells[i] = cell;
        n_cells++;
        if (cell.size) n_used = n_cells;
    } while (!c->at_row_end);
    if (c->has_open_quote) return pd_fail(err, PD_INVALID, "line %u: a quote is never closed", line);
    if (!n_used || repeats_header(cells)) return PD_OK;
    if (n_used > h->n_columns)
        return pd_fail(err, PD_INVALID, "line %u: %zu values under a header of %zu", line, n_used, h->n_columns);
    return pd_trace_add_row(rows, line, cells, err);
}

pd_status pd_trace_read_csv(pd_str text, pd_trace_rows *rows, pd_error *err) {
    cursor c = {.rest = text};
    header h = {0};
    PD_TRY(find_header(&c, &h, err));
    while (c.rest.size) {
        if (pd_trace_is_comment(c.rest)) {
            cursor comment = {c.rest, '\n', c.line, false, false};
            next_cell(&comment);
            c.rest = comment.rest;
            c.line = comment.line;
        } else {
            PD_TRY(read_row(&c, &h, rows, err));
        }
    }
    return PD_OK;
}
