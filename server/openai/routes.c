/* The route table, and the routes that only describe the server. */
#include "server/openai/routes.h"

#include "base/math.h"
#include "server/openai/call.h"
#include "server/openai/replies.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const char model_prefix[] = "/v1/models/";

static void write_model(pd_json *json, const pd_generator *generator, pd_str name) {
    const pd_generator_config *config = pd_generator_get_config(generator);
    pd_json_begin_object(json);
    pd_json_str(pd_json_key(json, "id"), name);
    pd_json_string(pd_json_key(json, "object"), "model");
    pd_json_int(pd_json_key(json, "created"), time(NULL));
    pd_json_string(pd_json_key(json, "owned_by"), "paged");
    pd_json_string(pd_json_key(json, "root"), config->root);
    pd_json_null(pd_json_key(json, "parent"));
    pd_json_uint(pd_json_key(json, "max_model_len"), pd_generator_max_model_len(generator));
    pd_json_uint(pd_json_key(json, "vocab_size"), config->vocab_size);
    pd_json_end_object(json);
}

static void list_models(pd_generator *generator, pd_exchange *exchange) {
    const pd_generator_config *config = pd_generator_get_config(generator);
    pd_buf body = {0};
    pd_json json = {.out = &body};
    pd_json_begin_object(&json);
    pd_json_string(pd_json_key(&json, "object"), "list");
    pd_json_begin_array(pd_json_key(&json, "data"));
    for (size_t i = 0; i < config->n_names; i++) write_model(&json, generator, pd_str_of(config->names[i]));
    pd_json_end_array(&json);
    pd_json_end_object(&json);
    pd_oai_reply_json(exchange, &body);
}

/* Some clients escape the slash of "owner/name", and some do not. */
static void percent_decode(const char *text, pd_buf *out) {
    while (*text) {
        if (text[0] == '%' && isxdigit((unsigned char)text[1]) && isxdigit((unsigned char)text[2])) {
            pd_buf_putc(out, (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16));
            text += 3;
        } else {
            pd_buf_putc(out, *text++);
        }
    }
}

static void show_model(pd_generator *generator, pd_exchange *exchange) {
    pd_buf name = {0};
    percent_decode(pd_exchange_path(exchange).data + strlen(model_prefix), &name);
    pd_error error;
    if (!name.failed && pd_generator_check_model(generator, pd_buf_str(&name), &error) != PD_OK) {
        pd_oai_reply_error(exchange, &error);
    } else {
        pd_buf body = {.failed = name.failed};
        write_model(&(pd_json){.out = &body}, generator, pd_buf_str(&name));
        pd_oai_reply_json(exchange, &body);
    }
    pd_buf_free(&name);
}

static void write_special_token(pd_json *json, const char *key, const pd_tokenizer *tokenizer, int32_t id) {
    pd_json_key(json, key);
    if (id < 0)
        pd_json_null(json);
    else
        pd_json_str(json, pd_tokenizer_spelling(tokenizer, id));
}

static void show_tokenizer(pd_generator *generator, pd_exchange *exchange) {
    const pd_generator_config *config = pd_generator_get_config(generator);
    const pd_tokenizer *tokenizer = config->tokenizer;
    if (!tokenizer) {
        pd_oai_reply_error(exchange, &(pd_error){PD_UNSUPPORTED, "this model has no tokenizer"});
        return;
    }
    pd_buf body = {0};
    pd_json json = {.out = &body};
    pd_json_begin_object(&json);
    /* The transformers class that, like us, is driven by tokenizer.json alone. */
    pd_json_string(pd_json_key(&json, "tokenizer_class"), "PreTrainedTokenizerFast");
    write_special_token(&json, "bos_token", tokenizer, pd_tokenizer_bos(tokenizer));
    write_special_token(&json, "eos_token", tokenizer, pd_tokenizer_eos(tokenizer));
    pd_json_uint(pd_json_key(&json, "vocab_size"), pd_tokenizer_size(tokenizer));
    pd_json_uint(pd_json_key(&json, "model_max_length"), pd_generator_max_model_len(generator));
    if (config->chat_template)
        pd_json_str(pd_json_key(&json, "chat_template"), pd_chat_template_source(config->chat_template));
    pd_json_end_object(&json);
    pd_oai_reply_json(exchange, &body);
}

static void show_version(pd_generator *generator, pd_exchange *exchange) {
    (void)generator;
    pd_exchange_reply(exchange, 200, "application/json", pd_str_of("{\"version\":\"" PD_VERSION "\"}"));
}

static void show_metrics(pd_generator *generator, pd_exchange *exchange) {
    pd_buf body = {0};
    pd_generator_write_metrics(generator, &body);
    pd_oai_reply(exchange, "text/plain; version=0.0.4; charset=utf-8", &body);
}

/* Each has either `get` or `post`. */
static const struct route {
    const char *path; /* a prefix if it ends in a slash */
    void (*get)(pd_generator *generator, pd_exchange *exchange);
    void (*post)(pd_generator *generator, pd_exchange *exchange, pd_oai_route route);
    pd_oai_route kind;
} routes[] = {
    {"/v1/chat/completions", .post = pd_oai_complete, .kind = PD_OAI_CHAT},
    {"/v1/completions", .post = pd_oai_complete, .kind = PD_OAI_COMPLETION},
    {"/tokenize", .post = pd_oai_convert_tokens, .kind = PD_OAI_TOKENIZE},
    {"/detokenize", .post = pd_oai_convert_tokens, .kind = PD_OAI_DETOKENIZE},
    {"/metrics", .get = show_metrics},
    {"/v1/models", .get = list_models},
    {model_prefix, .get = show_model},
    {"/tokenizer_info", .get = show_tokenizer},
    {"/version", .get = show_version},
};

static const struct route *find_route(pd_str path) {
    if (path.size && path.data[path.size - 1] == '/') path.size--;
    for (size_t i = 0; i < PD_COUNT(routes); i++) {
        size_t size = strlen(routes[i].path);
        bool fits = routes[i].path[size - 1] == '/' ? path.size > size : path.size == size;
        if (fits && memcmp(path.data, routes[i].path, size) == 0) return &routes[i];
    }
    return NULL;
}

static void handle(void *generator, pd_exchange *exchange) {
    pd_str path = pd_exchange_path(exchange);
    const struct route *route = find_route(path);
    const char *method = route && route->get ? "GET" : "POST";
    pd_error error;
    if (!route) {
        pd_error_set(&error, PD_NOT_FOUND, "there is no route %.*s", PD_QUOTED(path));
        pd_oai_reply_error(exchange, &error);
    } else if (!pd_str_is(pd_exchange_method(exchange), method)) {
        pd_error_set(&error, PD_INVALID, "%.*s takes only %s", PD_QUOTED(path), method);
        pd_exchange_add_header(exchange, "allow", route->get ? "GET, HEAD" : "POST");
        pd_openai_refuse(exchange, 405, &error);
    } else if (route->get) {
        route->get(generator, exchange);
    } else {
        route->post(generator, exchange, route->kind);
    }
}

pd_http_routes pd_openai_routes(pd_generator *generator) {
    return (pd_http_routes){.handle = handle, .refuse = pd_openai_refuse, .context = generator};
}
