#include "client/request.h"

#include "base/math.h"

#include <stdlib.h>
#include <string.h>

/* The struct as the first release had it. */
#define MIN_REQUEST_SIZE (offsetof(pd_client_request, chat_template_kwargs) + sizeof(const char *))

/* Reads a struct that may be shorter than ours, or longer as long as it sets nothing that we do not know. */
static pd_status read_request(const pd_client_request *given, pd_client_request *request, pd_error *err) {
    if (given->struct_size < MIN_REQUEST_SIZE)
        return pd_fail(err, PD_INVALID, "set the request's struct_size to sizeof(pd_client_request)");
    for (size_t i = sizeof *request; i < given->struct_size; i++)
        if (((const char *)given)[i]) return pd_fail(err, PD_INVALID, "the request needs a newer client library");
    memcpy(request, given, PD_MIN(given->struct_size, sizeof *request));
    return PD_OK;
}

static pd_str text_of(const char *text) { return text ? pd_str_of(text) : (pd_str){0}; }

static pd_status convert_lists(const pd_client_request *request, paged_v1_GenerateRequest *message, pd_error *err) {
    paged_v1_Message *messages = calloc(request->n_messages + 1, sizeof *messages);
    pd_str *stop = calloc(request->n_stop + 1, sizeof *stop);
    pd_str *choice = calloc(request->n_choice + 1, sizeof *choice);
    message->messages.items = messages;
    message->messages.count = request->n_messages;
    message->stop.items = stop;
    message->stop.count = request->n_stop;
    message->choice.items = choice;
    message->choice.count = request->n_choice;
    if (!messages || !stop || !choice) return pd_fail_no_memory(err);
    for (size_t i = 0; i < request->n_messages; i++) {
        messages[i].role = text_of(request->messages[i].role);
        messages[i].content = text_of(request->messages[i].content);
    }
    for (size_t i = 0; i < request->n_stop; i++) stop[i] = text_of(request->stop[i]);
    for (size_t i = 0; i < request->n_choice; i++) choice[i] = text_of(request->choice[i]);
    return PD_OK;
}

#define OPTIONAL(field, type) .has_##field = request.field.given, .field = (type)request.field.value

pd_status pd_client_request_convert(const pd_client_request *given, paged_v1_GenerateRequest *message, pd_error *err) {
    *message = (paged_v1_GenerateRequest){0};
    pd_client_request request = {0};
    PD_TRY(read_request(given, &request, err));
    if (request.top_k.value < INT32_MIN || request.top_k.value > INT32_MAX)
        return pd_fail(err, PD_INVALID, "top_k must fit in 32 bits");
    *message = (paged_v1_GenerateRequest){
        .prompt = text_of(request.prompt),
        .prompt_token_ids = {request.prompt_token_ids, request.n_prompt_token_ids},
        .has_max_tokens = request.max_tokens != 0,
        .max_tokens = request.max_tokens,
        .min_tokens = request.min_tokens,
        .has_n = request.n != 0,
        .n = request.n,
        .ignore_eos = request.ignore_eos,
        .stop_token_ids = {request.stop_token_ids, request.n_stop_token_ids},
        OPTIONAL(temperature, float),
        OPTIONAL(top_p, float),
        OPTIONAL(min_p, float),
        OPTIONAL(presence_penalty, float),
        OPTIONAL(frequency_penalty, float),
        OPTIONAL(repetition_penalty, float),
        OPTIONAL(top_k, int32_t),
        OPTIONAL(seed, int64_t),
        .priority = request.priority,
        .model = text_of(request.model),
        .cache_salt = text_of(request.cache_salt),
        .chat_template_kwargs = text_of(request.chat_template_kwargs),
        .json_schema = text_of(request.json_schema),
        .json_object = request.json_object,
        .regex = text_of(request.regex),
    };
    return convert_lists(&request, message, err);
}

void pd_client_request_release(paged_v1_GenerateRequest *message) {
    free((void *)message->messages.items);
    free((void *)message->stop.items);
    free((void *)message->choice.items);
}
