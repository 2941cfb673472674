#include "server/generation/escape.h"

#include "server/generation/client_json.h"

/* The first failure stays in `status`, and all that is copied after it is NULL. */
typedef struct {
    const pd_tokenizer *tokenizer;
    pd_buf text;
    pd_status status;
    pd_error *err;
} copier;

static json_t *copy(copier *c, json_t *value);

static void require_memory(copier *c, bool got_it) {
    if (!got_it && c->status == PD_OK) c->status = pd_fail_no_memory(c->err);
}

/* Valid until the next call. */
static pd_str escape(copier *c, pd_str text) {
    pd_buf_truncate(&c->text, 0);
    if (c->status == PD_OK) c->status = pd_tokenizer_escape(c->tokenizer, text, &c->text, c->err);
    return pd_buf_str(&c->text);
}

static json_t *copy_string(copier *c, json_t *string) {
    pd_str text = escape(c, pd_json_text(string));
    return text.size == json_string_length(string) ? json_incref(string) : json_stringn_nocheck(text.data, text.size);
}

static json_t *copy_array(copier *c, json_t *array) {
    json_t *out = json_array();
    for (size_t i = 0; i < json_array_size(array) && c->status == PD_OK; i++)
        require_memory(c, json_array_append_new(out, copy(c, json_array_get(array, i))) == 0);
    return out;
}

static json_t *copy_object(copier *c, json_t *object) {
    json_t *out = json_object();
    for (void *at = json_object_iter(object); at && c->status == PD_OK; at = json_object_iter_next(object, at)) {
        json_t *member = copy(c, json_object_iter_value(at));
        pd_str key = escape(c, (pd_str){json_object_iter_key(at), json_object_iter_key_len(at)});
        require_memory(c, json_object_setn_new_nocheck(out, key.data, key.size, member) == 0);
    }
    return out;
}

static json_t *copy(copier *c, json_t *value) {
    if (!value || c->status != PD_OK) return NULL;
    json_t *out = json_is_string(value)   ? copy_string(c, value)
                  : json_is_array(value)  ? copy_array(c, value)
                  : json_is_object(value) ? copy_object(c, value)
                                          : json_incref(value);
    require_memory(c, out != NULL);
    return out;
}

pd_status pd_gen_render_escaped(const pd_chat_template *chat, const pd_tokenizer *tokenizer, pd_chat_input input,
                                pd_buf *out, pd_error *err) {
    copier c = {.tokenizer = tokenizer, .err = err};
    json_t *messages = copy(&c, (json_t *)input.messages);
    json_t *tools = copy(&c, (json_t *)input.tools);
    json_t *kwargs = copy(&c, (json_t *)input.kwargs);
    pd_buf_free(&c.text);
    input.messages = messages;
    input.tools = tools;
    input.kwargs = kwargs;
    if (c.status == PD_OK) c.status = pd_chat_template_render(chat, &input, out, err);
    json_decref(messages);
    json_decref(tools);
    json_decref(kwargs);
    return c.status;
}
