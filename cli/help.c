#include "cli/help.h"

#include <string.h>

enum { HELP_COLUMN = 34, LINE_WIDTH = 100 };

const char *pd_flag_value_name(const pd_flag *flag) {
    if (flag->value_name) return flag->value_name;
    if (flag->choices) return flag->choices;
    switch (flag->type) {
    case PD_FIELD_TEXT:
    case PD_FIELD_TEXT_LIST: return "TEXT";
    case PD_FIELD_REAL:
    case PD_FIELD_OPTIONAL_REAL: return "X";
    default: return "N";
    }
}

/* Prints `text` in the right-hand column. The line already holds `column` characters. */
static void print_wrapped(FILE *out, int column, const char *text) {
    bool line_is_full = column + 2 > HELP_COLUMN;
    for (const char *word = text; *word; word += strspn(word, " ")) {
        int length = (int)strcspn(word, " ");
        if (line_is_full || (column > HELP_COLUMN && column + 1 + length > LINE_WIDTH)) {
            fputc('\n', out);
            column = 0;
            line_is_full = false;
        }
        column += fprintf(out, "%*s%.*s", column < HELP_COLUMN ? HELP_COLUMN - column : 1, "", length, word);
        word += length;
    }
    fputc('\n', out);
}

bool pd_flag_starts_on(const pd_flag *flag) {
    return flag->type == PD_FIELD_SWITCH && flag->preset && strcmp(flag->preset, "true") == 0;
}

void pd_flag_spell(const pd_flag *flag, pd_buf *out) {
    if (pd_flag_is_operand(flag)) {
        pd_buf_puts(out, flag->name);
        return;
    }
    if (flag->alias) pd_buf_printf(out, "%s%s, ", strlen(flag->alias) <= 2 ? "-" : "--", flag->alias);
    pd_buf_printf(out, "--%s%s", pd_flag_starts_on(flag) ? "[no-]" : "", flag->name);
    if (flag->type != PD_FIELD_SWITCH)
        pd_buf_printf(out, " %s%s", pd_flag_value_name(flag), flag->takes_several ? "..." : "");
}

void pd_flag_describe(const pd_flag *flag, pd_buf *out) {
    bool is_switch = flag->type == PD_FIELD_SWITCH;
    pd_buf_puts(out, flag->help ? flag->help : "");
    if (flag->type == PD_FIELD_TEXT_LIST && !flag->takes_several && !pd_flag_is_operand(flag))
        pd_buf_puts(out, " (repeatable)");
    if (flag->preset && (!is_switch || pd_flag_starts_on(flag)))
        pd_buf_printf(out, " (default: %s)", is_switch ? "on" : flag->preset);
    if (flag->variable) pd_buf_printf(out, " [$%s]", flag->variable);
}

static void print_flag(FILE *out, const pd_flag *flag) {
    pd_buf spelling = {0}, meaning = {0};
    pd_flag_spell(flag, &spelling);
    pd_flag_describe(flag, &meaning);
    const char *words = pd_buf_str(&meaning).data;
    print_wrapped(out, fprintf(out, "  %s", pd_buf_str(&spelling).data), words + strspn(words, " "));
    pd_buf_free(&spelling);
    pd_buf_free(&meaning);
}

void pd_command_print_synopsis(const pd_command *command, FILE *out) {
    fprintf(out, "paged %s%s", command->name, command->groups->flags ? " [flags]" : "");
    for (const pd_flag *operand = command->operands; operand && operand->name; operand++)
        fprintf(out, operand->required ? " %s%s" : " [%s%s]", operand->name,
                operand->type == PD_FIELD_TEXT_LIST ? "..." : "");
}

void pd_flags_print_help(const pd_command *command, FILE *out) {
    fprintf(out, "%s.\n\nUsage: ", command->summary);
    pd_command_print_synopsis(command, out);
    fputs(command->operands ? "\n\n" : "\n", out);
    for (const pd_flag *operand = command->operands; operand && operand->name; operand++) print_flag(out, operand);
    for (const pd_flag_group *group = command->groups; group->flags; group++) {
        fprintf(out, "\n%s:\n", group->title);
        for (const pd_flag *flag = group->flags; flag->name; flag++) print_flag(out, flag);
    }
    if (command->groups->flags)
        fputs("\nA flag that is left out is read from its variable: PAGED_SOME_FLAG for --some-flag.\n", out);
    if (command->details) fprintf(out, "\n%s\n", command->details);
}
