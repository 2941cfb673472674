/* Strings and numbers in Python's notation. */
#include "text/jinja/lexer.h"
#include "text/jinja/unicode.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_BASE = 36, MAX_CODE_POINT = 0x10ffff };

static int lower_at(pd_str text, size_t at) { return at < text.size ? tolower((uint8_t)text.data[at]) : 0; }

/* MAX_BASE if there is no digit. */
static int digit_at(pd_str text, size_t at) {
    int byte = lower_at(text, at);
    if (isdigit(byte)) return byte - '0';
    return byte >= 'a' && byte <= 'z' ? byte - 'a' + 10 : MAX_BASE;
}

static uint32_t read_code(pd_jj_run *run, pd_str text, size_t *at, int base, int min_digits, int max_digits) {
    uint32_t code = 0;
    int count = 0;
    for (; count < max_digits && digit_at(text, *at) < base; count++)
        code = code * (uint32_t)base + (uint32_t)digit_at(text, (*at)++);
    if (count < min_digits || code > MAX_CODE_POINT) pd_jj_fail(run, "a string has a malformed escape");
    return code;
}

/* `*at` is just past the backslash. */
static void put_escaped(pd_jj_run *run, pd_str text, size_t *at) {
    static const char MEANINGS[128] = {['a'] = '\a', ['b'] = '\b', ['f'] = '\f',  ['n'] = '\n',  ['r'] = '\r',
                                       ['t'] = '\t', ['v'] = '\v', ['\\'] = '\\', ['\''] = '\'', ['"'] = '"'};
    bool is_octal = digit_at(text, *at) < 8;
    uint32_t letter = is_octal ? 0 : pd_jj_next_char(text, at);
    int n_hex_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (is_octal) {
        pd_jj_put_char(run, read_code(run, text, at, 8, 1, 3));
    } else if (n_hex_digits) {
        pd_jj_put_char(run, read_code(run, text, at, 16, n_hex_digits, n_hex_digits));
    } else if (letter == 'N') {
        pd_jj_fail(run, "escapes by name (\\N) are not supported");
    } else if (letter >= sizeof MEANINGS) {
        pd_jj_put_code_escape(run, letter); /* a side effect of how Jinja decodes strings */
    } else if (MEANINGS[letter]) {
        pd_jj_put_char(run, (uint8_t)MEANINGS[letter]);
    } else if (letter != '\n') {
        pd_jj_puts(run, "\\");
        pd_jj_put_char(run, letter);
    }
}

pd_jj_value pd_jj_read_string(pd_jj_run *run, pd_str text, size_t *size) {
    size_t start = run->out.size, at = 1;
    while (at < text.size && text.data[at] != text.data[0]) {
        uint32_t code = pd_jj_next_char(text, &at);
        if (code == '\\' && at < text.size)
            put_escaped(run, text, &at);
        else
            pd_jj_put_char(run, code);
    }
    if (at == text.size) pd_jj_fail(run, "the string is not closed");
    *size = at + 1;
    return pd_jj_take(run, start);
}

/* Single underscores may stand between digits. */
static size_t skip_digits(pd_str text, size_t at, int base) {
    while (digit_at(text, at) < base) at += lower_at(text, at + 1) == '_' && digit_at(text, at + 2) < base ? 2 : 1;
    return at;
}

static size_t skip_sign(pd_str text, size_t at) {
    return at + (lower_at(text, at) == '+' || lower_at(text, at) == '-');
}

static size_t skip_exponent(pd_str text, size_t at) {
    size_t digits = skip_sign(text, at + 1);
    return lower_at(text, at) == 'e' && digit_at(text, digits) < 10 ? skip_digits(text, digits, 10) : at;
}

/* The base that 0b, 0o or 0x announces, or 0. */
static int prefix_base(pd_str text, size_t at) {
    if (lower_at(text, at) != '0') return 0;
    int letter = lower_at(text, at + 1);
    return letter == 'b' ? 2 : letter == 'o' ? 8 : letter == 'x' ? 16 : 0;
}

static pd_str trimmed(pd_jj_run *run, pd_str text) {
    pd_jj_spend(run, text.size);
    return pd_jinja_trim(text);
}

pd_jj_value pd_jj_parse_int(pd_jj_run *run, pd_str text, int64_t base) {
    text = trimmed(run, text);
    size_t at = skip_sign(text, 0);
    int announced = prefix_base(text, at);
    if (announced && (base == announced || base == 0)) {
        at += lower_at(text, at + 2) == '_' ? 3 : 2;
        base = announced;
    }
    if (base == 0) base = 10;
    if (base < 2 || base > MAX_BASE || at == text.size || skip_digits(text, at, (int)base) != text.size)
        return (pd_jj_value){0};
    int64_t value = 0, sign = text.data[0] == '-' ? -1 : 1;
    for (; at < text.size; at++) {
        if (text.data[at] == '_') continue;
        if (__builtin_mul_overflow(value, base, &value) ||
            __builtin_add_overflow(value, sign * digit_at(text, at), &value))
            pd_jj_fail(run, "the integer does not fit in 64 bits");
    }
    return pd_jj_int(value);
}

static bool is_real(pd_str text) {
    size_t start = skip_sign(text, 0), end = skip_digits(text, start, 10);
    static const char *const WORDS[] = {"inf", "infinity", "nan", NULL};
    for (const char *const *word = WORDS; *word; word++)
        if (text.size - start == strlen(*word) && strncasecmp(text.data + start, *word, text.size - start) == 0)
            return true;
    bool has_point = lower_at(text, end) == '.';
    if (has_point) end = skip_digits(text, end + 1, 10);
    return end - start > has_point && skip_exponent(text, end) == text.size;
}

pd_jj_value pd_jj_parse_real(pd_jj_run *run, pd_str text) {
    text = trimmed(run, text);
    if (!is_real(text)) return (pd_jj_value){0};
    char *plain = pd_jj_allocate(run, text.size + 1, 1), *end = plain;
    for (size_t i = 0; i < text.size; i++)
        if (text.data[i] != '_') *end++ = text.data[i];
    *end = '\0';
    return pd_jj_float(strtod(plain, NULL));
}

pd_jj_value pd_jj_read_number(pd_jj_run *run, pd_str text, bool allow_real, size_t *size) {
    int base = prefix_base(text, 0);
    size_t end = base ? skip_digits(text, 2 + (lower_at(text, 2) == '_'), base) : skip_digits(text, 0, 10);
    *size = end;
    if (!base && allow_real) {
        if (lower_at(text, end) == '.' && digit_at(text, end + 1) < 10) *size = skip_digits(text, end + 1, 10);
        *size = skip_exponent(text, *size);
    }
    text.size = *size;
    pd_jj_value number = *size == end ? pd_jj_parse_int(run, text, 0) : pd_jj_parse_real(run, text);
    if (number.kind == PD_JJ_ABSENT) pd_jj_fail(run, "'%.*s' is not a number", PD_JJ_BRIEF(text));
    return number;
}
