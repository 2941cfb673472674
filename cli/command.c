/* Running a command, and the ways in which it can end badly. */
#include "cli/flags.h"

#include "base/log.h"
#include "cli/help.h"
#include "cli/terminal.h"

#include <stdarg.h>
#include <stdlib.h>

static void complain(const pd_command *command, const char *message) {
    fprintf(stderr, "paged %s: ", command->name);
    pd_terminal_print_line(stderr, pd_str_of(message));
    fputc('\n', stderr);
}

int pd_command_misuse(const pd_command *command, const char *format, ...) {
    char message[sizeof(pd_error)];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    complain(command, message);
    fprintf(stderr, "Try 'paged %s --help'.\n", command->name);
    return PD_EXIT_USAGE;
}

int pd_command_failure(const pd_command *command, const pd_error *err) {
    if (pd_log_get_format() == PD_LOG_JSON)
        pd_log_error("%s", err->message);
    else
        complain(command, err->message);
    return PD_EXIT_FAILURE;
}

int pd_command_main(const pd_command *command, int argc, char **argv) {
    pd_error err = {PD_NO_MEMORY, "out of memory"};
    void *options = calloc(1, command->options_size);
    if (!options) return pd_command_failure(command, &err);
    int code = PD_EXIT_OK;
    bool wants_help = false;
    if (pd_flags_parse(command, argc, argv, options, &wants_help, &err) != PD_OK)
        code = pd_command_misuse(command, "%s", err.message);
    else if (wants_help)
        pd_flags_print_help(command, stdout);
    else
        code = command->run(options);
    pd_flags_release(command, options);
    free(options);
    return code;
}
