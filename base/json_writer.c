#include "base/json_writer.h"

#include "base/utf8.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static pd_buf *begin_value(pd_json *json) {
    if (json->needs_comma) pd_buf_putc(json->out, ',');
    json->needs_comma = true;
    return json->out;
}

static void begin_container(pd_json *json, char bracket) {
    pd_buf_putc(begin_value(json), bracket);
    json->needs_comma = false;
}

static void end_container(pd_json *json, char bracket) {
    pd_buf_putc(json->out, bracket);
    json->needs_comma = true;
}

void pd_json_begin_object(pd_json *json) { begin_container(json, '{'); }
void pd_json_end_object(pd_json *json) { end_container(json, '}'); }
void pd_json_begin_array(pd_json *json) { begin_container(json, '['); }
void pd_json_end_array(pd_json *json) { end_container(json, ']'); }

static void escape_ascii(pd_buf *out, unsigned char byte) {
    static const char LETTERS[] = {
        ['\b'] = 'b', ['\t'] = 't', ['\n'] = 'n', ['\f'] = 'f', ['\r'] = 'r', ['"'] = '"', ['\\'] = '\\'};
    if (LETTERS[byte])
        pd_buf_append(out, (char[]){'\\', LETTERS[byte]}, 2);
    else
        pd_buf_printf(out, "\\u%04x", byte);
}

void pd_json_escape(pd_buf *out, pd_str text) {
    if (!text.size) return;
    size_t written = 0;
    for (size_t at = 0; at < text.size; at++) {
        unsigned char byte = (unsigned char)text.data[at];
        if (byte >= 0x20 && byte != '"' && byte != '\\') continue;
        pd_utf8_append_lossy(out, (pd_str){text.data + written, at - written});
        escape_ascii(out, byte);
        written = at + 1;
    }
    pd_utf8_append_lossy(out, (pd_str){text.data + written, text.size - written});
}

void pd_json_str(pd_json *json, pd_str text) {
    pd_buf_putc(begin_value(json), '"');
    pd_json_escape(json->out, text);
    pd_buf_putc(json->out, '"');
}

void pd_json_string(pd_json *json, const char *text) {
    if (text)
        pd_json_str(json, pd_str_of(text));
    else
        pd_json_null(json);
}

pd_json *pd_json_key_str(pd_json *json, pd_str key) {
    pd_json_str(json, key);
    pd_buf_putc(json->out, ':');
    json->needs_comma = false;
    return json;
}

pd_json *pd_json_key(pd_json *json, const char *key) { return pd_json_key_str(json, pd_str_of(key)); }

static void put_integer(pd_buf *out, bool negative, uint64_t magnitude) {
    char text[24];
    size_t start = sizeof text;
    do text[--start] = (char)('0' + magnitude % 10);
    while (magnitude /= 10);
    if (negative) text[--start] = '-';
    pd_buf_append(out, text + start, sizeof text - start);
}

void pd_json_int(pd_json *json, int64_t value) {
    put_integer(begin_value(json), value < 0, value < 0 ? 0 - (uint64_t)value : (uint64_t)value);
}

void pd_json_uint(pd_json *json, uint64_t value) { put_integer(begin_value(json), false, value); }
void pd_json_bool(pd_json *json, bool value) { pd_buf_puts(begin_value(json), value ? "true" : "false"); }
void pd_json_null(pd_json *json) { pd_buf_puts(begin_value(json), "null"); }
void pd_json_raw(pd_json *json, pd_str text) { pd_buf_append(begin_value(json), text.data, text.size); }

typedef struct {
    uint64_t digits;
    int exponent; /* the value is digits * 10^exponent */
} decimal;

static decimal round_to_digits(double value, int n_digits) {
    char text[32];
    snprintf(text, sizeof text, "%.*e", n_digits - 1, value);
    decimal result = {0};
    const char *at = text;
    for (; *at != 'e'; at++)
        if (*at >= '0' && *at <= '9') result.digits = result.digits * 10 + (uint64_t)(*at - '0');
    result.exponent = (int)strtol(at + 1, NULL, 10) - (n_digits - 1);
    return result;
}

static bool reads_back(decimal number, double value, bool is_float) {
    char text[40];
    snprintf(text, sizeof text, "%llue%d", (unsigned long long)number.digits, number.exponent);
    return (is_float ? (double)strtof(text, NULL) : strtod(text, NULL)) == value;
}

/* Every decimal of up to FLT_DIG or DBL_DIG digits survives the trip through a normal number, so the search starts
 * there and the caller strips the zeros. */
static decimal shortest_decimal(double value, bool is_float) {
    int n_digits = is_float ? FLT_DIG : DBL_DIG, exponent;
    if (value < (is_float ? FLT_MIN : DBL_MIN)) n_digits = 1;
    bool is_power_of_two = frexp(value, &exponent) == 0.5;
    for (;; n_digits++) {
        decimal number = round_to_digits(value, n_digits);
        if (n_digits == (is_float ? FLT_DECIMAL_DIG : DBL_DECIMAL_DIG) || reads_back(number, value, is_float))
            return number;
        /* Above a power of two the gap is twice that below, so a decimal further away may still read back. */
        number.digits++;
        if (is_power_of_two && reads_back(number, value, is_float)) return number;
    }
}

static void put_real(pd_buf *out, double value, bool is_float) {
    static const char ZEROS[] = "0000000000000000";
    if (signbit(value) && !isnan(value)) pd_buf_putc(out, '-');
    if (!isfinite(value) || value == 0) {
        pd_buf_puts(out, isnan(value) ? "nan" : value == 0 ? "0.0" : "inf");
        return;
    }
    decimal number = shortest_decimal(fabs(value), is_float);
    for (; number.digits % 10 == 0; number.digits /= 10) number.exponent++;
    char digits[24];
    int count = snprintf(digits, sizeof digits, "%llu", (unsigned long long)number.digits);
    int point = count + number.exponent;
    if (point > 16 || point < -3)
        pd_buf_printf(out, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, point - 1);
    else if (point <= 0)
        pd_buf_printf(out, "0.%.*s%s", -point, ZEROS, digits);
    else if (point >= count)
        pd_buf_printf(out, "%s%.*s.0", digits, point - count, ZEROS);
    else
        pd_buf_printf(out, "%.*s.%s", point, digits, digits + point);
}

void pd_buf_put_double(pd_buf *out, double value) { put_real(out, value, false); }
void pd_buf_put_float(pd_buf *out, float value) { put_real(out, value, true); }

static void write_real(pd_json *json, double value, bool is_float) {
    if (isfinite(value))
        put_real(begin_value(json), value, is_float);
    else
        pd_json_null(json);
}

void pd_json_double(pd_json *json, double value) { write_real(json, value, false); }
void pd_json_float(pd_json *json, float value) { write_real(json, value, true); }
