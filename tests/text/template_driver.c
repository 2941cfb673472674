/* Renders templates and parses replies for the Python tests: one JSON request a line in, one JSON answer a line out.
 *
 *   {"template", "variables"}                                  -> {"text"} or {"error"}
 *   {"folder" and/or "template", "messages", "tools", ...}     -> the same, and what was inferred from the template
 *   {"reply", "tool_parser", "reasoning_parser", "prompt"}     -> {"events": [[kind, text], ...]} */
#include "base/json_writer.h"
#include "text/chat_template.h"
#include "text/jinja/jinja.h"

#include <stdio.h>
#include <stdlib.h>

static const char *string_at(const json_t *request, const char *key) {
    return json_string_value(json_object_get(request, key));
}

static pd_str text_at(const json_t *request, const char *key) {
    return (pd_str){string_at(request, key), json_string_length(json_object_get(request, key))};
}

static pd_status render_bare(const json_t *request, pd_buf *text, pd_error *err) {
    pd_jinja *jinja;
    PD_TRY(pd_jinja_compile(text_at(request, "template"), &jinja, err));
    pd_status status = pd_jinja_render(jinja, json_object_get(request, "variables"), text, NULL, err);
    pd_jinja_free(jinja);
    return status;
}

static pd_status render_chat(const json_t *request, pd_json *answer, pd_buf *text, pd_error *err) {
    pd_chat_template *chat;
    PD_TRY(pd_chat_template_load(string_at(request, "folder"), string_at(request, "template"), &chat, err));
    pd_reply_format format = pd_chat_template_reply_format(chat);
    pd_json_string(pd_json_key(answer, "tool_parser"), pd_tool_format_name(format.tools));
    pd_json_string(pd_json_key(answer, "reasoning_parser"), pd_reasoning_format_name(format.reasoning));
    pd_json_bool(pd_json_key(answer, "wants_parts"), pd_chat_template_wants_parts(chat));
    pd_chat_input input = {
        .messages = json_object_get(request, "messages"),
        .tools = json_object_get(request, "tools"),
        .kwargs = json_object_get(request, "kwargs"),
        .add_generation_prompt = json_is_true(json_object_get(request, "add_generation_prompt")),
        .continue_final_message = json_is_true(json_object_get(request, "continue_final_message")),
    };
    pd_status status = pd_chat_template_render(chat, &input, text, err);
    pd_chat_template_free(chat);
    return status;
}

static pd_status parse_reply(const json_t *request, pd_json *answer, pd_error *err) {
    static const char *const KINDS[] = {"reasoning", "content", "name", "arguments"};
    pd_reply_format format;
    PD_TRY(pd_tool_format_parse(string_at(request, "tool_parser"), &format.tools, err));
    PD_TRY(pd_reasoning_format_parse(string_at(request, "reasoning_parser"), &format.reasoning, err));
    pd_reply_parser *parser =
        pd_reply_parser_new(format, pd_reply_starts_in_reasoning(format, text_at(request, "prompt")));
    const pd_reply_event *events;
    size_t n_events;
    PD_ASSERT(parser && pd_reply_parser_feed(parser, text_at(request, "reply"), true, &events, &n_events) == PD_OK);
    pd_json_begin_array(pd_json_key(answer, "events"));
    for (size_t i = 0; i < n_events; i++) {
        pd_json_begin_array(answer);
        pd_json_string(answer, KINDS[events[i].kind]);
        pd_json_str(answer, events[i].text);
        pd_json_end_array(answer);
    }
    pd_json_end_array(answer);
    pd_reply_parser_free(parser);
    return PD_OK;
}

static void respond(const json_t *request) {
    pd_buf line = {0}, text = {0};
    pd_json answer = {.out = &line};
    pd_error err;
    pd_json_begin_object(&answer);
    pd_status status = json_object_get(request, "reply")       ? parse_reply(request, &answer, &err)
                       : json_object_get(request, "variables") ? render_bare(request, &text, &err)
                                                               : render_chat(request, &answer, &text, &err);
    if (status == PD_OK)
        pd_json_str(pd_json_key(&answer, "text"), pd_buf_str(&text));
    else
        pd_json_string(pd_json_key(&answer, "error"), err.message);
    pd_json_bool(pd_json_key(&answer, "not_found"), status == PD_NOT_FOUND);
    pd_json_end_object(&answer);
    puts(pd_buf_str(&line).data);
    fflush(stdout);
    pd_buf_free(&line);
    pd_buf_free(&text);
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        json_t *request = json_loadb(line, (size_t)size, JSON_ALLOW_NUL, NULL);
        PD_ASSERT(request);
        respond(request);
        json_decref(request);
    }
    free(line);
    return 0;
}
