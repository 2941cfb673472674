#include "text/jinja/unicode.h"

#include "base/math.h"
#include "base/utf8.h"

#include <utf8proc.h>

enum { CAPITAL_DOTTED_I = 0x130, COMBINING_DOT = 0x307, CAPITAL_SIGMA = 0x3a3, FINAL_SIGMA = 0x3c2 };

uint32_t pd_jj_next_char(pd_str text, size_t *at) {
    int32_t code = (uint8_t)text.data[*at];
    *at += code < 0x80 ? 1 : pd_utf8_decode(text.data + *at, text.size - *at, &code);
    return (uint32_t)code;
}

uint32_t pd_jj_previous_char(pd_str text, size_t *at) {
    do --*at;
    while (*at && pd_utf8_is_continuation(text.data[*at]));
    size_t start = *at;
    return pd_jj_next_char(text, &start);
}

size_t pd_jj_skip_space(pd_str text, size_t at) {
    for (size_t next = at; at < text.size && pd_jj_is_space(pd_jj_next_char(text, &next));) at = next;
    return at;
}

size_t pd_jj_skip_space_back(pd_str text, size_t at) {
    for (size_t next = at; at && pd_jj_is_space(pd_jj_previous_char(text, &next));) at = next;
    return at;
}

pd_str pd_jinja_trim(pd_str text) {
    text.size = pd_jj_skip_space_back(text, text.size);
    size_t start = pd_jj_skip_space(text, 0);
    return (pd_str){text.data + start, text.size - start};
}

static bool in_categories(uint32_t code, utf8proc_category_t first, utf8proc_category_t last) {
    utf8proc_category_t category = utf8proc_category((int32_t)code);
    return category >= first && category <= last;
}

static bool in_category(uint32_t code, utf8proc_category_t category) { return in_categories(code, category, category); }
static bool between(uint32_t code, uint32_t first, uint32_t last) { return code >= first && code <= last; }

bool pd_jj_is_space(uint32_t code) {
    if (code < 0x80) return between(code, '\t', '\r') || between(code, 0x1c, ' ');
    return code == 0x85 || in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool pd_jj_is_line_break(uint32_t code) {
    return between(code, '\n', '\r') || between(code, 0x1c, 0x1e) || code == 0x85 || between(code, 0x2028, 0x2029);
}

bool pd_jj_is_printable(uint32_t code) {
    return code == ' ' || in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}
bool pd_jj_is_alpha(uint32_t code) { return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO); }
bool pd_jj_is_decimal(uint32_t code) { return in_category(code, UTF8PROC_CATEGORY_ND); }
bool pd_jj_is_numeric(uint32_t code) { return in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO); }
bool pd_jj_is_alnum(uint32_t code) { return pd_jj_is_alpha(code) || pd_jj_is_numeric(code); }
bool pd_jj_is_word(uint32_t code) { return code == '_' || pd_jj_is_alnum(code); }

/* utf8proc has no numeric types, but raised, lowered and circled digits decompose into one plain digit. */
bool pd_jj_is_digit(uint32_t code) {
    if (!in_category(code, UTF8PROC_CATEGORY_NO)) return pd_jj_is_decimal(code);
    int32_t plain;
    return utf8proc_decompose_char((int32_t)code, &plain, 1, UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT, NULL) == 1 &&
           pd_jj_is_decimal((uint32_t)plain);
}

static bool is_title(uint32_t code) { return in_category(code, UTF8PROC_CATEGORY_LT); }

static bool is_upper(uint32_t code) {
    return in_category(code, UTF8PROC_CATEGORY_LU) ||
           (!is_title(code) && utf8proc_tolower((int32_t)code) != (int32_t)code);
}

static bool is_lower(uint32_t code) {
    return in_category(code, UTF8PROC_CATEGORY_LL) || code == 0xaa || code == 0xba ||
           (!is_title(code) && utf8proc_toupper((int32_t)code) != (int32_t)code);
}

static bool is_cased(uint32_t code) { return is_lower(code) || is_upper(code) || is_title(code); }

static bool is_case_ignorable(uint32_t code) {
    return code == '\'' || code == '.' || code == ':' || code == 0xb7 || code == 0x2019 ||
           in_category(code, UTF8PROC_CATEGORY_MN) || in_category(code, UTF8PROC_CATEGORY_ME) ||
           in_category(code, UTF8PROC_CATEGORY_CF) || in_category(code, UTF8PROC_CATEGORY_LM) ||
           in_category(code, UTF8PROC_CATEGORY_SK);
}

/* Whether the character from `start` to `end` follows a cased letter and precedes none. */
static bool ends_word(pd_str text, size_t start, size_t end) {
    uint32_t before = '.', after = '.';
    while (start && is_case_ignorable(before)) before = pd_jj_previous_char(text, &start);
    while (end < text.size && is_case_ignorable(after)) after = pd_jj_next_char(text, &end);
    return is_cased(before) && !is_cased(after);
}

static void put_lower(pd_jj_run *run, uint32_t code, pd_str text, size_t start, size_t end) {
    bool is_final_sigma = code == CAPITAL_SIGMA && ends_word(text, start, end);
    pd_jj_put_char(run, is_final_sigma ? FINAL_SIGMA : (uint32_t)utf8proc_tolower((int32_t)code));
    if (code == CAPITAL_DOTTED_I) pd_jj_put_char(run, COMBINING_DOT);
}

/* utf8proc maps cases one to one. The letters that become several (ß to SS) are those that fold to several. */
static void put_expanded(pd_jj_run *run, uint32_t code, pd_jj_case wanted) {
    int32_t parts[4];
    utf8proc_ssize_t count = utf8proc_decompose_char((int32_t)code, parts, PD_COUNT(parts), UTF8PROC_CASEFOLD, NULL);
    if (count < 1 || count > (utf8proc_ssize_t)PD_COUNT(parts) ||
        (wanted != PD_JJ_CASEFOLD && (count == 1 || is_upper(code)))) {
        parts[0] = (int32_t)code;
        count = 1;
    }
    for (utf8proc_ssize_t i = 0; i < count; i++) {
        if (wanted == PD_JJ_UPPER) parts[i] = utf8proc_toupper(parts[i]);
        if (wanted == PD_JJ_TITLE && (i == 0 || !is_cased((uint32_t)parts[0]))) parts[i] = utf8proc_totitle(parts[i]);
        pd_jj_put_char(run, (uint32_t)parts[i]);
    }
}

pd_jj_value pd_jj_change_case(pd_jj_run *run, pd_jj_value string, pd_jj_case wanted) {
    pd_str text = pd_jj_text(string);
    size_t start = run->out.size;
    bool follows_cased = false;
    for (size_t at = 0, next = 0; at < text.size; at = next) {
        uint32_t code = pd_jj_next_char(text, &next);
        pd_jj_case here = wanted;
        if (wanted == PD_JJ_CAPITALIZE) here = at ? PD_JJ_LOWER : PD_JJ_TITLE;
        if (wanted == PD_JJ_SWAPCASE) here = is_upper(code) ? PD_JJ_LOWER : PD_JJ_UPPER;
        if (wanted == PD_JJ_TITLE) {
            here = follows_cased ? PD_JJ_LOWER : PD_JJ_TITLE;
            follows_cased = is_cased(code);
        }
        if (wanted == PD_JJ_SWAPCASE && is_title(code))
            pd_jj_put_char(run, code);
        else if (here == PD_JJ_LOWER)
            put_lower(run, code, text, at, next);
        else
            put_expanded(run, code, here);
    }
    return pd_jj_marked(pd_jj_take(run, start), string.is_markup);
}

bool pd_jj_has_case(pd_jj_run *run, pd_str text, pd_jj_case wanted) {
    pd_jj_spend(run, text.size);
    bool any_cased = false, follows_cased = false;
    for (size_t at = 0; at < text.size;) {
        uint32_t code = pd_jj_next_char(text, &at);
        bool fits = wanted == PD_JJ_LOWER ? is_lower(code) : is_upper(code);
        if (wanted == PD_JJ_TITLE) fits = is_lower(code) == follows_cased;
        follows_cased = is_cased(code);
        if (follows_cased && !fits) return false;
        any_cased = any_cased || follows_cased;
    }
    return any_cased;
}
