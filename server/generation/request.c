#include "server/generation/request.h"

#include "base/utf8.h"

#include <string.h>

enum { MAX_QUOTED_BYTES = 80 };

static void *add_zeroed(pd_buf *array, size_t size) {
    void *item = pd_buf_extend(array, size);
    return item ? memset(item, 0, size) : NULL;
}

pd_gen_prompt *pd_gen_request_add_prompt(pd_gen_request *request) {
    return add_zeroed(&request->prompts, sizeof(pd_gen_prompt));
}

pd_buf *pd_gen_request_add_stop(pd_gen_request *request) { return add_zeroed(&request->stops, sizeof(pd_buf)); }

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
    request->messages = request->tools = request->chat_template_kwargs = NULL;
}

void pd_gen_request_free(pd_gen_request *request) {
    pd_gen_request_free_input(request);
    for (size_t i = 0; i < PD_N_ITEMS(request->stops, pd_buf); i++) pd_buf_free(&PD_ITEMS(request->stops, pd_buf)[i]);
    pd_buf_free(&request->stops);
    pd_buf_free(&request->model);
    pd_buf_free(&request->cache_salt);
    pd_buf_free(&request->logit_bias);
    pd_buf_free(&request->stop_token_ids);
    *request = (pd_gen_request){0};
}

int pd_gen_quoted_size(pd_str text) {
    if (text.size > MAX_QUOTED_BYTES) text.size = MAX_QUOTED_BYTES;
    return (int)pd_utf8_valid_prefix(text);
}
