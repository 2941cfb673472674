#include "cli/commands.h"
#include "cli/progress.h"

typedef struct {
    const char *model, *revision, *download_dir;
    bool weights;
} options;

static int run(const void *data) {
    const options *opts = data;
    pd_hub_options hub = {
        .revision = opts->revision,
        .cache_dir = opts->download_dir,
        .skip_weights = !opts->weights,
        .on_progress = pd_show_download,
    };
    pd_error err;
    pd_buf folder = {0};
    pd_status status = pd_hub_resolve(opts->model, &hub, &folder, &err);
    if (status == PD_OK) puts(folder.data);
    pd_buf_free(&folder);
    return status == PD_OK ? PD_EXIT_OK : pd_command_failure(&pd_pull_command, &err);
}

static const pd_flag operands[] = {
    {"MODEL", PD_FIELD(options, model), .required = true, .variable = "PAGED_MODEL",
     .help = "a Hugging Face id, such as Qwen/Qwen3-0.6B"},
    {0},
};

static const pd_flag download_flags[] = {
    {"revision", PD_FIELD(options, revision), .value_name = "NAME", .preset = "main",
     .help = "a branch, tag or commit"},
    {"download-dir", PD_FIELD(options, download_dir), .value_name = "DIR",
     .help = "the cache to fill, in place of Hugging Face's usual one"},
    {"weights", PD_FIELD(options, weights), .preset = "true",
     .help = "fetch the weights too; --load-format dummy needs none"},
    {0},
};

const pd_command pd_pull_command = {
    .name = "pull",
    .summary = "Download a model into the Hugging Face cache and print its folder",
    .details =
        "An interrupted download resumes. HF_ENDPOINT, HF_HOME, HF_HUB_CACHE, HF_TOKEN and HF_HUB_OFFLINE apply.",
    .operands = operands,
    .groups = (const pd_flag_group[]){{"Download", download_flags, 0}, {0}},
    .options_size = sizeof(options),
    .run = run,
};
