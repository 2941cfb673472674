#include "client/core/events.h"

#include <string.h>

static void drop(pd_str *text, size_t size) { *text = (pd_str){text->data + size, text->size - size}; }

/* Returns whether reader->line is now whole. A line ends in LF, CR or both. */
static bool read_line(pd_event_reader *reader, pd_str *input) {
    if (reader->after_cr && input->data[0] == '\n') drop(input, 1);
    size_t length = 0;
    while (length < input->size && input->data[length] != '\n' && input->data[length] != '\r') length++;
    pd_buf_append(&reader->line, input->data, length);
    bool is_whole = length < input->size;
    reader->after_cr = is_whole && input->data[length] == '\r';
    drop(input, length + is_whole);
    return is_whole;
}

/* Comments, and the fields event, id and retry, are of no use here. */
static void keep_data(pd_event_reader *reader, pd_str line) {
    if (line.size < 4 || memcmp(line.data, "data", 4) != 0 || (line.size > 4 && line.data[4] != ':')) return;
    drop(&line, line.size > 4 ? 5 : 4);
    if (line.size && line.data[0] == ' ') drop(&line, 1);
    pd_buf_append(&reader->data, line.data, line.size);
    pd_buf_putc(&reader->data, '\n');
}

pd_status pd_event_next(pd_event_reader *reader, pd_str *input, size_t max_size, pd_str *data, pd_error *err) {
    *data = (pd_str){0};
    if (reader->data_was_taken) pd_buf_truncate(&reader->data, 0);
    reader->data_was_taken = false;
    while (input->size && !data->data) {
        bool is_whole = read_line(reader, input);
        if (reader->line.size + reader->data.size > max_size)
            return pd_fail(err, PD_TOO_LARGE, "an event is larger than %zu bytes", max_size);
        if (is_whole) keep_data(reader, pd_buf_str(&reader->line));
        if (reader->line.failed || reader->data.failed) return pd_fail_no_memory(err);
        if (!is_whole) break;
        if (!reader->line.size && reader->data.size) {
            pd_buf_truncate(&reader->data, reader->data.size - 1);
            reader->data_was_taken = true;
            *data = pd_buf_str(&reader->data);
        }
        pd_buf_truncate(&reader->line, 0);
    }
    return PD_OK;
}

void pd_event_reader_free(pd_event_reader *reader) {
    pd_buf_free(&reader->line);
    pd_buf_free(&reader->data);
}
