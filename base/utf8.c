#include "base/utf8.h"

#include <string.h>

size_t pd_utf8_decode(const char *data, size_t size, int32_t *code) {
    uint8_t lead = (uint8_t)data[0];
    *code = lead < 0x80 ? lead : PD_UTF8_INVALID;
    if (lead < 0xc2 || lead > 0xf4) return 1;

    /* The second byte's range is what rules out overlong forms, surrogates and values beyond U+10FFFF. */
    uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    size_t length = pd_utf8_char_size(data[0]);
    int32_t value = lead & (0x7f >> length);
    for (size_t i = 1; i < length; i++) {
        if (i == size) {
            *code = PD_UTF8_INCOMPLETE;
            return i;
        }
        uint8_t byte = (uint8_t)data[i];
        if (byte < low || byte > high) return i;
        value = value << 6 | (byte & 0x3f);
        low = 0x80;
        high = 0xbf;
    }
    *code = value;
    return length;
}

size_t pd_utf8_encode(uint32_t code, char out[PD_UTF8_MAX]) {
    static const uint8_t lead_marks[] = {0, 0, 0xc0, 0xe0, 0xf0};
    if (code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff)) code = 0xfffd;
    size_t length = 1U + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (size_t i = length - 1; i > 0; i--, code >>= 6) out[i] = (char)(0x80 | (code & 0x3f));
    out[0] = (char)(lead_marks[length] | code);
    return length;
}

void pd_utf8_append(pd_buf *out, uint32_t code) {
    char bytes[PD_UTF8_MAX];
    pd_buf_append(out, bytes, pd_utf8_encode(code, bytes));
}

static bool eight_are_ascii(const char *data) {
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return !(word & 0x8080808080808080U);
}

size_t pd_utf8_valid_prefix(pd_str text) {
    size_t at = 0;
    while (at < text.size) {
        if (text.size - at >= 8 && eight_are_ascii(text.data + at)) {
            at += 8;
            continue;
        }
        int32_t code;
        size_t length = pd_utf8_decode(text.data + at, text.size - at, &code);
        if (code < 0) break;
        at += length;
    }
    return at;
}

void pd_utf8_append_lossy(pd_buf *out, pd_str bytes) {
    while (bytes.size) {
        size_t taken = pd_utf8_valid_prefix(bytes);
        pd_buf_append(out, bytes.data, taken);
        if (taken < bytes.size) {
            int32_t code;
            taken += pd_utf8_decode(bytes.data + taken, bytes.size - taken, &code);
            pd_buf_puts(out, PD_UTF8_REPLACEMENT);
        }
        bytes = (pd_str){bytes.data + taken, bytes.size - taken};
    }
}

size_t pd_utf8_count(pd_str text) {
    size_t count = 0;
    for (size_t i = 0; i < text.size; i++) count += !pd_utf8_is_continuation(text.data[i]);
    return count;
}
