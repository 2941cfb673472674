#include "base/json_reader.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/serve_keys.h"
#include "cli/serve_load.h"

#include <stdlib.h>

/* vLLM takes its origins as one JSON list. The strings belong to `*list`, and the array of them is from malloc. */
static pd_status expand_origin_list(pd_server_config *config, json_t **list, const char ***origins, pd_error *err) {
    if (config->n_allowed_origins != 1 || config->allowed_origins[0][0] != '[') return PD_OK;
    if (pd_json_read(pd_str_of(config->allowed_origins[0]), 0, list, NULL) == PD_NO_MEMORY)
        return pd_fail_no_memory(err);
    size_t count = json_array_size(*list);
    *origins = calloc(count + 1, sizeof **origins);
    if (!*origins) return pd_fail_no_memory(err);
    bool valid = *list != NULL;
    for (size_t i = 0; valid && i < count; i++) {
        (*origins)[i] = json_string_value(json_array_get(*list, i));
        valid = (*origins)[i] != NULL;
    }
    if (!valid) return pd_fail(err, PD_INVALID, "--allowed-origins takes an origin, or a JSON list of them");
    config->allowed_origins = *origins;
    config->n_allowed_origins = count;
    return PD_OK;
}

static pd_status serve(const pd_serve_options *options, const pd_server_config *config, pd_error *err) {
    pd_server *server = NULL;
    PD_TRY(pd_server_new(config, &server, err));
    pd_served_model served = {.options = options};
    pd_status status = pd_server_run(server, pd_served_model_load, &served, err);
    /* Another thread is still loading, or is stuck, and uses what we would free. */
    if (status == PD_CANCELLED) _Exit(PD_EXIT_OK);
    if (status == PD_TIMEOUT) _Exit(pd_command_failure(&pd_serve_command, err));
    pd_server_free(server);
    pd_served_model_free(&served);
    return status;
}

static int run(const void *parsed) {
    pd_serve_options options = *(const pd_serve_options *)parsed;
    pd_error err;
    if (pd_serve_check_options(&options, &err) != PD_OK) return pd_command_misuse(&pd_serve_command, "%s", err.message);
    pd_log_set_level(options.log_level);
    pd_log_set_format(options.log_format);

    pd_serve_keys keys = {0};
    pd_status status = pd_serve_keys_gather(options.api_keys, options.api_key_file, &keys, &err);
    options.api_keys = keys.list;
    pd_server_config config = pd_serve_server_config(&options);
    json_t *origin_list = NULL;
    const char **origins = NULL;
    if (status == PD_OK) status = expand_origin_list(&config, &origin_list, &origins, &err);
    if (status == PD_OK) status = serve(&options, &config, &err);
    free(origins);
    json_decref(origin_list);
    pd_serve_keys_free(&keys);
    return status == PD_OK ? PD_EXIT_OK : pd_command_failure(&pd_serve_command, &err);
}

const pd_command pd_serve_command = {
    .name = "serve",
    .summary = "Serve a model over gRPC and the OpenAI HTTP API",
    .details = "Examples:\n"
               "  paged serve HuggingFaceTB/SmolLM2-135M-Instruct\n"
               "  paged serve ./Qwen3-8B --host 0.0.0.0 --api-key KEY --kv-cache-dtype fp8\n",
    .operands = pd_serve_operands,
    .groups = pd_serve_flag_groups,
    .options_size = sizeof(pd_serve_options),
    .run = run,
};
