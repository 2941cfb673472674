#include "text/chat_template.h"

#include "base/math.h"
#include "text/chat_template_files.h"
#include "text/jinja/jinja.h"

#include <stdlib.h>
#include <string.h>

struct pd_chat_template {
    pd_jinja *standard;
    pd_jinja *for_tools; /* NULL unless the model has a second template, named tool_use */
    pd_jinja *to_json;
    json_t *defaults; /* variables that a request may replace: the special tokens, and the operator's */
    bool wants_parts;
};

static pd_status compile(const pd_template_file *file, pd_jinja **out, pd_error *err) {
    pd_status status = pd_jinja_compile(pd_buf_str(&file->text), out, err);
    if (status != PD_OK) pd_error_prefix(err, "%s", file->origin);
    return status;
}

static pd_status compile_all(pd_chat_template *chat, const pd_template_files *files, pd_error *err) {
    PD_TRY(compile(&files->standard, &chat->standard, err));
    if (files->for_tools.is_present) PD_TRY(compile(&files->for_tools, &chat->for_tools, err));
    PD_TRY(pd_jinja_compile(pd_str_of("{{ arguments | tojson }}"), &chat->to_json, err));
    return pd_jinja_loops_over_content(chat->standard, &chat->wants_parts, err);
}

static pd_status create(const pd_template_files *files, pd_chat_template **out, pd_error *err) {
    pd_chat_template *chat = calloc(1, sizeof *chat);
    if (!chat) return pd_fail_no_memory(err);
    chat->defaults = json_incref(files->special_tokens);
    pd_status status = compile_all(chat, files, err);
    if (status == PD_OK)
        *out = chat;
    else
        pd_chat_template_free(chat);
    return status;
}

pd_status pd_chat_template_load(const char *model_dir, const char *override, pd_chat_template **out, pd_error *err) {
    pd_template_files files = {0};
    pd_status status = pd_template_files_read(model_dir, override, &files, err);
    if (status == PD_OK) status = create(&files, out, err);
    pd_template_files_free(&files);
    return status;
}

pd_status pd_chat_template_new(pd_str source, pd_chat_template **out, pd_error *err) {
    pd_template_files files = {.standard = {.origin = "chat template", .is_present = true}};
    pd_buf_append(&files.standard.text, source.data, source.size);
    pd_status status = files.standard.text.failed ? pd_fail_no_memory(err) : create(&files, out, err);
    pd_template_files_free(&files);
    return status;
}

void pd_chat_template_free(pd_chat_template *chat) {
    if (!chat) return;
    pd_jinja_free(chat->standard);
    pd_jinja_free(chat->for_tools);
    pd_jinja_free(chat->to_json);
    json_decref(chat->defaults);
    free(chat);
}

pd_status pd_chat_template_add_defaults(pd_chat_template *chat, json_t *variables, pd_error *err) {
    if (!chat->defaults) chat->defaults = json_object();
    return json_object_update(chat->defaults, variables) == 0 ? PD_OK : pd_fail_no_memory(err);
}

/* Later entries win. transformers always defines tools and documents, and a request's kwargs cannot replace the
 * conversation. NULL if memory runs out. */
static json_t *make_variables(const pd_chat_template *chat, const pd_chat_input *input, const json_t *messages) {
    json_t *variables = json_pack("{snsn}", "tools", "documents");
    bool failed = !variables || (chat->defaults && json_object_update(variables, chat->defaults)) ||
                  (input->kwargs && json_object_update(variables, (json_t *)input->kwargs)) ||
                  (input->tools && json_object_set(variables, "tools", (json_t *)input->tools)) ||
                  json_object_set(variables, "messages", (json_t *)messages) ||
                  json_object_set(variables, "add_generation_prompt", json_boolean(input->add_generation_prompt));
    if (!failed) return variables;
    json_decref(variables);
    return NULL;
}

static pd_status render_messages(const pd_chat_template *chat, const pd_chat_input *input, const json_t *messages,
                                 pd_buf *out, pd_jinja_cause *cause, pd_error *err) {
    json_t *variables = make_variables(chat, input, messages);
    if (!variables) return pd_fail_no_memory(err);
    pd_status status =
        pd_jinja_render(input->tools && chat->for_tools ? chat->for_tools : chat->standard, variables, out, cause, err);
    json_decref(variables);
    if (status == PD_INVALID && *cause != PD_JINJA_RAISED) pd_error_prefix(err, "chat template");
    return status;
}

/* Gives a call's function its arguments in another form. Returns whether it did. */
typedef bool argument_rewriter(const pd_chat_template *chat, json_t *function);

static bool turn_object_into_string(const pd_chat_template *chat, json_t *function) {
    pd_buf text = {0};
    bool changed = json_is_object(json_object_get(function, "arguments")) &&
                   pd_jinja_render(chat->to_json, function, &text, NULL, NULL) == PD_OK &&
                   json_object_set_new(function, "arguments", json_stringn(text.data, text.size)) == 0;
    pd_buf_free(&text);
    return changed;
}

/* Arguments are left as a string only if they are broken, as after a reply that was cut short. */
static bool drop_broken_arguments(const pd_chat_template *chat, json_t *function) {
    (void)chat;
    return json_is_string(json_object_get(function, "arguments")) &&
           json_object_set_new(function, "arguments", json_object()) == 0;
}

static bool rewrite_arguments(const pd_chat_template *chat, json_t *messages, argument_rewriter *rewrite) {
    bool changed = false;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *calls = json_object_get(json_array_get(messages, i), "tool_calls");
        for (size_t k = 0; k < json_array_size(calls); k++)
            changed |= rewrite(chat, json_object_get(json_array_get(calls, k), "function"));
    }
    return changed;
}

/* Most templates take a call's arguments in any form, some only as a string and some only as an object. Only trying
 * tells them apart. */
static pd_status render_either_way(const pd_chat_template *chat, const pd_chat_input *input, const json_t *messages,
                                   pd_buf *out, pd_error *err) {
    static argument_rewriter *const rewriters[] = {turn_object_into_string, drop_broken_arguments};
    pd_jinja_cause cause = PD_JINJA_FAULT;
    pd_status status = render_messages(chat, input, messages, out, &cause, err);
    if (status != PD_INVALID || cause != PD_JINJA_FAULT) return status;
    for (size_t i = 0; i < PD_COUNT(rewriters) && status != PD_OK; i++) {
        json_t *copy = json_deep_copy(messages);
        if (rewrite_arguments(chat, copy, rewriters[i]) &&
            render_messages(chat, input, copy, out, &cause, NULL) == PD_OK)
            status = PD_OK;
        json_decref(copy);
    }
    return status;
}

/* To continue a message, transformers appends this to it and cuts the prompt there. The space at the end shows whether
 * the template trims. */
static const char MARK[] = "CONTINUE_FINAL_MESSAGE_TAG ";

/* The content of the last message, or its last part that has text. NULL if there is none. */
static json_t *final_text(const json_t *messages) {
    json_t *text = json_object_get(json_array_get(messages, json_array_size(messages) - 1), "content");
    const json_t *parts = text;
    for (size_t i = json_array_size(parts); i-- > 0 && !json_is_string(text);)
        text = json_object_get(json_array_get(parts, i), "text");
    return json_is_string(text) ? text : NULL;
}

/* NULL if memory runs out. */
static json_t *copy_with_mark(const json_t *messages, pd_str text) {
    pd_buf marked = {0};
    pd_buf_append(&marked, text.data, text.size);
    pd_buf_puts(&marked, MARK);
    json_t *copy = json_deep_copy(messages);
    if (marked.failed || json_string_setn_nocheck(final_text(copy), marked.data, marked.size)) {
        json_decref(copy);
        copy = NULL;
    }
    pd_buf_free(&marked);
    return copy;
}

static pd_status cut_at_mark(pd_buf *out, size_t start, pd_str text, pd_error *err) {
    const size_t size = sizeof MARK - 2;
    pd_str prompt = {pd_buf_str(out).data + start, out->size - start};
    const char *mark = NULL, *end = prompt.data + prompt.size;
    for (const char *at = prompt.data; (at = memmem(at, (size_t)(end - at), MARK, size)); at += size) mark = at;
    text = pd_jinja_trim(text);
    if (!mark || !memmem(prompt.data, prompt.size, text.data, text.size)) {
        pd_buf_truncate(out, start);
        return pd_fail(err, PD_INVALID,
                       "continue_final_message is set, but the chat template changes the last message");
    }
    pd_str kept = {prompt.data, (size_t)(mark - prompt.data)};
    if (mark[size] != ' ') kept = pd_jinja_trim(kept);
    pd_buf_truncate(out, (size_t)(kept.data + kept.size - out->data));
    return PD_OK;
}

static pd_status render_unfinished(const pd_chat_template *chat, const pd_chat_input *input, pd_buf *out,
                                   pd_error *err) {
    const json_t *last = final_text(input->messages);
    if (!last) return pd_fail(err, PD_INVALID, "continue_final_message is set, but the last message has no text");
    pd_str text = {json_string_value(last), json_string_length(last)};
    json_t *messages = copy_with_mark(input->messages, text);
    if (!messages) return pd_fail_no_memory(err);
    size_t start = out->size;
    pd_status status = render_either_way(chat, input, messages, out, err);
    json_decref(messages);
    return status == PD_OK ? cut_at_mark(out, start, text, err) : status;
}

pd_status pd_chat_template_render(const pd_chat_template *chat, const pd_chat_input *input, pd_buf *out,
                                  pd_error *err) {
    if (!json_is_array(input->messages)) return pd_fail(err, PD_INVALID, "messages must be an array");
    if (input->kwargs && !json_is_object(input->kwargs))
        return pd_fail(err, PD_INVALID, "chat_template_kwargs must be an object");
    if (!input->continue_final_message) return render_either_way(chat, input, input->messages, out, err);
    if (input->add_generation_prompt)
        return pd_fail(err, PD_INVALID, "continue_final_message and add_generation_prompt cannot both be set");
    return render_unfinished(chat, input, out, err);
}

bool pd_chat_template_wants_parts(const pd_chat_template *chat) { return chat->wants_parts; }
pd_str pd_chat_template_source(const pd_chat_template *chat) { return pd_jinja_source(chat->standard); }

static bool shows(const pd_jinja *jinja, const char *text) {
    pd_str source = pd_jinja_source(jinja);
    return memmem(source.data, source.size, text, strlen(text)) != NULL;
}

/* Quotes are escaped or not according to those around them. */
static bool shows_key(const pd_jinja *jinja, const char *plain, const char *escaped) {
    return shows(jinja, plain) || shows(jinja, escaped);
}

pd_reply_format pd_chat_template_reply_format(const pd_chat_template *chat) {
    const pd_jinja *tools = chat->for_tools ? chat->for_tools : chat->standard;
    pd_reply_format format = {.reasoning = shows(chat->standard, "</think>") || shows(chat->standard, "<think>")
                                               ? PD_REASONING_THINK_TAGS
                                               : PD_REASONING_NONE};
    /* Some models put XML inside the same tags. */
    bool has_json_calls = shows_key(tools, "\"arguments\":", "\\\"arguments\\\":") && !shows(tools, "<function=") &&
                          !shows(tools, "<arg_key>");
    if (shows(tools, "<tool_call>") && has_json_calls)
        format.tools = PD_TOOLS_HERMES;
    else if (shows(tools, "ipython") && shows_key(tools, "\"parameters\":", "\\\"parameters\\\":"))
        format.tools = PD_TOOLS_LLAMA3_JSON;
    return format;
}
