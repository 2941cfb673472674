/* Keeps LANES calls going on one channel, ROUNDS after each other in each lane, and prints a JSON line for each call.
 *
 *   channel_driver URL PROMPT|PATH LANES ROUNDS [body=JSON] [events] [key=KEY] [timeout=MS] [cancel] [close] [detour]
 *
 * `cancel` cancels each call at its first data, and `close` closes the channel there. `detour` makes the first of the
 * endpoint's addresses one where nothing listens. */
#include "base/json_writer.h"
#include "client/core/channel.h"
#include "paged/v1/inference.pb.h"
#include "proto/grpc.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    pd_call *call;
    long rounds_left;
    pd_buf text;
} lane;

static char **arguments;
static pd_endpoint endpoint;
static pd_channel *channel;
static long n_busy_lanes;

static const char *option(const char *name) {
    for (char **at = arguments + 5; *at; at++)
        if (strncmp(*at, name, strlen(name)) == 0) return *at + strlen(name);
    return NULL;
}

static void close_channel(void) {
    pd_channel_close(channel);
    channel = NULL;
}

static void on_data(void *context, pd_str data) {
    lane *l = context;
    paged_v1_GenerateResponse response = {0};
    if (!endpoint.is_http) {
        PD_ASSERT(pd_proto_decode(data, paged_v1_GenerateResponse_fields, &response, NULL) == PD_OK);
        data = response.text;
    }
    pd_buf_append(&l->text, data.data, data.size);
    if (option("events")) pd_buf_putc(&l->text, '\n');
    pd_proto_release(paged_v1_GenerateResponse_fields, &response);
    if (option("cancel")) pd_call_cancel(l->call);
    if (option("close")) close_channel();
}

static void start_call(lane *l);

static void on_end(void *context, const pd_error *result) {
    lane *l = context;
    pd_buf line = {0};
    pd_json json = {.out = &line};
    pd_json_begin_object(&json);
    pd_json_int(pd_json_key(&json, "code"), pd_grpc_code_of(result->status));
    pd_json_string(pd_json_key(&json, "message"), result->message);
    pd_json_str(pd_json_key(&json, "text"), pd_buf_str(&l->text));
    pd_json_end_object(&json);
    puts(pd_buf_str(&line).data);
    pd_buf_free(&line);
    pd_buf_free(&l->text);
    if (--l->rounds_left && channel)
        start_call(l);
    else if (!--n_busy_lanes)
        close_channel();
}

static void start_call(lane *l) {
    pd_call_handler handler = {on_data, on_end, l};
    uint64_t timeout_ms = option("timeout=") ? strtoull(option("timeout="), NULL, 10) : 0;
    if (endpoint.is_http) {
        pd_str body = option("body=") ? pd_str_of(option("body=")) : (pd_str){0};
        l->call =
            pd_call_http(channel, &(pd_http_call_options){arguments[2], body, option("events"), timeout_ms}, handler);
    } else {
        paged_v1_GenerateRequest request = {
            .prompt = pd_str_of(arguments[2]), .has_max_tokens = true, .max_tokens = 4, .has_temperature = true};
        pd_grpc_call_options call = {PD_GRPC_GENERATE_PATH, paged_v1_GenerateRequest_fields, &request,
                                     .timeout_ms = timeout_ms};
        l->call = pd_call_grpc(channel, &call, handler);
    }
    PD_ASSERT(l->call);
}

/* A port that is bound but not listened on refuses connections, and nobody else can take it. */
static void add_detour(void) {
    pd_endpoint_address *first = &endpoint.addresses[0];
    endpoint.addresses[endpoint.n_addresses++] = *first;
    ((struct sockaddr_in *)&first->storage)->sin_port = 0;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    PD_ASSERT(bind(fd, (struct sockaddr *)&first->storage, first->size) == 0);
    PD_ASSERT(getsockname(fd, (struct sockaddr *)&first->storage, &first->size) == 0);
}

int main(int argc, char **argv) {
    PD_ASSERT(argc >= 5);
    arguments = argv;
    uv_loop_t loop;
    PD_ASSERT(uv_loop_init(&loop) == 0 && pd_endpoint_resolve(argv[1], &endpoint, NULL) == PD_OK);
    if (option("detour")) add_detour();
    PD_ASSERT(pd_channel_new(&loop, &endpoint, &(pd_channel_options){.api_key = option("key=")}, &channel, NULL) ==
              PD_OK);
    long n_lanes = n_busy_lanes = strtol(argv[3], NULL, 10);
    lane *lanes = calloc((size_t)n_lanes, sizeof *lanes);
    PD_ASSERT(lanes);
    for (long i = 0; i < n_lanes; i++) {
        lanes[i].rounds_left = strtol(argv[4], NULL, 10);
        start_call(&lanes[i]);
    }
    uv_run(&loop, UV_RUN_DEFAULT);
    PD_ASSERT(!n_busy_lanes && uv_loop_close(&loop) == 0);
    free(lanes);
    return 0;
}
