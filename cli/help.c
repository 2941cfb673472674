/* A command's --help, from its table. */
#include "cli/flags.h"

#include "base/buffer.h"

#include <string.h>

enum { HELP_COLUMN = 34, LINE_WIDTH = 100 };

static const char *value_name(const pd_flag *flag) {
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

static void print_flag(FILE *out, const pd_flag *flag) {
    bool is_switch = flag->type == PD_FIELD_SWITCH;
    bool starts_on = is_switch && flag->preset && strcmp(flag->preset, "true") == 0;
    int column = fprintf(out, "  ");
    if (flag->alias) column += fprintf(out, "%s%s, ", strlen(flag->alias) <= 2 ? "-" : "--", flag->alias);
    column += fprintf(out, "--%s%s", starts_on ? "[no-]" : "", flag->name);
    if (!is_switch) column += fprintf(out, " %s%s", value_name(flag), flag->takes_several ? "..." : "");

    pd_buf text = {0};
    pd_buf_puts(&text, flag->help ? flag->help : "");
    if (flag->type == PD_FIELD_TEXT_LIST && !flag->takes_several) pd_buf_puts(&text, " (repeatable)");
    if (flag->preset && (!is_switch || starts_on))
        pd_buf_printf(&text, " (default: %s)", is_switch ? "on" : flag->preset);
    if (flag->variable) pd_buf_printf(&text, " [$%s]", flag->variable);
    const char *words = pd_buf_str(&text).data;
    print_wrapped(out, column, words + strspn(words, " "));
    pd_buf_free(&text);
}

void pd_flags_print_help(const pd_command *command, FILE *out) {
    fprintf(out, "%s.\n\nUsage: paged %s [flags]", command->summary, command->name);
    for (const pd_flag *operand = command->operands; operand && operand->name; operand++)
        fprintf(out, operand->required ? " %s%s" : " [%s%s]", operand->name,
                operand->type == PD_FIELD_TEXT_LIST ? "..." : "");
    fputs(command->operands ? "\n\n" : "\n", out);
    for (const pd_flag *operand = command->operands; operand && operand->name; operand++)
        print_wrapped(out, fprintf(out, "  %s", operand->name), operand->help ? operand->help : "");
    for (const pd_flag_group *group = command->groups; group->flags; group++) {
        fprintf(out, "\n%s:\n", group->title);
        for (const pd_flag *flag = group->flags; flag->name; flag++) print_flag(out, flag);
    }
    if (command->details) fprintf(out, "\n%s\n", command->details);
}
