/* The commands of `paged`. Each is defined in the file of its name, declared here, and listed in cli/commands.c. */
#ifndef PD_CLI_COMMANDS_H
#define PD_CLI_COMMANDS_H

#include "cli/flags.h"

extern const pd_command pd_serve_command;
extern const pd_command pd_chat_command;
extern const pd_command pd_generate_command;
extern const pd_command pd_bench_command;
extern const pd_command pd_pull_command;
extern const pd_command pd_status_command;
extern const pd_command pd_completion_command;
extern const pd_command pd_manual_command;

/* In the order of --help. Ends with NULL. */
extern const pd_command *const pd_commands[];

#endif
