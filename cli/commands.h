/* The commands of `paged`. Each is defined in the file of its name, declared here, and listed in cli/main.c. */
#ifndef PD_CLI_COMMANDS_H
#define PD_CLI_COMMANDS_H

#include "cli/flags.h"

extern const pd_command pd_serve_command;
extern const pd_command pd_chat_command;
extern const pd_command pd_generate_command;
extern const pd_command pd_bench_command;
extern const pd_command pd_pull_command;
extern const pd_command pd_status_command;

#endif
