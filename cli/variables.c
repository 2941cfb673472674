#include "cli/variables.h"

#include "base/json_reader.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

pd_variable pd_variable_of(const pd_flag *flag) {
    pd_variable variable = {{0}};
    if (flag->variable)
        snprintf(variable.name, sizeof variable.name, "%s", flag->variable);
    else if (!pd_flag_is_operand(flag))
        snprintf(variable.name, sizeof variable.name, "PAGED_%s", flag->name);
    for (char *at = variable.name; *at; at++) *at = (char)(*at == '-' ? '_' : toupper((unsigned char)*at));
    return variable;
}

/* A Service named "paged" gives each pod of its namespace PAGED_PORT=tcp://ADDRESS:PORT, as a Docker link does. Its
 * other variables are no flag's. */
static bool is_service_link(const char *name, const char *text) {
    return strcmp(name, "PAGED_PORT") == 0 && strncmp(text, "tcp://", strlen("tcp://")) == 0;
}

const char *pd_variable_read(const pd_variable *variable) {
    const char *text = *variable->name ? getenv(variable->name) : NULL;
    return text && *text && !is_service_link(variable->name, text) ? text : NULL;
}

static bool is_list_of_strings(const json_t *value) {
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!json_is_string(json_array_get(value, i))) return false;
    return json_is_array(value);
}

/* The strings follow the pointers. Decoding makes none longer than it was in `text` with its quotes. */
static pd_status copy_strings(const json_t *array, const char *text, pd_text_list *list, pd_error *err) {
    size_t count = json_array_size(array);
    const char **items = malloc(count * sizeof *items + strlen(text) + 1);
    if (!items) return pd_fail_no_memory(err);
    char *room = (char *)(items + count);
    for (size_t i = 0; i < count; i++) {
        items[i] = room;
        room = stpcpy(room, json_string_value(json_array_get(array, i))) + 1;
    }
    *list = (pd_text_list){items, count};
    return PD_OK;
}

pd_status pd_text_list_from_json(const char *text, pd_text_list *list, pd_error *err) {
    json_t *array = NULL;
    if (*text == '[' && pd_json_read(pd_str_of(text), 0, &array, NULL) == PD_NO_MEMORY) return pd_fail_no_memory(err);
    pd_status status = is_list_of_strings(array) ? copy_strings(array, text, list, err)
                                                 : pd_fail(err, PD_INVALID, "not a JSON list of strings");
    json_decref(array);
    return status;
}
