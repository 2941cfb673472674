/* A route and a request's body. The reply must be whole, be JSON or a stream of it, and never blame the server. */
#include "base/math.h"
#include "client/core/events.h"
#include "tests/fuzz/fuzz.h"
#include "tests/server/wire.h"

#include <jansson.h>
#include <string.h>

static void check_json(pd_str text, bool is_error) {
    json_t *json = json_loadb(text.data, text.size, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
    /* Jansson refuses a NUL in a key, and a token's text may be a key. */
    PD_ASSERT(json ? is_error == (json_object_get(json, "error") != NULL)
                   : memmem(text.data, text.size, "\\u0000", 6) != NULL);
    json_decref(json);
}

static void check_stream(pd_str body) {
    pd_event_reader reader = {0};
    for (pd_str data;;) {
        PD_ASSERT(pd_event_next(&reader, &body, SIZE_MAX, &data, NULL) == PD_OK && data.data);
        if (pd_str_is(data, "[DONE]")) break;
        check_json(data, false);
    }
    PD_ASSERT(body.size == 0);
    pd_event_reader_free(&reader);
}

void fuzz_one(pd_str input) {
    static const char *const routes[] = {"/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"};
    size_t route = fuzz_next_choice(&input, routes, PD_COUNT(routes));
    if (route == PD_COUNT(routes)) return;
    wire_reply reply = wire_http(fuzz_server(), routes[route], input);
    PD_ASSERT(reply.status >= 200 && reply.status < 500 && reply.body.size);
    if (reply.body.data[0] == '{')
        check_json(pd_buf_str(&reply.body), reply.status != 200);
    else
        check_stream(pd_buf_str(&reply.body));
    pd_buf_free(&reply.body);
}
