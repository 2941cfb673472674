#include "cli/commands.h"
#include "cli/suggest.h"
#include "cli/terminal.h"

#include <signal.h>
#include <string.h>

static void print_usage(FILE *out) {
    fputs("paged serves language models from a paged KV cache.\n\nUsage: paged COMMAND [flags]\n\nCommands:\n", out);
    for (size_t i = 0; pd_commands[i]; i++) fprintf(out, "  %-11s %s\n", pd_commands[i]->name, pd_commands[i]->summary);
    fputs("\n'paged COMMAND --help' lists a command's flags, and 'paged --version' prints the version.\n", out);
}

static int run_command(const char *name, int argc, char **argv) {
    pd_suggestion suggestion = {.typed = pd_str_of(name)};
    for (size_t i = 0; pd_commands[i]; i++) {
        if (strcmp(name, pd_commands[i]->name) == 0) return pd_command_main(pd_commands[i], argc, argv);
        pd_suggestion_offer(&suggestion, pd_commands[i]->name);
    }
    fputs("paged: unknown command '", stderr);
    pd_terminal_print_line(stderr, suggestion.typed);
    if (suggestion.best) fprintf(stderr, "'; did you mean '%s", suggestion.best);
    fprintf(stderr, "'%s\nTry 'paged --help'.\n", suggestion.best ? "?" : "");
    return PD_EXIT_USAGE;
}

int main(int argc, char **argv) {
    signal(SIGPIPE, SIG_IGN); /* a peer that has left is an error from write(), not the end of the program */
    if (argc < 2) {
        print_usage(stderr);
        return PD_EXIT_USAGE;
    }
    const char *first = argv[1];
    if (strcmp(first, "--version") == 0 || strcmp(first, "-v") == 0) {
        puts("paged " PD_VERSION);
        return PD_EXIT_OK;
    }
    if (strcmp(first, "help") != 0 && strcmp(first, "--help") != 0 && strcmp(first, "-h") != 0)
        return run_command(first, argc - 2, argv + 2);
    if (argc > 2) return run_command(argv[2], 1, (char *[]){"--help"});
    print_usage(stdout);
    return PD_EXIT_OK;
}
