/* Reading the fields of the JSON files that describe a tokenizer. */
#ifndef PD_TEXT_TOKENIZER_FIELDS_H
#define PD_TEXT_TOKENIZER_FIELDS_H

#include "base/buffer.h"

#include <jansson.h>

/* Its data is NULL unless `value` is a string. */
static inline pd_str pd_field_string(const json_t *value) {
    return (pd_str){json_string_value(value), json_string_length(value)};
}

static inline bool pd_field_flag(const json_t *object, const char *key, bool fallback) {
    const json_t *value = json_object_get(object, key);
    return json_is_boolean(value) ? json_is_true(value) : fallback;
}

static inline bool pd_field_unset(const json_t *value) { return !value || json_is_null(value); }

pd_status pd_field_text(const json_t *object, const char *key, pd_str *out, pd_error *err);
/* A string of exactly one character. */
pd_status pd_field_char(const json_t *object, const char *key, pd_str *out, pd_error *err);

/* Calls `visit` for each stage of the section `name` of tokenizer.json, with any Sequence flattened; `list_key` is
 * where a Sequence keeps its members. A failure's message gets the section's name and the stage's type. */
typedef pd_status (*pd_stage_visitor)(void *context, const char *type, const json_t *stage, pd_error *err);
pd_status pd_visit_stages(const json_t *root, const char *name, const char *list_key, pd_stage_visitor visit,
                          void *context, pd_error *err);

#define PD_MAX_STAGES 32 /* in one section */
#define pd_fail_unknown_stage(err) pd_fail(err, PD_UNSUPPORTED, "this type is not supported")
#define pd_fail_too_many_stages(err) \
    pd_fail(err, PD_UNSUPPORTED, "more than %d stages are not supported", PD_MAX_STAGES)

#endif
