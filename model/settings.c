#include "model/settings.h"

#include "base/file.h"
#include "base/json_reader.h"

#include <math.h>

enum { MAX_FILE_BYTES = 64 << 20 };

static pd_status parse_object(const char *path, const pd_buf *text, json_t **out, pd_error *err) {
    json_error_t cause;
    json_t *root;
    if (pd_json_read(pd_buf_str(text), JSON_DECODE_INT_AS_REAL, &root, &cause) == PD_NO_MEMORY)
        return pd_fail_no_memory(err);
    if (!root) return pd_fail(err, PD_INVALID, "%s: invalid JSON on line %d: %s", path, cause.line, cause.text);
    if (!json_is_object(root)) {
        json_decref(root);
        return pd_fail(err, PD_INVALID, "%s: not a JSON object", path);
    }
    *out = root;
    return PD_OK;
}

pd_status pd_settings_load(const char *folder, const char *name, json_t **out, pd_error *err) {
    pd_buf path = {0}, text = {0};
    pd_buf_printf(&path, "%s/%s", folder, name);
    pd_status status = path.failed ? pd_fail_no_memory(err) : pd_file_read(path.data, MAX_FILE_BYTES, &text, err);
    if (status == PD_OK) status = parse_object(path.data, &text, out, err);
    pd_buf_free(&text);
    pd_buf_free(&path);
    return status;
}

const json_t *pd_setting(pd_settings settings, const char *key) {
    const json_t *value = json_object_get(settings.object, key);
    return json_is_null(value) ? NULL : value;
}

static double read_number(pd_settings settings, const char *key, double fallback, double min, double max, bool whole) {
    const json_t *value = pd_setting(settings, key);
    double number = !value ? fallback : json_is_number(value) ? json_number_value(value) : NAN;
    if (number >= min && number <= max && (!whole || number == floor(number))) return number;
    if (value)
        pd_settings_fail(settings, PD_INVALID, "%s must be a %snumber from %.10g to %.10g", key, whole ? "whole " : "",
                         min, max);
    else
        pd_settings_fail(settings, PD_INVALID, "%s is missing", key);
    return min;
}

double pd_setting_number(pd_settings settings, const char *key, double fallback, double min, double max) {
    return read_number(settings, key, fallback, min, max, false);
}

uint32_t pd_setting_count(pd_settings settings, const char *key, uint32_t fallback, uint32_t min, uint32_t max) {
    return (uint32_t)read_number(settings, key, fallback, min, max, true);
}

bool pd_setting_flag(pd_settings settings, const char *key, bool fallback) {
    const json_t *value = pd_setting(settings, key);
    if (json_is_boolean(value)) return json_is_true(value);
    if (value) pd_settings_fail(settings, PD_INVALID, "%s must be true or false", key);
    return fallback;
}

const char *pd_setting_text(pd_settings settings, const char *key, const char *fallback) {
    const json_t *value = pd_setting(settings, key);
    if (json_is_string(value)) return json_string_value(value);
    if (value) pd_settings_fail(settings, PD_INVALID, "%s must be a string", key);
    return fallback;
}

pd_settings pd_setting_object(pd_settings settings, const char *key) {
    const json_t *value = pd_setting(settings, key);
    if (value && !json_is_object(value)) pd_settings_fail(settings, PD_INVALID, "%s must be an object", key);
    return (pd_settings){json_is_object(value) ? value : NULL, settings.err};
}
