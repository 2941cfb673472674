/* A command's table in words, for --help, the man page and shell completion. */
#ifndef PD_CLI_HELP_H
#define PD_CLI_HELP_H

#include "base/buffer.h"
#include "cli/flags.h"

const char *pd_flag_value_name(const pd_flag *flag);
/* Whether it is a switch that is of use only as --no-NAME. */
bool pd_flag_starts_on(const pd_flag *flag);
/* Appends such as "-tp, --tensor-parallel-size N". Both take operands too. */
void pd_flag_spell(const pd_flag *flag, pd_buf *out);
/* Appends its help and its default. */
void pd_flag_describe(const pd_flag *flag, pd_buf *out);

/* Such as "paged pull [flags] MODEL", with no line feed. */
void pd_command_print_synopsis(const pd_command *command, FILE *out);
void pd_flags_print_help(const pd_command *command, FILE *out);

#endif
