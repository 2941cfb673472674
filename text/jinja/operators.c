#include "text/jinja/operators.h"

#include <math.h>
#include <string.h>

const char *pd_jj_operator_spelling(pd_jj_operator op) {
    static const char *const SPELLINGS[] = {"==", "!=", "<", "<=", ">", ">=", "in", "not in",
                                            "+",  "-",  "~", "*",  "/", "//", "%",  "**"};
    return SPELLINGS[op];
}

size_t pd_jj_find(pd_jj_run *run, pd_str text, pd_str needle) {
    const char *found = memmem(text.data, text.size, needle.data, needle.size);
    pd_jj_spend(run, (found ? (size_t)(found - text.data) + needle.size : text.size) / 16);
    return found ? (size_t)(found - text.data) : PD_JJ_NOT_FOUND;
}

size_t pd_jj_find_last(pd_jj_run *run, pd_str text, pd_str needle) {
    for (size_t end = text.size + 1; end-- > needle.size;) {
        pd_jj_spend(run, 1 + needle.size / 64);
        if (memcmp(text.data + end - needle.size, needle.data, needle.size) == 0) return end - needle.size;
    }
    return PD_JJ_NOT_FOUND;
}

pd_jj_value pd_jj_unpack(pd_jj_run *run, pd_jj_value iterable, size_t count) {
    pd_jj_value list = pd_jj_to_list(run, iterable);
    if (list.size != count) pd_jj_fail(run, "cannot unpack %u values into %zu", list.size, count);
    return list;
}

static bool contains(pd_jj_run *run, pd_jj_value container, pd_jj_value item) {
    if (container.kind == PD_JJ_STRING)
        return pd_jj_find(run, pd_jj_text(container), pd_jj_need_text(run, item)) != PD_JJ_NOT_FOUND;
    if (container.kind == PD_JJ_DICT) return pd_jj_dict_find(run, container.dict, item) != NULL;
    pd_jj_value list = pd_jj_to_list(run, container);
    for (size_t i = 0; i < list.size; i++) {
        if (!pd_jj_equal(run, list.items[i], item)) continue;
        if (container.kind == PD_JJ_GENERATOR) *container.remaining = pd_jj_part(list, i + 1, list.size);
        return true;
    }
    return false;
}

static bool compare(pd_jj_run *run, pd_jj_operator op, pd_jj_value a, pd_jj_value b) {
    if (op == PD_JJ_EQUAL || op == PD_JJ_NOT_EQUAL) return pd_jj_equal(run, a, b) == (op == PD_JJ_EQUAL);
    if (op == PD_JJ_IN || op == PD_JJ_NOT_IN) return contains(run, b, a) == (op == PD_JJ_IN);
    pd_jj_ordering order = pd_jj_order(run, a, b);
    if (order == PD_JJ_SAME) return op == PD_JJ_LESS_EQUAL || op == PD_JJ_GREATER_EQUAL;
    return order == (op == PD_JJ_LESS || op == PD_JJ_LESS_EQUAL ? PD_JJ_BELOW : PD_JJ_ABOVE);
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent /= 2) {
        if (exponent % 2 && __builtin_mul_overflow(*result, base, result)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

/* Division rounds down and the remainder has the divisor's sign, unlike in C. */
static pd_jj_value integer_arithmetic(pd_jj_run *run, pd_jj_operator op, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflows = false;
    if (op == PD_JJ_ADD) {
        overflows = __builtin_add_overflow(a, b, &result);
    } else if (op == PD_JJ_SUBTRACT) {
        overflows = __builtin_sub_overflow(a, b, &result);
    } else if (op == PD_JJ_MULTIPLY || (op == PD_JJ_FLOOR_DIVIDE && b == -1)) {
        overflows = __builtin_mul_overflow(a, b, &result);
    } else if (op == PD_JJ_POWER) {
        overflows = power_overflows(a, b, &result);
    } else if (b == 0) {
        pd_jj_fail(run, "division by zero");
    } else if (b != -1) {
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = op == PD_JJ_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    if (overflows) pd_jj_fail(run, "the integer does not fit in 64 bits");
    return pd_jj_int(result);
}

static double real_arithmetic(pd_jj_run *run, pd_jj_operator op, double a, double b) {
    if (op == PD_JJ_ADD) return a + b;
    if (op == PD_JJ_SUBTRACT) return a - b;
    if (op == PD_JJ_MULTIPLY) return a * b;
    if (op == PD_JJ_POWER) {
        double power = pow(a, b);
        if (!isfinite(power) && isfinite(a) && isfinite(b)) pd_jj_fail(run, "the power is not a finite real number");
        return power;
    }
    if (b == 0) pd_jj_fail(run, "division by zero");
    if (op == PD_JJ_DIVIDE) return a / b;
    double remainder = fmod(a, b);
    bool rounded_up = remainder != 0 && (remainder < 0) != (b < 0);
    if (op == PD_JJ_MODULO) return copysign(remainder + (rounded_up ? b : 0), b);
    return copysign(round((a - remainder) / b) - rounded_up, a / b);
}

static pd_jj_value repeat(pd_jj_run *run, pd_jj_value sequence, int64_t count) {
    if (sequence.kind == PD_JJ_STRING) {
        size_t start = run->out.size;
        pd_jj_put_repeated(run, pd_jj_text(sequence), count);
        return pd_jj_marked(pd_jj_take(run, start), sequence.is_markup);
    }
    if (count <= 0 || !sequence.size) return pd_jj_empty(sequence.kind);
    size_t size = sequence.size * sizeof *sequence.items;
    pd_jj_value *items = pd_jj_allocate(run, (size_t)count, size);
    for (int64_t i = 0; i < count; i++) memcpy(items + i * sequence.size, sequence.items, size);
    return pd_jj_sequence(sequence.kind, items, (size_t)count * sequence.size);
}

static bool can_be_joined(pd_jj_value value) { return value.kind >= PD_JJ_STRING && value.kind <= PD_JJ_TUPLE; }

pd_jj_value pd_jj_operate(pd_jj_run *run, pd_jj_operator op, pd_jj_value a, pd_jj_value b) {
    if (op <= PD_JJ_NOT_IN) return pd_jj_bool(compare(run, op, a, b));
    if (op == PD_JJ_JOIN) return pd_jj_concat(run, pd_jj_to_string(run, a), pd_jj_to_string(run, b));
    if (pd_jj_is_integer(a) && pd_jj_is_integer(b) && op != PD_JJ_DIVIDE && (op != PD_JJ_POWER || b.integer >= 0))
        return integer_arithmetic(run, op, a.integer, b.integer);
    if (pd_jj_is_number(a) && pd_jj_is_number(b))
        return pd_jj_float(real_arithmetic(run, op, pd_jj_need_real(run, a), pd_jj_need_real(run, b)));
    if (op == PD_JJ_ADD && a.kind == b.kind && can_be_joined(a)) {
        if (!a.is_markup && !b.is_markup) return pd_jj_concat(run, a, b);
        return pd_jj_marked(pd_jj_concat(run, pd_jj_escape(run, a), pd_jj_escape(run, b)), true);
    }
    if (op == PD_JJ_MULTIPLY && can_be_joined(a) && pd_jj_is_integer(b)) return repeat(run, a, b.integer);
    if (op == PD_JJ_MULTIPLY && can_be_joined(b) && pd_jj_is_integer(a)) return repeat(run, b, a.integer);
    if (op == PD_JJ_MODULO && a.kind == PD_JJ_STRING) return pd_jj_percent_format(run, a, b);
    pd_jj_need_defined(run, a);
    pd_jj_need_defined(run, b);
    pd_jj_fail(run, "cannot apply %s to %s and %s", pd_jj_operator_spelling(op), pd_jj_type_name(a),
               pd_jj_type_name(b));
}

pd_jj_value pd_jj_negate(pd_jj_run *run, pd_jj_value number) {
    return pd_jj_is_integer(number) ? integer_arithmetic(run, PD_JJ_SUBTRACT, 0, number.integer)
                                    : pd_jj_float(-pd_jj_need_real(run, number));
}

pd_jj_value pd_jj_truncate(pd_jj_run *run, double real) {
    if (!(real >= -0x1p63 && real < 0x1p63)) pd_jj_fail(run, "the integer does not fit in 64 bits");
    return pd_jj_int((int64_t)real);
}
