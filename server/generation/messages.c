#include "server/generation/messages.h"

#include "server/generation/escape.h"

#include <string.h>

enum { MAX_ROLE_BYTES = 32 };

/* Takes over `value`, which is NULL if making it ran out of memory. */
static pd_status set_new(json_t *object, const char *key, json_t *value, pd_error *err) {
    return json_object_set_new(object, key, value) == 0 ? PD_OK : pd_fail_no_memory(err);
}

/* Clients send back whole replies, "tool_calls": null included, and templates ask only whether a key is there. */
static void drop_nulls(json_t *object) {
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(object, next, key, value) {
        if (json_is_null(value)) json_object_del(object, key);
    }
}

static bool template_quotes(const pd_chat_template *chat, pd_str word) {
    pd_str source = pd_chat_template_source(chat);
    if (!word.size || word.size > MAX_ROLE_BYTES) return false;
    char quoted[MAX_ROLE_BYTES + 2];
    memcpy(quoted + 1, word.data, word.size);
    for (const char *quote = "'\""; *quote; quote++) {
        quoted[0] = quoted[word.size + 1] = *quote;
        if (memmem(source.data, source.size, quoted, word.size + 2)) return true;
    }
    return false;
}

static bool is_one_of(pd_str text, const char *const *words) {
    while (*words && !pd_str_is(text, *words)) words++;
    return *words != NULL;
}

/* Many templates skip a message whose role they do not know, so a mistyped role is refused. */
static pd_status convert_role(const pd_chat_template *chat, json_t *message, pd_error *err) {
    static const char *const usual[] = {"system", "user", "assistant", "tool", "function", NULL};
    pd_str role = pd_json_text(json_object_get(message, "role"));
    if (is_one_of(role, usual) || template_quotes(chat, role)) return PD_OK;
    if (pd_str_is(role, "developer")) return set_new(message, "role", json_string("system"), err);
    return pd_fail(err, PD_INVALID, "role must be system, developer, user, assistant or tool, not \"%.*s\"",
                   PD_QUOTED(role));
}

static pd_status text_of_part(json_t *part, json_t **text, pd_error *err) {
    static const char *const text_types[] = {"text", "input_text", "output_text", NULL};
    *text = part;
    if (json_is_string(part)) return PD_OK;
    pd_str type = pd_json_text(json_object_get(part, "type"));
    if (!type.size) return pd_fail(err, PD_INVALID, "a content part must be an object with a type");
    const char *key = is_one_of(type, text_types) ? "text" : pd_str_is(type, "refusal") ? "refusal" : NULL;
    if (!key)
        return pd_fail(err, PD_UNSUPPORTED, "content parts of type \"%.*s\" are not supported, only text",
                       PD_QUOTED(type));
    *text = json_object_get(part, key);
    return json_is_string(*text) ? PD_OK : pd_fail(err, PD_INVALID, "a content part's %s must be a string", key);
}

static pd_status join_parts(json_t *content, pd_buf *out, pd_error *err) {
    for (size_t i = 0; i < json_array_size(content); i++) {
        json_t *text;
        PD_TRY(text_of_part(json_array_get(content, i), &text, err));
        if (i) pd_buf_putc(out, '\n');
        pd_buf_append(out, json_string_value(text), json_string_length(text));
    }
    return out->failed ? pd_fail_no_memory(err) : PD_OK;
}

static pd_status content_to_string(json_t *message, json_t *content, pd_error *err) {
    if (json_is_string(content)) return PD_OK;
    pd_buf joined = {0};
    pd_status status = join_parts(content, &joined, err);
    if (status == PD_OK) status = set_new(message, "content", json_stringn(pd_buf_str(&joined).data, joined.size), err);
    pd_buf_free(&joined);
    return status;
}

static pd_status content_to_parts(json_t *message, json_t *content, pd_error *err) {
    if (!json_is_array(content)) {
        content = content ? json_pack("[O]", content) : json_array();
        PD_TRY(set_new(message, "content", content, err));
    }
    for (size_t i = 0; i < json_array_size(content); i++) {
        json_t *text;
        PD_TRY(text_of_part(json_array_get(content, i), &text, err));
        if (json_array_set_new(content, i, json_pack("{s:s,s:O}", "type", "text", "text", text)) != 0)
            return pd_fail_no_memory(err);
    }
    return PD_OK;
}

static pd_status convert_content(const pd_chat_template *chat, json_t *message, pd_error *err) {
    static const char *const may_be_silent[] = {"assistant", "tool", "function", NULL};
    pd_str role = pd_json_text(json_object_get(message, "role"));
    json_t *content = json_object_get(message, "content");
    if (content ? !json_is_string(content) && !json_is_array(content) : !is_one_of(role, may_be_silent))
        return pd_fail(err, PD_INVALID, "content must be a string or an array of parts");
    /* Templates print a tool's result as it is, even those that loop over other content. */
    bool wants_parts = pd_chat_template_wants_parts(chat) && !pd_str_is(role, "tool");
    return wants_parts ? content_to_parts(message, content, err) : content_to_string(message, content, err);
}

/* Clients and templates know it by either name. */
static pd_status convert_reasoning(json_t *message, pd_error *err) {
    json_t *reasoning = json_object_get(message, "reasoning");
    if (!reasoning) reasoning = json_object_get(message, "reasoning_content");
    if (!reasoning) return PD_OK;
    if (!json_is_string(reasoning)) return pd_fail(err, PD_INVALID, "reasoning must be a string");
    PD_TRY(set_new(message, "reasoning", json_incref(reasoning), err));
    return set_new(message, "reasoning_content", json_incref(reasoning), err);
}

static pd_status convert_call(json_t *call, pd_error *err) {
    json_t *function = json_object_get(call, "function");
    if (!json_is_string(json_object_get(function, "name")))
        return pd_fail(err, PD_INVALID, "each of tool_calls needs a function with a name");
    json_t *arguments = pd_gen_json_member(function, "arguments");
    if (json_is_object(arguments)) return PD_OK;
    if (arguments && !json_is_string(arguments))
        return pd_fail(err, PD_INVALID, "a tool call's arguments must be a string or an object");
    if (!json_string_length(arguments)) return set_new(function, "arguments", json_object(), err);

    json_t *parsed;
    if (pd_gen_parse_json_exactly(pd_json_text(arguments), &parsed, NULL) == PD_NO_MEMORY)
        return pd_fail_no_memory(err);
    if (json_is_object(parsed)) return set_new(function, "arguments", parsed, err);
    /* A model writes broken arguments now and then, or is cut short. Its reply must still serve as history. */
    json_decref(parsed);
    return PD_OK;
}

static pd_status convert_calls(json_t *message, pd_error *err) {
    json_t *calls = json_object_get(message, "tool_calls");
    if (!calls) return PD_OK;
    if (!json_is_array(calls)) return pd_fail(err, PD_INVALID, "tool_calls must be an array");
    for (size_t i = 0; i < json_array_size(calls); i++) PD_TRY(convert_call(json_array_get(calls, i), err));
    if (!json_array_size(calls)) json_object_del(message, "tool_calls");
    return PD_OK;
}

static pd_status convert_message(const pd_chat_template *chat, json_t *message, pd_error *err) {
    if (!json_is_object(message)) return pd_fail(err, PD_INVALID, "a message must be an object");
    drop_nulls(message);
    if (json_object_get(message, "function_call"))
        return pd_fail(err, PD_UNSUPPORTED, "function_call is not supported: use tool_calls");
    PD_TRY(convert_role(chat, message, err));
    PD_TRY(convert_content(chat, message, err));
    PD_TRY(convert_reasoning(message, err));
    return convert_calls(message, err);
}

static pd_status check_tools(const json_t *tools, pd_error *err) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *type = pd_gen_json_member(tool, "type");
        pd_str type_name = pd_json_text(type);
        if (type && !pd_str_is(type_name, "function"))
            return pd_fail(err, PD_UNSUPPORTED, "tools[%zu]: the type \"%.*s\" is not supported, only \"function\"", i,
                           PD_QUOTED(type_name));
        pd_str name = pd_json_text(json_object_get(json_object_get(tool, "function"), "name"));
        if (!name.size || memchr(name.data, 0, name.size))
            return pd_fail(err, PD_INVALID, "tools[%zu] needs a function with a name", i);
        const json_t *strict = pd_gen_json_member(json_object_get(tool, "function"), "strict");
        if (strict && !json_is_boolean(strict))
            return pd_fail(err, PD_INVALID, "tools[%zu].function.strict must be true or false", i);
    }
    return PD_OK;
}

pd_status pd_gen_render_messages(const pd_generator_config *config, pd_gen_request *request, pd_buf *out,
                                 pd_error *err) {
    const pd_chat_template *chat = config->chat_template;
    for (size_t i = 0; i < json_array_size(request->messages); i++) {
        pd_status status = convert_message(chat, json_array_get(request->messages, i), err);
        if (status != PD_OK) {
            pd_error_prefix(err, "messages[%zu]", i);
            return status;
        }
    }
    PD_TRY(check_tools(request->tools, err));
    pd_chat_input input = {
        .messages = request->messages,
        .tools = json_array_size(request->tools) ? request->tools : NULL,
        .kwargs = request->chat_template_kwargs,
        .add_generation_prompt = pd_opt_bool_or(request->add_generation_prompt, !request->continue_final_message),
        .continue_final_message = request->continue_final_message,
    };
    if (config->escape_special_tokens) return pd_gen_render_escaped(chat, config->tokenizer, input, out, err);
    return pd_chat_template_render(chat, &input, out, err);
}

void pd_gen_append_open_reply(const pd_gen_request *request, pd_buf *out) {
    json_t *last = json_array_get(request->messages, json_array_size(request->messages) - 1);
    if (!pd_str_is(pd_json_text(json_object_get(last, "role")), "assistant")) return;
    json_t *content = json_object_get(last, "content");
    if (json_is_string(content))
        pd_buf_append(out, json_string_value(content), json_string_length(content));
    else
        (void)join_parts(content, out, NULL); /* the parts were checked, and `out` remembers a lack of memory */
}
