#include "cli/flags.h"

#include "cli/suggest.h"
#include "cli/variables.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* A flag and where its value goes. */
typedef struct {
    const pd_flag *flag;
    void *field;
} target;

/* Counts through the operands, then the flags of each group. Past the last, `flag` is NULL. */
static target target_at(const pd_command *command, void *options, size_t index) {
    for (const pd_flag *flag = command->operands; flag && flag->name; flag++)
        if (!index--) return (target){flag, (char *)options + flag->offset};
    for (const pd_flag_group *group = command->groups; group->flags; group++)
        for (const pd_flag *flag = group->flags; flag->name; flag++)
            if (!index--) return (target){flag, (char *)options + group->offset + flag->offset};
    return (target){0};
}

static pd_status check_range(const pd_flag *flag, double value, double type_max, pd_error *err) {
    double max = flag->max ? flag->max : type_max;
    if (value >= flag->min && value <= max) return PD_OK;
    if (flag->min == max) return pd_fail(err, PD_INVALID, "can only be %.15g", max);
    if (flag->max) return pd_fail(err, PD_INVALID, "must be from %.15g to %.15g", flag->min, max);
    if (value < flag->min) return pd_fail(err, PD_INVALID, "must be at least %.15g", flag->min);
    return pd_fail(err, PD_INVALID, "must be at most %.15g", max);
}

static pd_status parse_whole(const char *text, int64_t *value, pd_error *err) {
    static const char suffixes[] = "kmgKMG";
    static const int64_t factors[] = {1000, 1000000, 1000000000, 1 << 10, 1 << 20, 1 << 30};
    char *end = NULL;
    errno = 0;
    *value = strtoll(text, &end, 10);
    bool has_digits = end != text, overflows = errno == ERANGE;
    int64_t numerator = 0, denominator = 1;
    if (*end == '.' && !strchr(text, '-'))
        for (end++; isdigit((unsigned char)*end) && denominator < factors[2]; end++, denominator *= 10)
            numerator = numerator * 10 + (*end - '0');
    const char *suffix = *end ? strchr(suffixes, *end) : NULL;
    int64_t factor = suffix ? factors[suffix - suffixes] : 1;
    if (!has_digits || end[suffix ? 1 : 0] || numerator * factor % denominator)
        return pd_fail(err, PD_INVALID, "must be a whole number");
    if (overflows || __builtin_mul_overflow(*value, factor, value) ||
        __builtin_add_overflow(*value, numerator * factor / denominator, value))
        return pd_fail(err, PD_INVALID, "must fit in 64 bits");
    return PD_OK;
}

static pd_status store_whole(target to, const char *text, bool check, pd_error *err) {
    int64_t value = 0;
    PD_TRY(parse_whole(text, &value, err));
    double type_max = to.flag->type == PD_FIELD_U32 ? (double)UINT32_MAX : HUGE_VAL;
    if (check) PD_TRY(check_range(to.flag, (double)value, type_max, err));
    if (to.flag->type == PD_FIELD_U32) *(uint32_t *)to.field = (uint32_t)value;
    if (to.flag->type == PD_FIELD_U64) *(uint64_t *)to.field = (uint64_t)value;
    if (to.flag->type == PD_FIELD_OPTIONAL_INT) *(pd_optional_int *)to.field = (pd_optional_int){true, value};
    return PD_OK;
}

static pd_status store_real(target to, const char *text, bool check, pd_error *err) {
    char *end = NULL;
    double value = strtod(text, &end);
    if (end == text || *end || !isfinite(value)) return pd_fail(err, PD_INVALID, "must be a finite number");
    if (check) PD_TRY(check_range(to.flag, value, INFINITY, err));
    if (to.flag->type == PD_FIELD_REAL) *(double *)to.field = value;
    if (to.flag->type == PD_FIELD_OPTIONAL_REAL) *(pd_optional_real *)to.field = (pd_optional_real){true, value};
    return PD_OK;
}

static pd_status find_choice(const char *choices, const char *text, uint32_t *position, pd_error *err) {
    *position = 0;
    for (const char *at = choices; *at; ++*position) {
        size_t length = strcspn(at, "|");
        if (pd_str_is((pd_str){at, length}, text)) return PD_OK;
        at += length + (at[length] == '|');
    }
    return pd_fail(err, PD_INVALID, "must be one of %s", choices);
}

static pd_status store_switch(bool *field, const char *text, pd_error *err) {
    *field = strcasecmp(text, "true") == 0 || strcmp(text, "1") == 0;
    if (*field || strcasecmp(text, "false") == 0 || strcmp(text, "0") == 0) return PD_OK;
    return pd_fail(err, PD_INVALID, "must be true or false");
}

static pd_status append_text(pd_text_list *list, const char *text, pd_error *err) {
    const char **items = realloc(list->items, (list->count + 1) * sizeof *items);
    if (!items) return pd_fail_no_memory(err);
    items[list->count++] = text;
    list->items = items;
    return PD_OK;
}

static pd_status store(target to, const char *text, bool check, pd_error *err) {
    uint32_t position = 0;
    if (to.flag->zero_words && find_choice(to.flag->zero_words, text, &position, NULL) == PD_OK) {
        *(uint32_t *)to.field = 0;
        return PD_OK;
    }
    if (to.flag->choices) PD_TRY(find_choice(to.flag->choices, text, &position, err));
    if (to.flag->choices && to.flag->type == PD_FIELD_U32) {
        *(uint32_t *)to.field = position;
        return PD_OK;
    }
    switch (to.flag->type) {
    case PD_FIELD_SWITCH: return store_switch(to.field, text, err);
    case PD_FIELD_TEXT: *(const char **)to.field = text; return PD_OK;
    case PD_FIELD_TEXT_LIST: return append_text(to.field, text, err);
    case PD_FIELD_REAL:
    case PD_FIELD_OPTIONAL_REAL: return store_real(to, text, check, err);
    default: return store_whole(to, text, check, err);
    }
}

/* Stores what a user wrote. `dashes` and `name` say where, for the message. */
static pd_status store_given(target to, const char *dashes, const char *name, const char *text, pd_error *err) {
    pd_status status = store(to, text, true, err);
    if (status == PD_INVALID) return pd_fail(err, status, "%s%s %s, not '%s'", dashes, name, err->message, text);
    return status;
}

enum { MAX_FLAGS = 256 };

typedef struct {
    const pd_command *command;
    void *options;
    char **next, **end; /* the arguments still to read */
    size_t n_operands;
    bool given[MAX_FLAGS];
} parser;

static bool spells(pd_str typed, const char *name) {
    if (!name || typed.size != strlen(name)) return false;
    for (size_t i = 0; i < typed.size; i++)
        if ((typed.data[i] == '_' ? '-' : typed.data[i]) != name[i]) return false;
    return true;
}

static pd_status fail_unknown(const parser *p, const char *argument, pd_str name, pd_error *err) {
    pd_suggestion suggestion = {.typed = name};
    bool negated = name.size > 3 && spells((pd_str){name.data, 3}, "no-");
    if (negated) suggestion.typed = (pd_str){name.data + 3, name.size - 3};
    target at;
    for (size_t i = 0; (at = target_at(p->command, p->options, i)).flag; i++)
        if (!pd_flag_is_operand(at.flag) && (!negated || at.flag->type == PD_FIELD_SWITCH))
            pd_suggestion_offer(&suggestion, at.flag->name);
    int shown = (int)strcspn(argument, "="); /* the value may be a key */
    if (!suggestion.best) return pd_fail(err, PD_INVALID, "unknown flag %.*s", shown, argument);
    return pd_fail(err, PD_INVALID, "unknown flag %.*s; did you mean --%s%s?", shown, argument, negated ? "no-" : "",
                   suggestion.best);
}

static pd_status read_value(parser *p, target to, bool negated, const char *attached, pd_error *err) {
    const char *name = to.flag->name;
    if (negated && attached) return pd_fail(err, PD_INVALID, "--no-%s takes no value", name);
    if (attached) return store_given(to, "--", name, attached, err);
    if (to.flag->type == PD_FIELD_SWITCH) return store_switch(to.field, negated ? "false" : "true", err);
    if (p->next == p->end || strncmp(*p->next, "--", 2) == 0)
        return pd_fail(err, PD_INVALID, "--%s needs a value", name);
    do PD_TRY(store_given(to, "--", name, *p->next++, err));
    while (to.flag->takes_several && p->next < p->end && **p->next != '-');
    return PD_OK;
}

static pd_status read_flag(parser *p, const char *argument, pd_error *err) {
    bool is_long = argument[1] == '-';
    const char *start = argument + (is_long ? 2 : 1);
    pd_str name = {start, strcspn(start, "=")};
    const char *attached = start[name.size] ? start + name.size + 1 : NULL;
    bool has_no = is_long && name.size > 3 && spells((pd_str){start, 3}, "no-");
    target at;
    for (size_t i = 0; (at = target_at(p->command, p->options, i)).flag; i++) {
        if (pd_flag_is_operand(at.flag)) continue;
        bool plain =
            (is_long && spells(name, at.flag->name)) || ((is_long || name.size <= 2) && spells(name, at.flag->alias));
        bool negated =
            has_no && at.flag->type == PD_FIELD_SWITCH && spells((pd_str){start + 3, name.size - 3}, at.flag->name);
        if (!plain && !negated) continue;
        p->given[i] = true;
        return read_value(p, at, negated, attached, err);
    }
    return fail_unknown(p, argument, name, err);
}

static pd_status read_operand(parser *p, const char *argument, pd_error *err) {
    target at = target_at(p->command, p->options, p->n_operands);
    if (!at.flag || !pd_flag_is_operand(at.flag)) return pd_fail(err, PD_INVALID, "unexpected argument '%s'", argument);
    p->given[p->n_operands] = true;
    if (at.flag->type != PD_FIELD_TEXT_LIST) p->n_operands++;
    return store_given(at, "", at.flag->name, argument, err);
}

static bool is_overruled(const parser *p, const pd_flag *flag) {
    target rival;
    uint32_t position = 0;
    for (size_t i = 0; flag->yields_to && (rival = target_at(p->command, p->options, i)).flag; i++)
        if (p->given[i] && find_choice(flag->yields_to, rival.flag->name, &position, NULL) == PD_OK) return true;
    return false;
}

/* Several values take JSON, since a key or a stop string may hold any separator. An empty list counts as one value, so
 * that it cannot stand for "no keys" and leave a port unlocked. */
static pd_status store_inherited(target to, const char *variable, const char *text, pd_error *err) {
    if (to.flag->type == PD_FIELD_TEXT_LIST) {
        pd_text_list *list = to.field;
        if (pd_text_list_from_json(text, list, err) == PD_NO_MEMORY) return PD_NO_MEMORY;
        if (list->count) return PD_OK;
    }
    return store_given(to, "", variable, text, err);
}

static pd_status fill_in_the_rest(const parser *p, pd_error *err) {
    target at;
    for (size_t i = 0; (at = target_at(p->command, p->options, i)).flag; i++) {
        if (p->given[i]) continue;
        pd_variable variable = pd_variable_of(at.flag);
        const char *inherited = is_overruled(p, at.flag) ? NULL : pd_variable_read(&variable);
        if (inherited)
            PD_TRY(store_inherited(at, variable.name, inherited, err));
        else if (at.flag->required)
            return pd_fail(err, PD_INVALID, "%s%s is missing", pd_flag_is_operand(at.flag) ? "" : "--", at.flag->name);
        else if (at.flag->preset)
            PD_TRY(store(at, at.flag->preset, false, err));
    }
    return PD_OK;
}

pd_status pd_flags_parse(const pd_command *command, int argc, char **argv, void *options, bool *wants_help,
                         pd_error *err) {
    PD_ASSERT(!target_at(command, options, MAX_FLAGS).flag);
    parser p = {.command = command, .options = options, .next = argv, .end = argv + argc};
    *wants_help = false;
    for (bool only_operands = false; p.next < p.end;) {
        const char *argument = *p.next++;
        if (only_operands || argument[0] != '-' || !argument[1]) {
            PD_TRY(read_operand(&p, argument, err));
        } else if (strcmp(argument, "--") == 0) {
            only_operands = true;
        } else if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0) {
            *wants_help = true;
            return PD_OK;
        } else {
            PD_TRY(read_flag(&p, argument, err));
        }
    }
    return fill_in_the_rest(&p, err);
}

void pd_flags_release(const pd_command *command, void *options) {
    target at;
    for (size_t i = 0; (at = target_at(command, options, i)).flag; i++) {
        if (at.flag->type != PD_FIELD_TEXT_LIST) continue;
        pd_text_list *list = at.field;
        free(list->items);
        *list = (pd_text_list){0};
    }
}
