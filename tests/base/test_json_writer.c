#include "base/json_writer.h"
#include "base/math.h"
#include "base/random.h"
#include "tests/support/check.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

TEST(places_commas_and_colons) {
    pd_buf buf = {0};
    pd_json json = {.out = &buf};
    pd_json_begin_object(&json);
    pd_json_begin_array(pd_json_key(&json, "a"));
    pd_json_int(&json, INT64_MIN);
    pd_json_uint(&json, UINT64_MAX);
    pd_json_begin_object(&json);
    pd_json_end_object(&json);
    pd_json_string(&json, NULL);
    pd_json_float(&json, NAN);
    pd_json_float(&json, -0.1F);
    pd_json_end_array(&json);
    pd_json_raw(&json, pd_str_of("\"b\":0"));
    pd_json_bool(pd_json_key(&json, "c"), true);
    pd_json_end_object(&json);
    CHECK_STR(buf.data, "{\"a\":[-9223372036854775808,18446744073709551615,{},null,null,-0.1],\"b\":0,\"c\":true}");
    pd_buf_free(&buf);
}

TEST(escapes_and_repairs_strings) {
    static const char TEXT[] = "\"\\\n\0\x1f/é😀\xff\xe2\x82\t";
    pd_buf buf = {0};
    pd_json_str(&(pd_json){.out = &buf}, (pd_str){TEXT, sizeof TEXT - 1});
    CHECK_STR(buf.data, "\"\\\"\\\\\\n\\u0000\\u001f/é😀\uFFFD\uFFFD\\t\"");
    pd_buf_free(&buf);
}

TEST(doubles_look_as_in_python) {
    static const char *const REPRS[] = {"0.0",
                                        "-0.0",
                                        "0.1",
                                        "3.0",
                                        "1e-05",
                                        "0.0001",
                                        "1e+16",
                                        "1000000000000000.0",
                                        "5e-324",
                                        "1.7976931348623157e+308",
                                        "0.30000000000000004",
                                        "5.684341886080802e-14",
                                        "-123.456",
                                        "-inf",
                                        "nan"};
    for (size_t i = 0; i < PD_COUNT(REPRS); i++) {
        pd_buf buf = {0};
        pd_buf_put_double(&buf, strtod(REPRS[i], NULL));
        CHECK_STR(buf.data, REPRS[i]);
        pd_buf_free(&buf);
    }
}

TEST(random_bit_patterns_read_back) {
    pd_buf buf = {0};
    for (uint64_t i = 0; i < 20000; i++) {
        uint64_t bits = pd_random_at(1, i);
        double wide;
        float narrow;
        memcpy(&wide, &bits, sizeof wide);
        memcpy(&narrow, &bits, sizeof narrow);
        pd_buf_truncate(&buf, 0);
        pd_buf_put_double(&buf, wide);
        CHECK(isnan(wide) || strtod(buf.data, NULL) == wide);
        pd_buf_truncate(&buf, 0);
        pd_buf_put_float(&buf, narrow);
        CHECK(isnan(narrow) || strtof(buf.data, NULL) == narrow);
    }
    pd_buf_free(&buf);
}
