#include "base/utf8.h"
#include "tests/support/check.h"

#include <locale.h>
#include <string.h>
#include <wchar.h>

#define BAD PD_UTF8_REPLACEMENT

TEST(every_character_is_encoded_as_libc_does_and_read_back) {
    if (!setlocale(LC_CTYPE, "C.UTF-8")) check_skip("no C.UTF-8 locale");
    for (uint32_t code = 0; code <= 0x10ffff; code = code == 0xd7ff ? 0xe000 : code + 1) {
        char got[PD_UTF8_MAX], want[16];
        size_t size = pd_utf8_encode(code, got);
        CHECK_EQ(size, wcrtomb(want, (wchar_t)code, &(mbstate_t){0}));
        CHECK(memcmp(got, want, size) == 0);
        CHECK_EQ(pd_utf8_char_size(got[0]), size);
        for (size_t given = 1; given <= size; given++) {
            int32_t read;
            CHECK_EQ(pd_utf8_decode(got, given, &read), given);
            CHECK_EQ(read, given == size ? (int32_t)code : PD_UTF8_INCOMPLETE);
        }
    }
}

TEST(what_is_no_character_is_encoded_as_the_replacement) {
    pd_buf text = {0};
    pd_utf8_append(&text, 0xd800);
    pd_utf8_append(&text, 0xdfff);
    pd_utf8_append(&text, 0x110000);
    CHECK_STR(text.data, BAD BAD BAD);
    pd_buf_free(&text);
}

static void check_lossy(const char *bytes, const char *want) {
    pd_buf text = {0};
    pd_utf8_append_lossy(&text, pd_str_of(bytes));
    CHECK_STR(pd_buf_str(&text).data, want);
    CHECK_EQ(pd_utf8_valid(pd_str_of(bytes)), strcmp(bytes, want) == 0);
    pd_buf_free(&text);
}

TEST(invalid_bytes_are_replaced_as_python_does) {
    check_lossy("", "");
    check_lossy("plain, é, 天 and 🙂", "plain, é, 天 and 🙂");
    check_lossy("\xc0\xaf\xe0\x80\xbf\xf0\x81\x82z", BAD BAD BAD BAD BAD BAD BAD BAD "z"); /* overlong */
    check_lossy("\xed\xa0\x80\xed\xbf\xbf", BAD BAD BAD BAD BAD BAD);                      /* surrogates */
    check_lossy("\xf4\x91\x92\x93\xffz\x80", BAD BAD BAD BAD BAD "z" BAD);                 /* too high */
    check_lossy("\xe1\x80\xe2\xf0\x91\x92\xf1\xbfz", BAD BAD BAD BAD "z");                 /* cut short */
    check_lossy("more than eight\xf0\x9f\x99", "more than eight" BAD);
}

TEST(counts_characters_and_valid_bytes) {
    CHECK_EQ(pd_utf8_count((pd_str){"a\0é天🙂", 11}), 5);
    CHECK_EQ(pd_utf8_valid_prefix((pd_str){"a\0é天🙂", 10}), 7);
}
