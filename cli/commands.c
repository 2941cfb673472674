#include "cli/commands.h"

const pd_command *const pd_commands[] = {
    &pd_serve_command,      &pd_chat_command,   &pd_generate_command,
    &pd_bench_command,      &pd_pull_command,   &pd_status_command,
    &pd_completion_command, &pd_manual_command, NULL,
};
