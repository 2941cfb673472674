/* Which keywords a schema may have, and what their values look like. */
#include "text/grammar/schema.h"

#include "base/math.h"

#include <math.h>
#include <string.h>

enum { N_COMBINING = 5 };

static bool is_schema(const json_t *value) { return json_is_object(value) || json_is_boolean(value); }
static bool is_string(const json_t *value) { return json_is_string(value); }
static bool is_array(const json_t *value) { return json_is_array(value); }
static bool is_number(const json_t *value) { return json_is_number(value); }
static bool is_boolean(const json_t *value) { return json_is_boolean(value); }
static bool is_bound(const json_t *value) { return is_number(value) || is_boolean(value); }
static bool is_positive(const json_t *value) { return json_number_value(value) > 0; }
static bool is_anything(const json_t *value) { return value != NULL; }

static bool is_count(const json_t *value) {
    double number = json_number_value(value);
    return is_number(value) && number >= 0 && number == floor(number);
}

static bool is_array_of(const json_t *value, bool (*is_item)(const json_t *)) {
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!is_item(json_array_get(value, i))) return false;
    return is_array(value);
}

static bool are_strings(const json_t *value) { return is_array_of(value, is_string); }
static bool are_schemas(const json_t *value) { return is_array_of(value, is_schema); }
static bool are_branches(const json_t *value) { return are_schemas(value) && json_array_size(value); }
static bool is_items(const json_t *value) { return is_schema(value) || are_schemas(value); }

static bool is_schema_map(const json_t *value) {
    const char *key;
    json_t *member;
    json_object_foreach((json_t *)value, key, member) {
        if (!is_schema(member)) return false;
    }
    return json_is_object(value);
}

static unsigned types_named(const json_t *name) {
    static const struct {
        const char *name;
        unsigned types;
    } known[] = {
        {"string", PD_TYPE_STRING},   {"object", PD_TYPE_OBJECT},
        {"integer", PD_TYPE_INTEGER}, {"number", PD_TYPE_INTEGER | PD_TYPE_FRACTION},
        {"array", PD_TYPE_ARRAY},     {"boolean", PD_TYPE_BOOLEAN},
        {"null", PD_TYPE_NULL},
    };
    for (size_t i = 0; i < PD_COUNT(known); i++)
        if (pd_str_is(pd_json_text(name), known[i].name)) return known[i].types;
    return 0;
}

static bool is_type_name(const json_t *value) { return types_named(value) != 0; }

static bool is_type(const json_t *value) {
    return is_type_name(value) || (json_array_size(value) <= 7 && is_array_of(value, is_type_name));
}

unsigned pd_schema_types(const json_t *schema) {
    const json_t *type = json_object_get(schema, "type");
    unsigned types = type ? types_named(type) : PD_TYPE_ANY;
    for (size_t i = 0; i < json_array_size(type); i++) types |= types_named(json_array_get(type, i));
    return types;
}

static const struct {
    const char *name;
    bool (*is_valid)(const json_t *value);
    const char *expected;
} enforced[] = {
    {"type", is_type, "the name of a JSON type, or an array of them"},
    {"properties", is_schema_map, "an object of schemas"},
    {"required", are_strings, "an array of strings"},
    {"additionalProperties", is_schema, "a schema"},
    {"patternProperties", is_schema_map, "an object of schemas"},
    {"propertyNames", is_schema, "a schema"},
    {"minProperties", is_count, "a count"},
    {"maxProperties", is_count, "a count"},
    {"items", is_items, "a schema or an array of schemas"},
    {"prefixItems", are_schemas, "an array of schemas"},
    {"additionalItems", is_schema, "a schema"},
    {"minItems", is_count, "a count"},
    {"maxItems", is_count, "a count"},
    {"uniqueItems", is_boolean, "true or false"},
    {"minLength", is_count, "a count"},
    {"maxLength", is_count, "a count"},
    {"pattern", is_string, "a string"},
    {"format", is_string, "a string"},
    {"contentEncoding", is_string, "a string"},
    {"minimum", is_number, "a number"},
    {"maximum", is_number, "a number"},
    {"exclusiveMinimum", is_bound, "a number"},
    {"exclusiveMaximum", is_bound, "a number"},
    {"multipleOf", is_positive, "a number above 0"},
    {"enum", is_array, "an array"},
    {"const", is_anything, ""},
    /* The last N_COMBINING bring in other subschemas. */
    {"$ref", is_string, "a string"},
    {"anyOf", are_branches, "a non-empty array of schemas"},
    {"oneOf", are_branches, "a non-empty array of schemas"},
    {"allOf", are_branches, "a non-empty array of schemas"},
    {"not", is_schema, "a schema"},
};

/* They rule out no value. */
static const char *const annotations[] = {
    "title",     "description",      "default",          "examples",     "example",
    "$defs",     "definitions",      "$schema",          "$id",          "id",
    "$anchor",   "$comment",         "deprecated",       "readOnly",     "writeOnly",
    "nullable",  "contentMediaType", "discriminator",    "externalDocs", "markdownDescription",
    "enumNames", "enumDescriptions", "propertyOrdering",
};

static void check_keyword(pd_work *work, const char *name, const json_t *value) {
    pd_work_spend(work, 30 + 4 * (json_array_size(value) + json_object_size(value)));
    for (size_t i = 0; i < PD_COUNT(enforced); i++) {
        if (strcmp(name, enforced[i].name) != 0) continue;
        if (!enforced[i].is_valid(value))
            pd_work_fail(work, PD_INVALID, "\"%s\" must be %s", name, enforced[i].expected);
        return;
    }
    for (size_t i = 0; i < PD_COUNT(annotations); i++)
        if (strcmp(name, annotations[i]) == 0) return;
    if (strncmp(name, "x-", 2) != 0)
        pd_work_fail(work, PD_UNSUPPORTED, "the keyword \"%.*s\" is not supported", PD_QUOTED(pd_str_of(name)));
}

void pd_schema_check_keywords(pd_work *work, const json_t *schema) {
    const char *name;
    json_t *value;
    work->place = schema;
    if (!is_schema(schema)) pd_work_fail(work, PD_INVALID, "a schema must be an object, true or false");
    json_object_foreach((json_t *)schema, name, value) check_keyword(work, name, value);
    const json_t *negated = json_object_get(schema, "not");
    if (json_object_size(negated))
        pd_work_fail(work, PD_UNSUPPORTED, "the keyword \"not\" is not supported, except as {}");
}

bool pd_schema_has_plain_keywords(pd_work *work, const json_t *schema) {
    for (size_t i = 0; i < PD_COUNT(enforced) - N_COMBINING; i++) {
        pd_work_spend(work, 6);
        if (json_object_get(schema, enforced[i].name)) return true;
    }
    return false;
}
