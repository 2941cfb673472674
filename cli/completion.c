/* Completion scripts, from the commands' tables. */
#include "cli/commands.h"
#include "cli/help.h"

#include <string.h>

static void print_choices(const char *choices) {
    for (const char *at = choices; *at; at++) putchar(*at == '|' ? ' ' : *at);
}

static bool takes_path(const pd_flag *flag) {
    const char *name = pd_flag_is_operand(flag) ? flag->name : pd_flag_value_name(flag);
    return strstr(name, "FILE") || strstr(name, "DIR") || strstr(name, "FOLDER") || strstr(name, "PATH") ||
           strstr(name, "MODEL");
}

static void each_flag(const pd_command *command, void (*print)(const pd_command *, const pd_flag *)) {
    for (const pd_flag_group *group = command->groups; group->flags; group++)
        for (const pd_flag *flag = group->flags; flag->name; flag++) print(command, flag);
}

/* Inside single quotes, in any of the shells, with a backslash before each of `special`. */
static void print_quoted(const char *text, const char *special) {
    for (const char *at = text; at && *at; at++) {
        if (strchr(special, *at)) putchar('\\');
        if (*at == '\'')
            fputs("'\\''", stdout);
        else
            putchar(*at);
    }
}

/* bash */

static void print_bash_name(const pd_command *command, const pd_flag *flag) {
    (void)command;
    printf(" --%s", flag->name);
    if (pd_flag_starts_on(flag)) printf(" --no-%s", flag->name);
}

static void print_bash_value(const pd_command *command, const pd_flag *flag) {
    if (flag->type == PD_FIELD_SWITCH) return;
    printf("    %s:--%s) ", command->name, flag->name);
    if (flag->choices) {
        fputs("words='", stdout);
        print_choices(flag->choices);
        fputs("' ", stdout);
    } else if (takes_path(flag)) {
        fputs("compopt -o default 2>/dev/null ", stdout);
    }
    puts(";;");
}

static void print_bash_command(const pd_command *command) {
    each_flag(command, print_bash_value);
    printf("    %s:*)\n        if [[ $word == -* ]]; then\n            words='--help", command->name);
    each_flag(command, print_bash_name);
    puts("'");
    if (command->operands && command->operands->choices) {
        fputs("        else\n            words='", stdout);
        print_choices(command->operands->choices);
        puts("'");
    } else if (command->operands && takes_path(command->operands)) {
        puts("        else\n            compopt -o default 2>/dev/null");
    }
    puts("        fi ;;");
}

static void print_bash(void) {
    puts(
        "_paged() {\n"
        "    local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} command=${COMP_WORDS[1]} words=\n"
        "    # bash splits --flag=value into three words.\n"
        "    if [[ $word == = ]]; then word=; elif [[ $before == = ]]; then before=${COMP_WORDS[COMP_CWORD - 2]}; fi\n"
        "    if ((COMP_CWORD == 1)); then command=help; fi\n"
        "    case $command:$before in");
    fputs("    help:*) words='--help --version help", stdout);
    for (size_t i = 0; pd_commands[i]; i++) printf(" %s", pd_commands[i]->name);
    puts("' ;;");
    for (size_t i = 0; pd_commands[i]; i++) print_bash_command(pd_commands[i]);
    puts("    esac\n    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$word\")\n}\ncomplete -F _paged paged");
}

/* zsh */

static void print_zsh_action(const pd_flag *flag) {
    if (flag->choices) {
        putchar('(');
        print_choices(flag->choices);
        putchar(')');
    } else {
        fputs(takes_path(flag) ? "_files" : " ", stdout);
    }
}

static void print_zsh_flag(const pd_command *command, const pd_flag *flag) {
    (void)command;
    bool is_switch = flag->type == PD_FIELD_SWITCH;
    if (pd_flag_starts_on(flag)) printf(" \\\n        '--no-%s'", flag->name);
    printf(" \\\n        '%s--%s%s[", flag->type == PD_FIELD_TEXT_LIST ? "*" : "", flag->name, is_switch ? "" : "=");
    print_quoted(flag->help, "[]:\\");
    putchar(']');
    if (!is_switch) {
        putchar(':');
        print_quoted(pd_flag_value_name(flag), ":");
        putchar(':');
        print_zsh_action(flag);
    }
    putchar('\'');
}

static void print_zsh(void) {
    puts("#compdef paged\n\nif ((CURRENT == 2)); then\n    local -a commands=(");
    for (size_t i = 0; pd_commands[i]; i++) {
        printf("        '%s:", pd_commands[i]->name);
        print_quoted(pd_commands[i]->summary, "");
        puts("'");
    }
    puts("    )\n    _describe command commands\n    return\nfi\nshift words\n((CURRENT--))\ncase $words[1] in");
    for (size_t i = 0; pd_commands[i]; i++) {
        const pd_flag *operand = pd_commands[i]->operands;
        printf("%s)\n    _arguments --help", pd_commands[i]->name);
        each_flag(pd_commands[i], print_zsh_flag);
        if (operand) {
            printf(" \\\n        '%s:%s:", operand->type == PD_FIELD_TEXT_LIST ? "*" : "", operand->name);
            print_zsh_action(operand);
            putchar('\'');
        }
        puts(" ;;");
    }
    puts("esac");
}

/* fish */

static void print_fish_flag(const pd_command *command, const pd_flag *flag) {
    bool is_operand = pd_flag_is_operand(flag);
    if (pd_flag_starts_on(flag))
        printf("complete -c paged -n '__fish_seen_subcommand_from %s' -l no-%s\n", command->name, flag->name);
    printf("complete -c paged -n '__fish_seen_subcommand_from %s'", command->name);
    if (!is_operand) printf(" -l %s%s", flag->name, flag->type == PD_FIELD_SWITCH ? "" : " -r");
    fputs(takes_path(flag) ? " -F" : " -f", stdout);
    if (flag->choices) {
        fputs(" -a '", stdout);
        print_choices(flag->choices);
        putchar('\'');
    }
    fputs(" -d '", stdout);
    print_quoted(flag->help, "\\");
    puts("'");
}

static void print_fish(void) {
    puts("complete -c paged -f\ncomplete -c paged -l help");
    for (size_t i = 0; pd_commands[i]; i++) {
        printf("complete -c paged -n __fish_use_subcommand -a %s -d '", pd_commands[i]->name);
        print_quoted(pd_commands[i]->summary, "\\");
        puts("'");
        if (pd_commands[i]->operands) print_fish_flag(pd_commands[i], pd_commands[i]->operands);
        each_flag(pd_commands[i], print_fish_flag);
    }
}

typedef struct {
    uint32_t shell;
} options;

static int run(const void *data) {
    static void (*const printers[])(void) = {print_bash, print_zsh, print_fish};
    printers[((const options *)data)->shell]();
    return fflush(stdout) == 0 ? PD_EXIT_OK : PD_EXIT_FAILURE;
}

static const pd_flag operands[] = {
    {"SHELL", PD_FIELD(options, shell), .required = true, .choices = "bash|zsh|fish", .help = "bash, zsh or fish"},
    {0},
};

const pd_command pd_completion_command = {
    .name = "completion",
    .summary = "Print a shell's completion script",
    .details = "The packages install all three. Without one:\n"
               "  source <(paged completion bash)\n"
               "  paged completion zsh > $fpath[1]/_paged\n"
               "  paged completion fish | source\n",
    .operands = operands,
    .groups = (const pd_flag_group[]){{0}},
    .options_size = sizeof(options),
    .run = run,
};
