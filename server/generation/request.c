#include "server/generation/request.h"

#include "base/utf8.h"

#include <string.h>

enum { MAX_QUOTED_BYTES = 80 };

static void *add_zeroed(pd_buf *array, size_t size) {
    void *item = pd_buf_extend(array, size);
    return item ? memset(item, 0, size) : NULL;
}

pd_gen_prompt *pd_gen_request_add_prompt(pd_gen_request *request) {
    return add_zeroed(&request->prompts, sizeof(pd_gen_prompt));
}

pd_buf *pd_gen_request_add_stop(pd_gen_request *request) { return add_zeroed(&request->stops, sizeof(pd_buf)); }

void pd_gen_request_free_input(pd_gen_request *request) {
    pd_gen_prompt *prompts = PD_ITEMS(request->prompts, pd_gen_prompt);
    for (size_t i = 0; i < PD_N_ITEMS(request->prompts, pd_gen_prompt); i++) {
        pd_buf_free(&prompts[i].text);
        pd_buf_free(&prompts[i].token_ids);
    }
    pd_buf_free(&request->prompts);
    json_decref(request->messages);
    json_decref(request->tools);
    json_decref(request->chat_template_kwargs);
    request->messages = request->tools = request->chat_template_kwargs = NULL;
}

void pd_gen_request_free(pd_gen_request *request) {
    pd_gen_request_free_input(request);
    for (size_t i = 0; i < PD_N_ITEMS(request->stops, pd_buf); i++) pd_buf_free(&PD_ITEMS(request->stops, pd_buf)[i]);
    pd_buf_free(&request->stops);
    pd_buf_free(&request->model);
    pd_buf_free(&request->cache_salt);
    pd_buf_free(&request->logit_bias);
    pd_buf_free(&request->stop_token_ids);
    *request = (pd_gen_request){0};
}

/* Before jansson sees the text, since a value costs it up to 100 times the bytes that spell it. */
static pd_status check_json_shape(pd_str text, pd_error *err) {
    int64_t depth = 0;
    size_t n_values = 0, n_containers = 0;
    for (size_t i = 0; i < text.size; i++) {
        char byte = text.data[i];
        if (byte == '"') {
            for (i++; i < text.size && text.data[i] != '"'; i++) i += text.data[i] == '\\';
        } else if (byte == '[' || byte == '{') {
            n_containers++;
            if (++depth > PD_GEN_MAX_JSON_DEPTH)
                return pd_fail(err, PD_INVALID, "the JSON is nested more than %d deep", PD_GEN_MAX_JSON_DEPTH);
        } else {
            depth -= byte == ']' || byte == '}';
            n_values += byte == ',';
        }
    }
    if (n_values > PD_GEN_MAX_JSON_VALUES)
        return pd_fail(err, PD_TOO_LARGE, "the JSON has more than %d values", PD_GEN_MAX_JSON_VALUES);
    if (n_containers > PD_GEN_MAX_JSON_CONTAINERS)
        return pd_fail(err, PD_TOO_LARGE, "the JSON has more than %d objects and arrays", PD_GEN_MAX_JSON_CONTAINERS);
    return PD_OK;
}

pd_status pd_gen_parse_json(pd_str text, json_t **out, pd_error *err) {
    *out = NULL;
    PD_TRY(check_json_shape(text, err));
    json_error_t error;
    *out = json_loadb(text.size ? text.data : "", text.size, JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);
    if (*out) return PD_OK;
    if (json_error_code(&error) == json_error_out_of_memory) return pd_fail_no_memory(err);
    return pd_fail(err, PD_INVALID, "invalid JSON at line %d, column %d: %s", error.line, error.column, error.text);
}

pd_str pd_gen_json_text(const json_t *value) {
    return json_is_string(value) ? (pd_str){json_string_value(value), json_string_length(value)} : pd_str_of("");
}

json_t *pd_gen_json_member(const json_t *object, const char *key) {
    json_t *member = json_object_get(object, key);
    return json_is_null(member) ? NULL : member;
}

int pd_gen_quoted_size(pd_str text) {
    if (text.size > MAX_QUOTED_BYTES) text.size = MAX_QUOTED_BYTES;
    return (int)pd_utf8_valid_prefix(text);
}
