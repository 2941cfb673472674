#include "base/json_reader.h"
#include "cli/client_flags.h"
#include "cli/commands.h"
#include "cli/terminal.h"
#include "client/core/collected.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_TIMEOUT_MS = 5000 };
enum { HEALTH, MODELS, METRICS, N_PAGES };

static pd_status fetch_pages(const pd_server_choice *server, pd_collected pages[N_PAGES], pd_error *err) {
    static const char *const paths[N_PAGES] = {"/health", "/v1/models", "/metrics"};
    pd_endpoint endpoint;
    PD_TRY(pd_endpoint_resolve(server->url, &endpoint, err));
    uv_loop_t loop;
    if (uv_loop_init(&loop) != 0) return pd_fail(err, PD_IO, "cannot start an event loop");
    pd_channel *channel = NULL;
    pd_status status = pd_channel_new(
        &loop, &endpoint, &(pd_channel_options){.api_key = server->api_key, .ca_file = server->ca_file}, &channel, err);
    uint64_t timeout_ms = server->timeout_seconds > 0 ? pd_server_choice_timeout_ms(server) : DEFAULT_TIMEOUT_MS;
    size_t n_asked = 0;
    while (n_asked < N_PAGES && status == PD_OK) {
        pd_http_call_options call = {.path = paths[n_asked], .timeout_ms = timeout_ms};
        if (pd_call_http(channel, &call, pd_collector(&pages[n_asked])))
            n_asked++;
        else
            status = pd_fail_no_memory(err);
    }
    for (size_t i = 0; i < n_asked; i++)
        while (!pages[i].ended) uv_run(&loop, UV_RUN_ONCE);
    pd_channel_close(channel);
    uv_run(&loop, UV_RUN_DEFAULT);
    uv_loop_close(&loop);
    return status;
}

/* What follows the name on the metric's first line, or NULL. */
static const char *find_sample(const char *metrics, const char *name) {
    size_t length = strlen(name);
    for (const char *line = metrics; *line; line += strspn(line, "\n")) {
        if (strncmp(line, name, length) == 0 && (line[length] == ' ' || line[length] == '{')) return line + length;
        line += strcspn(line, "\n");
    }
    return NULL;
}

static double value_of(const char *metrics, const char *name) {
    const char *sample = find_sample(metrics, name);
    const char *value = sample ? memrchr(sample, ' ', strcspn(sample, "\n")) : NULL;
    return value ? strtod(value, NULL) : 0;
}

/* `key` runs to the opening quote. Quotes inside label values are escaped, so a model's name cannot match it. */
static double label_of(const char *metrics, const char *name, const char *key) {
    const char *sample = find_sample(metrics, name);
    if (!sample) return 0;
    size_t length = strlen(key);
    for (const char *at = sample; *at && *at != '\n'; at++)
        if ((*at == '{' || *at == ',') && strncmp(at + 1, key, length) == 0) return strtod(at + 1 + length, NULL);
    return 0;
}

static double ratio_of(const char *metrics, const char *part, const char *whole) {
    double total = value_of(metrics, whole);
    return total > 0 ? value_of(metrics, part) / total : 0;
}

static void print_metrics(const char *m) {
    printf("Requests      %.0f running, %.0f waiting, %.0f finished, %.0f preemptions\n",
           value_of(m, "vllm:num_requests_running"), value_of(m, "vllm:num_requests_waiting"),
           value_of(m, "vllm:e2e_request_latency_seconds_count"), value_of(m, "vllm:num_preemptions_total"));
    printf("KV pool       %.1f%% held of %.0f tokens\n", 100 * value_of(m, "vllm:kv_cache_usage_perc"),
           label_of(m, "vllm:cache_config_info", "block_size=\"") *
               label_of(m, "vllm:cache_config_info", "num_gpu_blocks=\""));
    printf("Tokens        %.0f in prompts (%.1f%% from the cache), %.0f generated\n",
           value_of(m, "vllm:prompt_tokens_total"),
           100 * ratio_of(m, "vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"),
           value_of(m, "vllm:generation_tokens_total"));
    if (value_of(m, "vllm:time_to_first_token_seconds_count") > 0)
        printf("Mean latency  %.1f ms to the first token, %.1f ms between tokens\n",
               1e3 * ratio_of(m, "vllm:time_to_first_token_seconds_sum", "vllm:time_to_first_token_seconds_count"),
               1e3 * ratio_of(m, "vllm:inter_token_latency_seconds_sum", "vllm:inter_token_latency_seconds_count"));
}

static void print_model(const pd_collected *models) {
    json_t *json;
    pd_json_read(pd_buf_str(&models->body), 0, &json, NULL);
    json_t *model = json_array_get(json_object_get(json, "data"), 0);
    const char *name = json_string_value(json_object_get(model, "id"));
    fputs("Model         ", stdout);
    pd_terminal_print_line(stdout, pd_str_of(name ? name : "unknown: "));
    if (name)
        printf(", context of %lld tokens", json_integer_value(json_object_get(model, "max_model_len")));
    else
        pd_terminal_print_line(stdout, pd_str_of(models->result.status ? models->result.message : "none is listed"));
    putchar('\n');
    json_decref(json);
}

static int run(const void *data) {
    const pd_server_choice *server = data;
    pd_collected pages[N_PAGES] = {0};
    pd_error err;
    pd_status status = fetch_pages(server, pages, &err);
    if (status == PD_OK && pages[HEALTH].result.status != PD_OK)
        status = pd_fail(&err, PD_UNAVAILABLE, "not ready: %s", pages[HEALTH].result.message);
    if (status == PD_OK) {
        printf("Server        %s, ready\n", server->url);
        print_model(&pages[MODELS]);
        if (pages[METRICS].result.status == PD_OK) print_metrics(pd_buf_str(&pages[METRICS].body).data);
    }
    for (size_t i = 0; i < N_PAGES; i++) pd_buf_free(&pages[i].body);
    return status == PD_OK ? PD_EXIT_OK : pd_command_failure(&pd_status_command, &err);
}

const pd_command pd_status_command = {
    .name = "status",
    .summary = "Show what a running server is doing",
    .details =
        "Exits with 0 only if the server is ready, so it can serve as a health check. It waits 5 seconds by default.",
    .groups = (const pd_flag_group[]){{"Server", pd_server_choice_flags, 0}, {0}},
    .options_size = sizeof(pd_server_choice),
    .run = run,
};
