#include "text/tokenizer/unicode.h"

#include "base/utf8.h"

#include <stdlib.h>
#include <utf8proc.h>

static int32_t next_char(pd_str text, size_t *at) {
    int32_t code;
    *at += pd_utf8_decode(text.data + *at, text.size - *at, &code);
    return code;
}

static int32_t previous_char(pd_str text, size_t *at) {
    do --*at;
    while (pd_utf8_is_continuation(text.data[*at]));
    size_t start = *at;
    return next_char(text, &start);
}

static bool is_space(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

static bool is_word(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    bool joiner = code == 0x200c || code == 0x200d;
    bool enclosed_letter = (code >= 0x24b6 && code <= 0x24e9) || (code >= 0x1f130 && code <= 0x1f149) ||
                           (code >= 0x1f150 && code <= 0x1f169) || (code >= 0x1f170 && code <= 0x1f189);
    /* From Lu to Nl lie the letters, the marks and the decimal digits. */
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
           joiner || enclosed_letter;
}

size_t pd_leading_space(pd_str text) {
    size_t end = 0;
    for (size_t at = 0; at < text.size && is_space(next_char(text, &at));) end = at;
    return end;
}

size_t pd_trailing_space(pd_str text) {
    size_t start = text.size;
    for (size_t at = text.size; at > 0 && is_space(previous_char(text, &at));) start = at;
    return text.size - start;
}

bool pd_starts_with_word(pd_str text) { return text.size && is_word(next_char(text, &(size_t){0})); }
bool pd_ends_with_word(pd_str text) { return text.size && is_word(previous_char(text, &(size_t){text.size})); }

void pd_lowercase(pd_str text, pd_buf *out) {
    for (size_t at = 0; at < text.size;) {
        int32_t code = next_char(text, &at);
        pd_utf8_append(out, (uint32_t)utf8proc_tolower(code));
        if (code == 0x130) pd_utf8_append(out, 0x307); /* İ keeps its dot: the one mapping to two characters */
    }
}

void pd_strip_marks(pd_str text, pd_buf *out) {
    for (size_t at = 0; at < text.size;) {
        int32_t code = next_char(text, &at);
        utf8proc_category_t category = utf8proc_category(code);
        if (category < UTF8PROC_CATEGORY_MN || category > UTF8PROC_CATEGORY_ME) pd_utf8_append(out, (uint32_t)code);
    }
}

static uint64_t combining_class(int32_t code) { return (uint64_t)utf8proc_get_property(code)->combining_class; }

static int compare_keys(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* A stable sort by combining class. utf8proc's own takes quadratic time on a long run of marks. */
static bool sort_marks(int32_t *marks, size_t count) {
    enum { CODE_BITS = 21, CLASS_SHIFT = 56 };
    uint64_t *keys = malloc(count * sizeof *keys);
    if (!keys) return false;
    for (size_t i = 0; i < count; i++)
        keys[i] = combining_class(marks[i]) << CLASS_SHIFT | (uint64_t)i << CODE_BITS | (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++) marks[i] = (int32_t)(keys[i] & ((1U << CODE_BITS) - 1));
    free(keys);
    return true;
}

static bool order_marks(int32_t *codes, size_t count) {
    for (size_t start = 0, end; start < count; start = end + 1) {
        bool ordered = true;
        uint64_t previous = 0, current;
        for (end = start; end < count && (current = combining_class(codes[end])); end++, previous = current)
            ordered = ordered && previous <= current;
        if (!ordered && !sort_marks(codes + start, end - start)) return false;
    }
    return true;
}

static void normalize_run(pd_str run, bool compatibility, bool compose, pd_buf *scratch, pd_buf *out) {
    enum { LONGEST_DECOMPOSITION = 18 };
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0);
    pd_buf_truncate(scratch, 0);
    for (size_t at = 0; at < run.size;) {
        int32_t parts[LONGEST_DECOMPOSITION];
        utf8proc_ssize_t n_parts =
            utf8proc_decompose_char(next_char(run, &at), parts, LONGEST_DECOMPOSITION, options, NULL);
        PD_ASSERT(n_parts >= 0 && n_parts <= LONGEST_DECOMPOSITION);
        pd_buf_append(scratch, parts, (size_t)n_parts * sizeof *parts);
    }
    int32_t *codes = (int32_t *)scratch->data;
    utf8proc_ssize_t count = (utf8proc_ssize_t)(scratch->size / sizeof *codes);
    if (scratch->failed || !order_marks(codes, (size_t)count)) {
        out->failed = true;
        return;
    }
    if (compose) count = utf8proc_normalize_utf32(codes, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (utf8proc_ssize_t i = 0; i < count; i++) pd_utf8_append(out, (uint32_t)codes[i]);
}

static bool is_ascii(char byte) { return (uint8_t)byte < 0x80; }

/* Nothing combines with what precedes an ASCII character. The same is true of U+11A7, but utf8proc would swallow it
 * after a Hangul syllable. */
static size_t end_of_run(pd_str text, size_t at) {
    next_char(text, &at);
    for (size_t next = at; at < text.size && !is_ascii(text.data[at]) && next_char(text, &next) != 0x11a7;) at = next;
    return at;
}

void pd_normal_form(pd_str text, bool compatibility, bool compose, pd_buf *out) {
    pd_buf scratch = {0};
    for (size_t at = 0; at < text.size;) {
        size_t start = at;
        while (start < text.size && is_ascii(text.data[start])) start++;
        if (start > at && start < text.size) start--; /* the last one may take an accent */
        pd_buf_append(out, text.data + at, start - at);
        if (start == text.size) break;
        at = end_of_run(text, start);
        normalize_run((pd_str){text.data + start, at - start}, compatibility, compose, &scratch, out);
    }
    pd_buf_free(&scratch);
}

/* Printable Latin-1 bytes spell themselves. The other 68 (up to space, from DEL to the no-break space, and the soft
 * hyphen) take the characters from U+0100 on, in order. */
enum {
    FOR_NUL = 0x100,
    FOR_DEL = 0x121,
    FOR_SOFT_HYPHEN = 0x143,
    DEL = 0x7f,
    NO_BREAK_SPACE = 0xa0,
    SOFT_HYPHEN = 0xad
};

static int32_t char_for_byte(int32_t byte) {
    if (byte <= ' ') return FOR_NUL + byte;
    if (byte >= DEL && byte <= NO_BREAK_SPACE) return FOR_DEL + byte - DEL;
    return byte == SOFT_HYPHEN ? FOR_SOFT_HYPHEN : byte;
}

static int32_t byte_for_char(int32_t code) {
    if (code < FOR_NUL) return char_for_byte(code) == code ? code : -1;
    if (code < FOR_DEL) return code - FOR_NUL;
    if (code < FOR_SOFT_HYPHEN) return code - FOR_DEL + DEL;
    return code == FOR_SOFT_HYPHEN ? SOFT_HYPHEN : -1;
}

void pd_spell_bytes(pd_str bytes, pd_buf *out) {
    char *at = pd_buf_extend(out, bytes.size * 2);
    if (!at) return;
    for (size_t i = 0; i < bytes.size; i++) {
        int32_t code = char_for_byte((uint8_t)bytes.data[i]);
        if (code >= 0x80) {
            *at++ = (char)(0xc0 | code >> 6);
            code = 0x80 | (code & 0x3f);
        }
        *at++ = (char)code;
    }
    pd_buf_truncate(out, (size_t)(at - out->data));
}

void pd_unspell_bytes(pd_str spelling, pd_buf *out) {
    size_t start = out->size, count = 0;
    char *bytes = pd_buf_extend(out, spelling.size);
    if (!bytes) return;
    for (size_t at = 0; at < spelling.size;) {
        int32_t byte = byte_for_char(next_char(spelling, &at));
        if (byte < 0) {
            pd_buf_truncate(out, start);
            pd_buf_append(out, spelling.data, spelling.size);
            return;
        }
        bytes[count++] = (char)byte;
    }
    pd_buf_truncate(out, start + count);
}
