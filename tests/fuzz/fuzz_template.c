/* A chat template, a JSON object with what it is given, and a tokenizer_config.json, which may hold the template. */
#include "base/utf8.h"
#include "tests/fuzz/fuzz.h"
#include "text/chat_template.h"

static const char usual_request[] =
    "{\"messages\": [{\"role\": \"user\", \"content\": \" Caf\\u00e9 au lait\\n\"}],"
    " \"kwargs\": {\"n\": 3, \"x\": -1.5, \"s\": \"a,b c\", \"l\": [2, 1, 2], \"d\": {\"k\": null, \"j\": true}}}";

static void render(const pd_chat_template *chat, const json_t *request) {
    pd_chat_input input = {.messages = json_object_get(request, "messages"),
                           .tools = json_object_get(request, "tools"),
                           .kwargs = json_object_get(request, "kwargs"),
                           .continue_final_message = json_object_get(request, "continue") != NULL};
    input.add_generation_prompt = !input.continue_final_message;
    if (!json_is_array(input.messages) || (input.tools && !json_is_array(input.tools)) ||
        (input.kwargs && !json_is_object(input.kwargs)))
        return;
    pd_buf prompt = {0};
    pd_error err = {0};
    if (fuzz_accepted(pd_chat_template_render(chat, &input, &prompt, &err), &err)) {
        PD_ASSERT(pd_utf8_valid(pd_buf_str(&prompt)));
        pd_reply_starts_in_reasoning(pd_chat_template_reply_format(chat), pd_buf_str(&prompt));
    }
    pd_buf_free(&prompt);
}

void fuzz_one(pd_str input) {
    fuzz_put_file("chat_template.jinja", fuzz_next_part(&input));
    pd_str text = fuzz_next_part(&input);
    fuzz_put_file("tokenizer_config.json", fuzz_next_part(&input));
    pd_chat_template *chat = NULL;
    pd_error err = {0};
    if (!fuzz_accepted(pd_chat_template_load(fuzz_folder(), NULL, &chat, &err), &err)) return;
    json_t *request = json_loadb(text.data, text.size, JSON_ALLOW_NUL, NULL);
    if (!request) request = json_loads(usual_request, 0, NULL);
    render(chat, request);
    json_decref(request);
    pd_chat_template_free(chat);
}
