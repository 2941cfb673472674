#include "text/tokenizer/fields.h"

#include "base/utf8.h"

pd_status pd_field_text(const json_t *object, const char *key, pd_str *out, pd_error *err) {
    *out = pd_field_string(json_object_get(object, key));
    return out->data ? PD_OK : pd_fail(err, PD_INVALID, "\"%s\" must be a string", key);
}

pd_status pd_field_char(const json_t *object, const char *key, pd_str *out, pd_error *err) {
    PD_TRY(pd_field_text(object, key, out, err));
    return pd_utf8_count(*out) == 1 ? PD_OK : pd_fail(err, PD_INVALID, "\"%s\" must be one character", key);
}

static pd_status visit_stage(const json_t *stage, const char *list_key, pd_stage_visitor visit, void *context,
                             pd_error *err) {
    pd_str type;
    PD_TRY(pd_field_text(stage, "type", &type, err));
    if (!pd_str_is(type, "Sequence")) {
        pd_status status = visit(context, type.data, stage, err);
        if (status != PD_OK) pd_error_prefix(err, "%s", type.data);
        return status;
    }
    const json_t *list = json_object_get(stage, list_key);
    if (!json_is_array(list)) return pd_fail(err, PD_INVALID, "a Sequence needs the list \"%s\"", list_key);
    for (size_t i = 0; i < json_array_size(list); i++)
        PD_TRY(visit_stage(json_array_get(list, i), list_key, visit, context, err));
    return PD_OK;
}

pd_status pd_visit_stages(const json_t *root, const char *name, const char *list_key, pd_stage_visitor visit,
                          void *context, pd_error *err) {
    const json_t *section = json_object_get(root, name);
    if (pd_field_unset(section)) return PD_OK;
    pd_status status = visit_stage(section, list_key, visit, context, err);
    if (status != PD_OK) pd_error_prefix(err, "%s", name);
    return status;
}
