/* Jinja's tests: what may follow `is`. */
#include "text/jinja/builtins.h"
#include "text/jinja/unicode.h"

#define KIND(kind) (1 << (kind))

static PD_JJ_BUILTIN(has_kind) { return pd_jj_bool(call->variant & KIND(self.kind)); }
static PD_JJ_BUILTIN(is_iterable) { return pd_jj_bool(pd_jj_is_iterable(self) || self.kind == PD_JJ_LOOP); }
static PD_JJ_BUILTIN(is_escaped) { return pd_jj_bool(self.is_markup); }
static PD_JJ_BUILTIN(is_bool) { return pd_jj_bool(self.kind == PD_JJ_BOOL && self.integer == call->variant); }
static PD_JJ_BUILTIN(compares) { return pd_jj_operate(run, (pd_jj_operator)call->variant, self, call->arg[0]); }

static PD_JJ_BUILTIN(has_case) {
    return pd_jj_bool(pd_jj_has_case(run, pd_jj_text(pd_jj_to_string(run, self)), (pd_jj_case)call->variant));
}

static PD_JJ_BUILTIN(has_remainder) {
    pd_jj_value divisor = call->arg[0].kind == PD_JJ_ABSENT ? pd_jj_int(2) : call->arg[0];
    return pd_jj_bool(pd_jj_equal(run, pd_jj_operate(run, PD_JJ_MODULO, self, divisor), pd_jj_int(call->variant)));
}

static PD_JJ_BUILTIN(is_same) {
    pd_jj_value other = call->arg[0];
    if (self.kind != other.kind || self.kind == PD_JJ_UNDEFINED) return pd_jj_bool(false);
    if (self.kind <= PD_JJ_STRING) return pd_jj_bool(pd_jj_equal(run, self, other));
    return pd_jj_bool(self.items == other.items && self.size == other.size);
}

static PD_JJ_BUILTIN(names_builtin) {
    return pd_jj_bool(self.kind == PD_JJ_STRING &&
                      (call->variant ? pd_jj_find_test : pd_jj_find_filter)(pd_jj_text(self)));
}

const pd_jj_builtin pd_jj_tests[] = {
    {"defined", has_kind, "", ~KIND(PD_JJ_UNDEFINED)},
    {"undefined", has_kind, "", KIND(PD_JJ_UNDEFINED)},
    {"none", has_kind, "", KIND(PD_JJ_NONE)},
    {"boolean", has_kind, "", KIND(PD_JJ_BOOL)},
    {"integer", has_kind, "", KIND(PD_JJ_INT)},
    {"float", has_kind, "", KIND(PD_JJ_FLOAT)},
    {"number", has_kind, "", KIND(PD_JJ_BOOL) | KIND(PD_JJ_INT) | KIND(PD_JJ_FLOAT)},
    {"string", has_kind, "", KIND(PD_JJ_STRING)},
    {"mapping", has_kind, "", KIND(PD_JJ_DICT)},
    {"sequence", has_kind, "",
     KIND(PD_JJ_STRING) | KIND(PD_JJ_LIST) | KIND(PD_JJ_TUPLE) | KIND(PD_JJ_RANGE) | KIND(PD_JJ_DICT) |
         KIND(PD_JJ_UNDEFINED)},
    {"callable", has_kind, "", KIND(PD_JJ_FUNCTION) | KIND(PD_JJ_MACRO) | KIND(PD_JJ_LOOP) | KIND(PD_JJ_UNDEFINED)},
    {"iterable", is_iterable, "", 0},
    {"escaped", is_escaped, "", 0},
    {"true", is_bool, "", true},
    {"false", is_bool, "", false},
    {"lower", has_case, "", PD_JJ_LOWER},
    {"upper", has_case, "", PD_JJ_UPPER},
    {"even", has_remainder, "", 0},
    {"odd", has_remainder, "", 1},
    {"divisibleby", has_remainder, "num", 0},
    {"sameas", is_same, "other", 0},
    {"filter", names_builtin, "", false},
    {"test", names_builtin, "", true},
    {"in", compares, "seq", PD_JJ_IN},
    {"==", compares, "other", PD_JJ_EQUAL},
    {"eq", compares, "other", PD_JJ_EQUAL},
    {"equalto", compares, "other", PD_JJ_EQUAL},
    {"!=", compares, "other", PD_JJ_NOT_EQUAL},
    {"ne", compares, "other", PD_JJ_NOT_EQUAL},
    {"<", compares, "other", PD_JJ_LESS},
    {"lt", compares, "other", PD_JJ_LESS},
    {"lessthan", compares, "other", PD_JJ_LESS},
    {"<=", compares, "other", PD_JJ_LESS_EQUAL},
    {"le", compares, "other", PD_JJ_LESS_EQUAL},
    {">", compares, "other", PD_JJ_GREATER},
    {"gt", compares, "other", PD_JJ_GREATER},
    {"greaterthan", compares, "other", PD_JJ_GREATER},
    {">=", compares, "other", PD_JJ_GREATER_EQUAL},
    {"ge", compares, "other", PD_JJ_GREATER_EQUAL},
    {0},
};
