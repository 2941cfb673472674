#include "text/grammar/numbers.h"

#include "base/math.h"
#include "text/grammar/regex.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DIGITS = 20, MAX_EXPONENT = 307, DECIMAL_BYTES = 400 };

bool pd_number_range_has(const pd_number_range *range, long double value) {
    if (!range->has_fractions && fmodl(value, PD_MAX(range->divisor, 1)) != 0) return false;
    return (range->low.is_exclusive ? value > range->low.value : value >= range->low.value) &&
           (range->high.is_exclusive ? value < range->high.value : value <= range->high.value);
}

static pd_language after(pd_languages *pool, const char *prefix, pd_language rest) {
    return pd_language_after(pool, pd_str_of(prefix), rest);
}

/* A state that reads a digit, and compares it with this one. */
static void add_comparison(pd_languages *pool, pd_language from, char digit, pd_language less, pd_language equal,
                           pd_language greater) {
    pd_language_add_arc(pool, from, '0', (uint32_t)digit - 1, less);
    pd_language_add_arc(pool, from, (uint32_t)digit, (uint32_t)digit, equal);
    pd_language_add_arc(pool, from, (uint32_t)digit + 1, '9', greater);
}

static pd_language before_digit(pd_languages *pool, uint32_t label, pd_language rest) {
    pd_language state = pd_language_new(pool, label);
    pd_language_add_arc(pool, state, '0', '9', rest);
    return state;
}

/* Of the well-formed decimals without a sign, those above `decimal`, whose fraction ends in no zero. */
static pd_language above(pd_languages *pool, const char *decimal, bool or_equal) {
    size_t n_whole = strcspn(decimal, "."), size = strlen(decimal);
    pd_work_spend(pool->work, size * 16);
    pd_language fraction = pd_language_new(pool, or_equal);
    add_comparison(pool, fraction, '0', PD_NO_TEXT, fraction, PD_ANY_TEXT);
    for (size_t i = size; i-- > n_whole + 1;) {
        pd_language state = pd_language_new(pool, PD_REJECTED);
        add_comparison(pool, state, decimal[i], PD_NO_TEXT, fraction, PD_ANY_TEXT);
        fraction = state;
    }
    /* By how the digits so far compare. One digit too many makes any of them greater. */
    pd_language less = before_digit(pool, PD_REJECTED, PD_ANY_TEXT), greater = PD_ANY_TEXT;
    pd_language equal = pd_language_new(pool, or_equal && size == n_whole);
    pd_language_add_arc(pool, equal, '.', '.', fraction);
    pd_language_add_arc(pool, equal, '0', '9', PD_ANY_TEXT);
    for (size_t i = n_whole; i--;) {
        pd_language state = pd_language_new(pool, PD_REJECTED);
        add_comparison(pool, state, decimal[i], less, equal, greater);
        equal = state;
        less = before_digit(pool, PD_REJECTED, less);
        greater = before_digit(pool, PD_REJECTED, greater);
    }
    return equal;
}

/* An integer exactly, and anything else as the shortest decimal that reads back as the same double. */
static void write_decimal(pd_work *work, long double value, char out[DECIMAL_BYTES]) {
    pd_work_spend(work, 4000);
    int n_decimals = 0;
    for (int precision = 0; value != floorl(value) && precision < DBL_DECIMAL_DIG; precision++) {
        snprintf(out, DECIMAL_BYTES, "%.*e", precision, (double)value);
        n_decimals = precision - (int)strtol(strchr(out, 'e') + 1, NULL, 10);
        if (strtod(out, NULL) == (double)value) break;
    }
    snprintf(out, DECIMAL_BYTES, "%.*Lf", n_decimals, fabsl(value));
}

/* The functions from here on take 0 <= low <= high, and write no sign. */
typedef pd_language magnitudes(pd_languages *pool, long double low, long double high);

static pd_language digit_run(pd_languages *pool, size_t max_digits, pd_language rest) {
    pd_language run = rest;
    for (size_t i = 0; i < max_digits; i++) run = pd_language_or(pool, before_digit(pool, PD_REJECTED, run), rest);
    return run;
}

static pd_language nonzero_then(pd_languages *pool, pd_language rest) {
    pd_language state = pd_language_new(pool, PD_REJECTED);
    pd_language_add_arc(pool, state, '1', '9', rest);
    return state;
}

static pd_language fraction_then(pd_languages *pool, pd_language rest) {
    return after(pool, ".", before_digit(pool, PD_REJECTED, digit_run(pool, MAX_DIGITS - 1, rest)));
}

static pd_language decimals(pd_languages *pool, long double low, long double high, pd_language rest) {
    char text[DECIMAL_BYTES];
    write_decimal(pool->work, low, text);
    pd_language whole = nonzero_then(pool, digit_run(pool, PD_MAX(strcspn(text, "."), MAX_DIGITS - 1), rest));
    pd_language language = pd_language_or(pool, whole, after(pool, "0", rest));
    if (low > 0) language = pd_language_and(pool, language, above(pool, text, true));
    if (isinf(high)) return language;
    write_decimal(pool->work, high, text);
    return pd_language_without(pool, language, above(pool, text, false));
}

static pd_language integers(pd_languages *pool, long double low, long double high) {
    return decimals(pool, low, high, pd_language_new(pool, PD_ACCEPTED));
}

/* Exponents are often written with two digits. */
static pd_language padded_integers(pd_languages *pool, long double low, long double high) {
    pd_language plain = integers(pool, low, high);
    return pd_language_or(pool, plain, after(pool, "0", plain));
}

static pd_language with_sign(pd_languages *pool, magnitudes *write, long double low, long double high) {
    if (low > high) return PD_NO_TEXT;
    pd_language positive = high >= 0 ? write(pool, PD_MAX(low, 0), high) : PD_NO_TEXT;
    pd_language negative = low < 0 ? write(pool, PD_MAX(-high, 0), -low) : PD_NO_TEXT;
    return pd_language_or(pool, positive, after(pool, "-", negative));
}

static double power_of_ten(int exponent) {
    char text[16];
    snprintf(text, sizeof text, "1e%d", exponent);
    return strtod(text, NULL);
}

/* As 2.5e-07, for each exponent whose numbers all lie in the range. */
static pd_language scientific(pd_languages *pool, long double low, long double high) {
    int first = (int)fminl(fmaxl(floorl(log10l(low)), -MAX_EXPONENT), MAX_EXPONENT);
    int last = (int)fminl(fmaxl(ceill(log10l(high)), -MAX_EXPONENT), MAX_EXPONENT);
    while (first <= last && power_of_ten(first) < low) first++;
    while (first <= last && power_of_ten(last + 1) > high) last--;
    if (first > last) return PD_NO_TEXT;
    pd_language exponent = with_sign(pool, padded_integers, first, last);
    if (last >= 0)
        exponent = pd_language_or(pool, exponent, after(pool, "+", padded_integers(pool, PD_MAX(first, 0), last)));
    exponent = pd_language_or(pool, after(pool, "e", exponent), after(pool, "E", exponent));
    return nonzero_then(pool, pd_language_or(pool, exponent, fraction_then(pool, exponent)));
}

static pd_language reals(pd_languages *pool, long double low, long double high) {
    pd_language plain = decimals(pool, low, high, fraction_then(pool, pd_language_new(pool, PD_ACCEPTED)));
    return pd_language_or(pool, plain, scientific(pool, low, high));
}

static pd_language multiples(pd_languages *pool, uint32_t divisor) {
    pd_language zero = pool->states.n; /* a state for each remainder */
    pd_work_spend(pool->work, (size_t)divisor * 40);
    for (uint32_t remainder = 0; remainder < divisor; remainder++) {
        pd_language state = pd_language_new(pool, remainder == 0);
        if (remainder == 0) pd_language_add_arc(pool, state, '-', '-', state);
        for (uint32_t digit = 0; digit < 10; digit++)
            pd_language_add_arc(pool, state, '0' + digit, '0' + digit, zero + (remainder * 10 + digit) % divisor);
    }
    return zero;
}

/* The least integer, and the least double, that a lower bound admits. */
static long double least_integer(pd_bound low) { return low.is_exclusive ? floorl(low.value) + 1 : ceill(low.value); }

static double least_double(pd_bound low) {
    double value = (double)low.value;
    return value < low.value || (value == low.value && low.is_exclusive) ? nextafter(value, INFINITY) : value;
}

pd_language pd_number_range_language(pd_languages *pool, const pd_number_range *range) {
    pd_bound low = range->low, negated_high = {-range->high.value, range->high.is_exclusive};
    pd_language language = with_sign(pool, integers, least_integer(low), -least_integer(negated_high));
    if (range->divisor) return pd_language_and(pool, language, multiples(pool, range->divisor));
    if (!range->has_fractions) return language;
    if (least_double(low) < INFINITY && least_double(negated_high) < INFINITY)
        language =
            pd_language_or(pool, language, with_sign(pool, reals, least_double(low), -least_double(negated_high)));
    if (!isinf(low.value) || !isinf(negated_high.value)) return language;
    pd_str any_exponent = pd_str_of("-?(0|[1-9][0-9]{0,19})(\\.[0-9]{1,20})?[eE][-+]?[0-9]{1,2}");
    return pd_language_or(pool, language, pd_regex_whole(pool, any_exponent));
}
