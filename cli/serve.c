#include "base/log.h"
#include "cli/commands.h"
#include "cli/serve_keys.h"
#include "cli/serve_load.h"
#include "cli/variables.h"

#include <stdlib.h>

/* vLLM takes its origins as one JSON list. They then go to the empty `listed`. */
static pd_status expand_origin_list(pd_text_list *origins, pd_text_list *listed, pd_error *err) {
    if (origins->count != 1 || origins->items[0][0] != '[') return PD_OK;
    pd_status status = pd_text_list_from_json(origins->items[0], listed, err);
    *origins = *listed;
    return status == PD_INVALID ? pd_fail(err, status, "--allowed-origins takes an origin, or a JSON list of them")
                                : status;
}

static pd_status serve(const pd_serve_options *options, pd_error *err) {
    pd_server_config config = pd_serve_server_config(options);
    pd_server *server = NULL;
    PD_TRY(pd_server_new(&config, &server, err));
    pd_served_model served = {.options = options};
    pd_status status = pd_server_run(server, pd_served_model_load, &served, err);
    /* Another thread is still at work, or is stuck, and uses what we would free. */
    if (status == PD_CANCELLED) _Exit(PD_EXIT_OK);
    if (status == PD_TIMEOUT) _Exit(pd_command_failure(&pd_serve_command, err));
    pd_server_free(server);
    pd_served_model_free(&served);
    return status;
}

static int run_checked(pd_serve_options options) {
    pd_log_set_level(options.log_level);
    pd_log_set_format(options.log_format);
    pd_error err;
    pd_serve_keys keys = {0};
    pd_status status = pd_serve_keys_gather(options.api_keys, options.api_key_file, &keys, &err);
    options.api_keys = keys.list;
    if (status == PD_OK) status = serve(&options, &err);
    pd_serve_keys_free(&keys);
    return status == PD_OK ? PD_EXIT_OK : pd_command_failure(&pd_serve_command, &err);
}

static int run(const void *parsed) {
    pd_serve_options options = *(const pd_serve_options *)parsed;
    pd_error err;
    pd_text_list origins = {0};
    pd_status status = pd_serve_check_options(&options, &err);
    if (status == PD_OK) status = expand_origin_list(&options.allowed_origins, &origins, &err);
    int code = status == PD_OK ? run_checked(options) : pd_command_misuse(&pd_serve_command, "%s", err.message);
    free(origins.items);
    return code;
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
