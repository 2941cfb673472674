#include "text/tokenizer/scanner.h"

#include "base/json_reader.h"
#include "base/utf8.h"

#include <ctype.h>
#include <string.h>

static bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

static void skip_space(pd_scanner *s) {
    const char *at = s->at;
    while (at < s->end && is_space(*at)) at++;
    s->at = at;
}

bool pd_scan_accept(pd_scanner *scanner, char mark) {
    if (scanner->failed) return false;
    skip_space(scanner);
    if (scanner->at == scanner->end || *scanner->at != mark) return false;
    scanner->at++;
    return true;
}

void pd_scan_expect(pd_scanner *scanner, char mark) {
    if (!pd_scan_accept(scanner, mark)) scanner->failed = true;
}

bool pd_scan_has_item(pd_scanner *scanner, size_t index, char closer) {
    if (pd_scan_accept(scanner, closer)) return false;
    if (index) pd_scan_expect(scanner, ',');
    return !scanner->failed;
}

/* Takes \uXXXX, or returns -1. */
static int32_t take_code_unit(pd_scanner *s) {
    if (s->end - s->at < 6 || s->at[0] != '\\' || s->at[1] != 'u') return -1;
    int32_t unit = 0;
    for (int i = 2; i < 6; i++) {
        uint8_t digit = (uint8_t)s->at[i];
        if (!isxdigit(digit)) return -1;
        unit = unit * 16 + (digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    s->at += 6;
    return unit;
}

/* Returns the character that an escape stands for, or -1. */
static int32_t take_escape(pd_scanner *s) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = s->end - s->at >= 2 ? memchr(letters, s->at[1], sizeof letters - 1) : NULL;
    if (letter) {
        s->at += 2;
        return meanings[letter - letters];
    }
    int32_t high = take_code_unit(s);
    if (high < 0xd800 || high > 0xdfff) return high;
    int32_t low = take_code_unit(s);
    if (high > 0xdbff || low < 0xdc00 || low > 0xdfff) return -1;
    return 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00);
}

void pd_scan_string(pd_scanner *scanner, pd_buf *out) {
    pd_scan_expect(scanner, '"');
    while (!scanner->failed) {
        const char *at = scanner->at;
        while (at < scanner->end && *at != '"' && *at != '\\' && (uint8_t)*at >= ' ') at++;
        pd_buf_append(out, scanner->at, (size_t)(at - scanner->at));
        scanner->at = at;
        if (at < scanner->end && *at == '"') {
            scanner->at++;
            return;
        }
        int32_t code = at < scanner->end && *at == '\\' ? take_escape(scanner) : -1;
        scanner->failed = code < 0;
        pd_utf8_append(out, (uint32_t)code);
    }
}

uint32_t pd_scan_unsigned(pd_scanner *scanner) {
    if (scanner->failed) return 0;
    skip_space(scanner);
    const char *start = scanner->at;
    uint64_t value = 0;
    while (scanner->at < scanner->end && isdigit((uint8_t)*scanner->at) && value <= UINT32_MAX)
        value = value * 10 + (uint64_t)(*scanner->at++ - '0');
    scanner->failed = scanner->at == start || value > UINT32_MAX;
    return (uint32_t)value;
}

pd_str pd_scan_skip(pd_scanner *scanner) {
    if (scanner->failed) return (pd_str){scanner->at, 0};
    skip_space(scanner);
    const char *start = scanner->at, *at = start, *end = scanner->end;
    for (size_t depth = 0; at < end; at++) {
        char c = *at;
        if (c == ' ') continue;
        if (c == '"' && (at += pd_json_closing_quote((pd_str){at, (size_t)(end - at)}, 0)) == end) break;
        if (!depth && (c == ',' || c == ']' || c == '}')) break;
        depth += c == '[' || c == '{';
        depth -= c == ']' || c == '}';
    }
    scanner->at = at;
    scanner->failed = at == end; /* what we skip is always inside an object */
    return (pd_str){start, (size_t)(at - start)};
}
