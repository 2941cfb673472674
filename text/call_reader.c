#include "text/call_reader.h"

#include "base/json_reader.h"
#include "base/json_writer.h"

#include <jansson.h>

void pd_call_reader_start(pd_call_reader *reader, bool is_untagged) {
    *reader = (pd_call_reader){
        .name = reader->name, .arguments = reader->arguments, .string = reader->string, .is_untagged = is_untagged};
    pd_buf_truncate(&reader->name, 0);
    pd_buf_truncate(&reader->arguments, 0);
}

static bool end_key(pd_call_reader *reader) {
    pd_str key = pd_buf_str(&reader->string);
    reader->member = PD_CALL_OTHER;
    if (pd_str_is(key, "\"name\"") && !reader->name.size) reader->member = PD_CALL_NAME;
    if ((pd_str_is(key, "\"arguments\"") || pd_str_is(key, "\"parameters\"")) && !reader->has_arguments)
        reader->member = PD_CALL_ARGUMENTS;
    return reader->member != PD_CALL_OTHER || !reader->is_untagged || pd_str_is(key, "\"type\"") ||
           pd_str_is(key, "\"id\"");
}

static bool begin_value(pd_call_reader *reader, char byte) {
    if (reader->member != PD_CALL_ARGUMENTS) return reader->member == PD_CALL_OTHER || byte == '"';
    reader->has_arguments = true;
    reader->in_arguments = byte == '{';
    if (byte != '"') pd_buf_puts(&reader->arguments, byte == '{' ? "{" : "{}");
    return byte == '{' || byte == '"' || byte == 'n';
}

static json_t *parse(pd_call_reader *reader, pd_str text, size_t flags) {
    json_t *json;
    if (pd_json_read(text, flags, &json, NULL) == PD_NO_MEMORY) reader->arguments.failed = true;
    return json;
}

static bool is_json_object(pd_call_reader *reader, pd_str text) {
    json_t *json = parse(reader, text, JSON_ALLOW_NUL);
    bool is_object = json_is_object(json);
    json_decref(json);
    return is_object;
}

static bool end_string_value(pd_call_reader *reader) {
    if (reader->member == PD_CALL_OTHER) return true;
    json_t *string = parse(reader, pd_buf_str(&reader->string), JSON_DECODE_ANY);
    pd_str text = {json_string_value(string), json_string_length(string)};
    bool is_good = text.size && (reader->member == PD_CALL_NAME || is_json_object(reader, text));
    if (is_good)
        pd_buf_append(reader->member == PD_CALL_NAME ? &reader->name : &reader->arguments, text.data, text.size);
    json_decref(string);
    return is_good;
}

/* A member of the call's object begins or ends. Returns false if that makes the call malformed. */
static bool follow_member(pd_call_reader *reader, pd_json_scan_event event, char byte) {
    bool was_in_string = reader->in_string;
    reader->in_string = byte == '"' && !was_in_string;
    reader->in_arguments = false;
    if (reader->in_string) {
        pd_buf_truncate(&reader->string, 0);
        pd_buf_putc(&reader->string, byte);
    }
    if (event == PD_JSON_SCAN_KEY_ENDS) return end_key(reader);
    if (event == PD_JSON_SCAN_VALUE_BEGINS) return begin_value(reader, byte);
    return !was_in_string || end_string_value(reader);
}

static pd_call_progress end_call(pd_call_reader *reader) {
    if (!reader->name.size || (reader->is_untagged && !reader->has_arguments)) return PD_CALL_MALFORMED;
    if (!reader->has_arguments) pd_buf_puts(&reader->arguments, "{}");
    return PD_CALL_COMPLETE;
}

pd_call_progress pd_call_reader_feed(pd_call_reader *reader, char byte) {
    pd_json_scan_event event = pd_json_scan(&reader->scanner, byte);
    if (event == PD_JSON_SCAN_INVALID) return PD_CALL_MALFORMED;
    if (reader->in_arguments || reader->in_string) {
        pd_buf *kept = reader->in_arguments ? &reader->arguments : &reader->string;
        if (event == PD_JSON_SCAN_CONTROL)
            pd_json_escape(kept, (pd_str){&byte, 1});
        else
            pd_buf_putc(kept, byte);
    }
    if (event == PD_JSON_SCAN_MORE || event == PD_JSON_SCAN_CONTROL || reader->scanner.level > 1)
        return PD_CALL_UNFINISHED;
    if (reader->scanner.level == 0 && event == PD_JSON_SCAN_VALUE_ENDS) return end_call(reader);
    bool is_good = reader->scanner.level == 0 ? byte == '{' : follow_member(reader, event, byte);
    return is_good ? PD_CALL_UNFINISHED : PD_CALL_MALFORMED;
}

bool pd_call_reader_out_of_memory(const pd_call_reader *reader) {
    return reader->name.failed || reader->arguments.failed || reader->string.failed;
}

void pd_call_reader_free(pd_call_reader *reader) {
    pd_buf_free(&reader->name);
    pd_buf_free(&reader->arguments);
    pd_buf_free(&reader->string);
}
