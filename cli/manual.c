/* paged(1) in roff, from the commands' tables. */
#include "cli/commands.h"
#include "cli/help.h"

#include <string.h>

static const char head[] =
    ".TH PAGED 1 \"\" \"paged " PD_VERSION "\" \"User Commands\"\n"
    ".nh\n.ad l\n"
    ".SH NAME\npaged \\- serve language models from a paged KV cache\n"
    ".SH SYNOPSIS\n.B paged\n.I COMMAND\n[flags]\n.br\n.B paged \\-\\-version\n"
    ".SH DESCRIPTION\n"
    ".B paged serve\nloads a Hugging Face model onto a GPU or the CPU, and serves it on one port over the OpenAI API and "
    "gRPC, with Prometheus metrics at /metrics and a status page at /.\n"
    ".PP\nFlags are written \\fB\\-\\-flag\\fR \\fIvalue\\fR or \\fB\\-\\-flag=\\fIvalue\\fR, and \\fB\\-\\-no\\-flag\\fR "
    "turns a switch off.\nWhole numbers take the suffixes k, m, g (powers of 1000) and K, M, G (powers of 1024).\n";

static const char tail[] =
    ".SH ENVIRONMENT\n"
    ".TP\n.BI PAGED_ FLAG\nStands in for a flag that is left out: PAGED_MAX_MODEL_LEN for \\-\\-max\\-model\\-len, and "
    "PAGED_MODEL for the model.\nA switch takes true or false, and a repeatable flag one value or a JSON list of "
    "strings.\n"
    ".TP\n.BR HF_HOME \", \" HF_TOKEN \", \" HF_ENDPOINT \", \" HF_HUB_OFFLINE\nAs for huggingface_hub, whose cache is "
    "shared.\n"
    ".SH EXIT STATUS\n0 for success, 1 for a failure, 2 for misuse, and 130 for a reply stopped by Ctrl\\-C.\n"
    ".SH SEE ALSO\nThe full manual is installed in share/doc/paged.\n";

static void print_lines(const char *text) {
    for (const char *at = text; *at; at++) {
        bool starts_line = at == text || at[-1] == '\n';
        if (starts_line && *at == '.') fputs("\\&", stdout);
        switch (*at) {
        case '-': fputs("\\-", stdout); break;
        case '\\': fputs("\\e", stdout); break;
        case '\'': fputs("\\(aq", stdout); break;
        default: putchar(*at);
        }
    }
    if (*text && text[strlen(text) - 1] != '\n') putchar('\n');
}

static void print_flags(const pd_flag *flags) {
    for (const pd_flag *flag = flags; flag && flag->name; flag++) {
        pd_buf spelling = {0}, meaning = {0};
        pd_flag_spell(flag, &spelling);
        pd_flag_describe(flag, &meaning);
        fputs(".TP\n.B\n", stdout);
        print_lines(pd_buf_str(&spelling).data);
        print_lines(pd_buf_str(&meaning).data);
        pd_buf_free(&spelling);
        pd_buf_free(&meaning);
    }
}

static void print_command(const pd_command *command) {
    fputs(".SH \"", stdout);
    pd_command_print_synopsis(command, stdout);
    fputs("\"\n", stdout);
    print_lines(command->summary);
    if (command->details) {
        bool is_laid_out = strchr(command->details, '\n');
        fputs(is_laid_out ? ".PP\n.nf\n" : ".PP\n", stdout);
        print_lines(command->details);
        if (is_laid_out) fputs(".fi\n", stdout);
    }
    print_flags(command->operands);
    for (const pd_flag_group *group = command->groups; group->flags; group++) {
        fputs(".SS\n", stdout);
        print_lines(group->title);
        print_flags(group->flags);
    }
}

static int run(const void *options) {
    (void)options;
    fputs(head, stdout);
    for (size_t i = 0; pd_commands[i]; i++) print_command(pd_commands[i]);
    fputs(tail, stdout);
    return fflush(stdout) == 0 ? PD_EXIT_OK : PD_EXIT_FAILURE;
}

const pd_command pd_manual_command = {
    .name = "manual",
    .summary = "Print the man page",
    .details = "Read it with: paged manual | man -l -",
    .groups = (const pd_flag_group[]){{0}},
    .options_size = 1,
    .run = run,
};
