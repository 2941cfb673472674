#include "server/openai/structured.h"

#include "base/math.h"

#include <string.h>

/* vLLM's newer spelling and its older one. */
static const struct {
    const char *member, *field, *older_field;
    pd_content_kind kind;
} constraints[] = {
    {"json", "structured_outputs.json", "guided_json", PD_CONTENT_SCHEMA},
    {"regex", "structured_outputs.regex", "guided_regex", PD_CONTENT_REGEX},
    {"choice", "structured_outputs.choice", "guided_choice", PD_CONTENT_CHOICE},
};

/* A schema may come as a string that holds one. */
static pd_status constrain(pd_gen_request *request, pd_content_kind kind, const char *field, json_t *value,
                           pd_error *err) {
    if (kind == PD_CONTENT_SCHEMA && json_is_string(value))
        return pd_gen_request_constrain_to_schema(request, field, pd_json_text(value), err);
    return pd_gen_request_constrain(request, kind, field, json_incref(value), err);
}

pd_status pd_oai_read_response_format(const char *name, json_t *value, void *to, pd_error *err) {
    pd_str type = pd_json_text(json_object_get(value, "type"));
    if (pd_str_is(type, "text")) return PD_OK;
    if (pd_str_is(type, "json_object")) return pd_gen_request_constrain_to_object(to, "response_format", err);
    if (!pd_str_is(type, "json_schema"))
        return pd_fail(err, PD_UNSUPPORTED,
                       "%s.type must be \"text\", \"json_object\" or \"json_schema\", not \"%.*s\"", name,
                       PD_QUOTED(type));
    json_t *schema = pd_gen_json_member(json_object_get(value, "json_schema"), "schema");
    if (!schema) return pd_fail(err, PD_INVALID, "%s.json_schema.schema is required", name);
    return constrain(to, PD_CONTENT_SCHEMA, "response_format.json_schema.schema", schema, err);
}

static pd_status read_option(pd_gen_request *request, const char *member, json_t *value, pd_error *err) {
    for (size_t i = 0; i < PD_COUNT(constraints); i++)
        if (strcmp(member, constraints[i].member) == 0)
            return constrain(request, constraints[i].kind, constraints[i].field, value, err);
    bool is_json_object = strcmp(member, "json_object") == 0, ignored;
    bool *flag = strcmp(member, "disable_any_whitespace") == 0               ? &request->content.is_compact
                 : strcmp(member, "disable_additional_properties") == 0      ? &request->content.is_closed
                 : strcmp(member, "disable_fallback") == 0 || is_json_object ? &ignored
                                                                             : NULL;
    if (!flag)
        return pd_fail(err, PD_UNSUPPORTED, "structured_outputs.%.*s is not supported", PD_QUOTED(pd_str_of(member)));
    if (!json_is_boolean(value)) return pd_fail(err, PD_INVALID, "structured_outputs.%s must be true or false", member);
    *flag = json_is_true(value);
    return is_json_object && *flag ? pd_gen_request_constrain_to_object(request, "structured_outputs.json_object", err)
                                   : PD_OK;
}

pd_status pd_oai_read_structured_outputs(const char *name, json_t *value, void *to, pd_error *err) {
    if (!json_is_object(value)) return pd_fail(err, PD_INVALID, "%s must be an object", name);
    const char *member;
    json_t *option;
    json_object_foreach(value, member, option) {
        if (!json_is_null(option)) PD_TRY(read_option(to, member, option, err));
    }
    return PD_OK;
}

pd_status pd_oai_read_guided(const char *name, json_t *value, void *to, pd_error *err) {
    size_t i = 0;
    while (i + 1 < PD_COUNT(constraints) && strcmp(name, constraints[i].older_field) != 0) i++;
    return constrain(to, constraints[i].kind, constraints[i].older_field, value, err);
}

pd_status pd_oai_read_tool_choice(const char *name, json_t *value, void *to, pd_error *err) {
    if (!json_is_object(value)) return pd_gen_request_choose_tools(to, pd_json_text(value), err);
    const json_t *type = pd_gen_json_member(value, "type");
    pd_str tool = pd_json_text(json_object_get(json_object_get(value, "function"), "name"));
    if (type && !pd_str_is(pd_json_text(type), "function"))
        return pd_fail(err, PD_UNSUPPORTED, "%s.type must be \"function\", not \"%.*s\"", name,
                       PD_QUOTED(pd_json_text(type)));
    if (!tool.size) return pd_fail(err, PD_INVALID, "%s.function.name is required", name);
    return pd_gen_request_name_tool(to, tool, err);
}
