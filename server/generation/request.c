#include "server/generation/request.h"

#include <string.h>

static void *add_zeroed(pd_buf *array, size_t size) {
    void *item = pd_buf_extend(array, size);
    return item ? memset(item, 0, size) : NULL;
}

pd_gen_prompt *pd_gen_request_add_prompt(pd_gen_request *request) {
    return add_zeroed(&request->prompts, sizeof(pd_gen_prompt));
}

pd_buf *pd_gen_request_add_stop(pd_gen_request *request) { return add_zeroed(&request->stops, sizeof(pd_buf)); }

pd_status pd_gen_request_constrain(pd_gen_request *request, pd_content_kind kind, const char *field, json_t *value,
                                   pd_error *err) {
    pd_content_spec *content = &request->content;
    if (!value) return pd_fail_no_memory(err);
    if (content->value) {
        json_decref(value);
        return pd_fail(err, PD_INVALID, "%s cannot be combined with %s", field, content->field);
    }
    content->kind = kind;
    content->field = field;
    content->value = value;
    return PD_OK;
}

pd_status pd_gen_request_constrain_to_schema(pd_gen_request *request, const char *field, pd_str text, pd_error *err) {
    json_t *schema;
    pd_status status = pd_gen_parse_json(text, &schema, err);
    if (status == PD_OK) return pd_gen_request_constrain(request, PD_CONTENT_SCHEMA, field, schema, err);
    pd_error_prefix(err, "%s", field);
    return status;
}

pd_status pd_gen_request_constrain_to_object(pd_gen_request *request, const char *field, pd_error *err) {
    return pd_gen_request_constrain(request, PD_CONTENT_SCHEMA, field, json_pack("{s:s}", "type", "object"), err);
}

pd_status pd_gen_request_choose_tools(pd_gen_request *request, pd_str choice, pd_error *err) {
    static const char *const names[] = {
        [PD_GEN_TOOL_AUTO] = "auto", [PD_GEN_TOOL_NONE] = "none", [PD_GEN_TOOL_REQUIRED] = "required"};
    for (pd_gen_tool_choice i = 0; i < PD_GEN_TOOL_NAMED; i++) {
        request->tool_choice = i;
        if (pd_str_is(choice, names[i])) return PD_OK;
    }
    return pd_fail(err, PD_INVALID, "tool_choice must be \"auto\", \"none\" or \"required\", or name a tool");
}

pd_status pd_gen_request_name_tool(pd_gen_request *request, pd_str name, pd_error *err) {
    request->tool_choice = PD_GEN_TOOL_NAMED;
    pd_buf_append(&request->tool_name, name.data, name.size);
    return request->tool_name.failed ? pd_fail_no_memory(err) : PD_OK;
}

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
    json_decref(request->content.value);
    request->messages = request->tools = request->chat_template_kwargs = request->content.value = NULL;
}

void pd_gen_request_free(pd_gen_request *request) {
    pd_gen_request_free_input(request);
    for (size_t i = 0; i < PD_N_ITEMS(request->stops, pd_buf); i++) pd_buf_free(&PD_ITEMS(request->stops, pd_buf)[i]);
    pd_buf_free(&request->stops);
    pd_buf_free(&request->model);
    pd_buf_free(&request->tool_name);
    pd_buf_free(&request->cache_salt);
    pd_buf_free(&request->logit_bias);
    pd_buf_free(&request->stop_token_ids);
    *request = (pd_gen_request){0};
}
