#include "proto/grpc.h"

#include "base/math.h"
#include "paged/v1/inference.pb.h"
#include "tests/support/check.h"

#include <string.h>

TEST(a_message_is_taken_only_when_whole) {
    pd_buf stream = {0};
    pd_grpc_frame(&stream, paged_v1_GenerateRequest_fields, &(paged_v1_GenerateRequest){.prompt = pd_str_of("hi")});
    pd_grpc_frame(&stream, paged_v1_InfoRequest_fields, &(paged_v1_InfoRequest){0});
    CHECK_EQ(stream.size, 14);
    CHECK(memcmp(stream.data, "\0\0\0\0\4\n\2hi\0\0\0\0\0", 14) == 0);
    for (size_t size = 0; size <= stream.size; size++) {
        pd_str input = {stream.data, size}, first, second;
        CHECK_OK(pd_grpc_next_message(&input, 4, &first, &check_error));
        CHECK_OK(pd_grpc_next_message(&input, 4, &second, &check_error));
        CHECK_EQ(first.data != NULL, size >= 9);
        CHECK_EQ(second.data != NULL, size == 14);
        CHECK_EQ(input.size, size == 14 ? 0 : size >= 9 ? size - 9 : size);
    }
    pd_buf_free(&stream);
}

TEST(a_prefix_alone_can_be_refused) {
    pd_str message;
    CHECK_EQ(pd_grpc_next_message(&(pd_str){"\0\xff\xff\xff\xff", 5}, 1 << 30, &message, NULL), PD_TOO_LARGE);
    CHECK_EQ(pd_grpc_next_message(&(pd_str){"\1\0\0\0\1", 5}, 9, &message, NULL), PD_UNSUPPORTED);
    CHECK_EQ(pd_grpc_next_message(&(pd_str){"\2\0\0\0\1", 5}, 9, &message, NULL), PD_INVALID);
}

TEST(messages_are_percent_encoded) {
    pd_buf escaped = {0}, back = {0};
    pd_grpc_escape(&escaped, pd_str_of(" 5% of\r\n\xc3\xa9 "));
    CHECK_STR(escaped.data, "%205%25 of%0D%0A%C3%A9%20");
    pd_grpc_unescape(&back, pd_buf_str(&escaped));
    pd_grpc_unescape(&back, pd_str_of("%zz%4"));
    CHECK_STR(back.data, " 5% of\r\n\xc3\xa9 %zz%4");
    pd_buf_free(&escaped);
    pd_buf_free(&back);
}

TEST(timeouts_parse_and_saturate) {
    uint64_t ns;
    CHECK(pd_grpc_parse_timeout(pd_str_of("250m"), &ns) && ns == 250000000);
    CHECK(pd_grpc_parse_timeout(pd_str_of("2M"), &ns) && ns == 120000000000);
    CHECK(pd_grpc_parse_timeout(pd_str_of("99999999H"), &ns) && ns == UINT64_MAX);
    const char *malformed[] = {"", "S", "5", "5s", "-5S", "123456789S", "1.5S"};
    for (size_t i = 0; i < PD_COUNT(malformed); i++) CHECK(!pd_grpc_parse_timeout(pd_str_of(malformed[i]), &ns));
}

TEST(a_formatted_timeout_is_never_shorter) {
    for (int bits = 0; bits < 64; bits++) {
        uint64_t wanted = ((uint64_t)1 << bits) + 1, parsed;
        char value[PD_GRPC_TIMEOUT_SIZE];
        pd_grpc_format_timeout(wanted, value);
        CHECK(pd_grpc_parse_timeout(pd_str_of(value), &parsed));
        CHECK(parsed >= wanted && parsed - wanted <= wanted / 10000);
    }
}
