/* The filters that make or change numbers. */
#include "text/jinja/builtins.h"
#include "text/jinja/lexer.h"

#include <math.h>

static PD_JJ_BUILTIN(absolute) {
    if (!pd_jj_is_integer(self)) return pd_jj_float(fabs(pd_jj_need_real(run, self)));
    return self.integer < 0 ? pd_jj_negate(run, self) : pd_jj_int(self.integer);
}

/* PD_JJ_ABSENT if the value is no number and spells none. */
static pd_jj_value as_real(pd_jj_run *run, pd_jj_value value) {
    pd_jj_need_defined(run, value);
    if (pd_jj_is_number(value)) return pd_jj_float(pd_jj_need_real(run, value));
    return value.kind == PD_JJ_STRING ? pd_jj_parse_real(run, pd_jj_text(value)) : (pd_jj_value){.kind = PD_JJ_ABSENT};
}

static pd_jj_value given_or(pd_jj_value value, pd_jj_value fallback) {
    return value.kind == PD_JJ_ABSENT ? fallback : value;
}

static PD_JJ_BUILTIN(to_float) { return given_or(as_real(run, self), given_or(call->arg[0], pd_jj_float(0))); }

static PD_JJ_BUILTIN(to_int) {
    if (pd_jj_is_integer(self)) return pd_jj_int(self.integer);
    if (self.kind == PD_JJ_STRING) {
        pd_jj_value integer =
            pd_jj_parse_int(run, pd_jj_text(self), pd_jj_need_int(run, pd_jj_or(call->arg[1], pd_jj_int(10))));
        if (integer.kind == PD_JJ_INT) return integer;
    }
    pd_jj_value real = as_real(run, self);
    return real.kind == PD_JJ_FLOAT && isfinite(real.real) ? pd_jj_truncate(run, real.real)
                                                           : given_or(call->arg[0], pd_jj_int(0));
}

/* Halves go to the even side, judged by the exact value, which is what printf does too. */
static pd_jj_value round_to_nearest(pd_jj_run *run, pd_jj_value number, int64_t digits) {
    enum { MAX_DIGITS = 308 };
    double real = pd_jj_need_real(run, number);
    if (digits < 0) {
        double unit = pow(10, fmin(-(double)digits, MAX_DIGITS)), rounded = nearbyint(real / unit) * unit;
        return number.kind == PD_JJ_FLOAT ? pd_jj_float(rounded) : pd_jj_truncate(run, rounded);
    }
    if (number.kind != PD_JJ_FLOAT) return pd_jj_int(number.integer);
    if (digits > MAX_DIGITS) return number;
    return pd_jj_parse_real(
        run, pd_jj_text(pd_jj_percent_format(run, pd_jj_cstring("%.*f"), pd_jj_pair(run, pd_jj_int(digits), number))));
}

static PD_JJ_BUILTIN(round_number) {
    int64_t digits = pd_jj_need_int(run, pd_jj_or(call->arg[0], pd_jj_int(0)));
    pd_str method = pd_jj_need_text(run, pd_jj_or(call->arg[1], pd_jj_cstring("common")));
    if (pd_str_is(method, "common")) return round_to_nearest(run, self, digits);
    if (!pd_str_is(method, "ceil") && !pd_str_is(method, "floor"))
        pd_jj_fail(run, "round's method is common, ceil or floor");
    double scale = pow(10, (double)digits), scaled = pd_jj_need_real(run, self) * scale;
    return pd_jj_float((pd_str_is(method, "ceil") ? ceil(scaled) : floor(scaled)) / scale + 0.0);
}

const pd_jj_builtin pd_jj_number_filters[] = {
    {"abs", absolute, "", 0},
    {"float", to_float, "default?", 0},
    {"int", to_int, "default? base?", 0},
    {"round", round_number, "precision? method?", 0},
    {0},
};
