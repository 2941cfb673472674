#include "server/generation/client_json.h"

#include <ctype.h>
#include <string.h>

/* Before jansson sees the text, since a value costs it up to 100 times the bytes that spell it. */
static pd_status check_json_shape(pd_str text, pd_error *err) {
    int64_t depth = 0;
    size_t n_values = 0, n_containers = 0;
    for (size_t i = 0; i < text.size; i++) {
        char byte = text.data[i];
        if (byte == '"') {
            i = pd_json_closing_quote(text, i);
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

static bool is_huge_integer(pd_str number) {
    bool is_negative = number.data[0] == '-';
    const char *limit = is_negative ? "-9223372036854775808" : "9223372036854775807";
    for (size_t i = is_negative; i < number.size; i++)
        if (!isdigit((unsigned char)number.data[i])) return false;
    return number.size == strlen(limit) ? memcmp(number.data, limit, number.size) > 0 : number.size > strlen(limit);
}

/* Copies the text with ".0" after each integer that jansson cannot hold. */
static void spell_huge_integers_as_reals(pd_str text, pd_buf *out) {
    size_t copied = 0;
    for (size_t i = 0; i < text.size;) {
        size_t start = i;
        while (i < text.size && text.data[i] && strchr("0123456789+-.eE", text.data[i])) i++;
        if (i == start) {
            i = (text.data[i] == '"' ? pd_json_closing_quote(text, i) : i) + 1;
        } else if (is_huge_integer((pd_str){text.data + start, i - start})) {
            pd_buf_append(out, text.data + copied, i - copied);
            pd_buf_puts(out, ".0");
            copied = i;
        }
    }
    pd_buf_append(out, text.data + copied, text.size - copied);
}

static pd_status load(pd_str text, json_t **out, json_error_t *error) {
    return pd_json_read(text, JSON_ALLOW_NUL | JSON_DECODE_ANY, out, error);
}

static pd_status parse(pd_str text, bool may_round, json_t **out, pd_error *err) {
    *out = NULL;
    PD_TRY(check_json_shape(text, err));
    json_error_t error;
    pd_status status = load(text, out, &error);
    if (status == PD_INVALID && may_round && json_error_code(&error) == json_error_numeric_overflow) {
        pd_buf respelt = {0};
        spell_huge_integers_as_reals(text, &respelt);
        status = respelt.failed ? PD_NO_MEMORY : load(pd_buf_str(&respelt), out, &error);
        pd_buf_free(&respelt);
    }
    if (status == PD_OK) return PD_OK;
    if (status == PD_NO_MEMORY) return pd_fail_no_memory(err);
    return pd_fail(err, PD_INVALID, "invalid JSON at line %d, column %d: %s", error.line, error.column, error.text);
}

pd_status pd_gen_parse_json(pd_str text, json_t **out, pd_error *err) { return parse(text, true, out, err); }
pd_status pd_gen_parse_json_exactly(pd_str text, json_t **out, pd_error *err) { return parse(text, false, out, err); }

json_t *pd_gen_json_member(const json_t *object, const char *key) {
    json_t *member = json_object_get(object, key);
    return json_is_null(member) ? NULL : member;
}
