#include "proto/message.h"

#include "base/random.h"
#include "paged/v1/inference.pb.h"
#include "tests/support/check.h"

#include <stdlib.h>
#include <string.h>

#define BYTES(literal) ((pd_str){literal, sizeof(literal) - 1})
#define REQUEST paged_v1_GenerateRequest_fields

TEST(fields_pass_nanopbs_16_bit_sizes_and_keep_nuls) {
    enum { COUNT = 300000 };
    uint32_t *ids = check_alloc(COUNT, sizeof *ids);
    for (uint32_t i = 0; i < COUNT; i++) ids[i] = i * 7919;
    pd_str text = {(char *)ids, COUNT};
    paged_v1_GenerateRequest sent = {.prompt = text, .prompt_token_ids = {ids, COUNT}}, got = {0};
    pd_buf bytes = {0};
    pd_proto_encode(&bytes, REQUEST, &sent);
    CHECK_OK(pd_proto_decode(pd_buf_str(&bytes), REQUEST, &got, &check_error));
    CHECK(got.prompt.size == COUNT && memcmp(got.prompt.data, ids, COUNT) == 0);
    CHECK(got.prompt_token_ids.count == COUNT && memcmp(got.prompt_token_ids.items, ids, COUNT * sizeof *ids) == 0);
    CHECK(!got.model.data);
    pd_proto_release(REQUEST, &got);
    pd_buf_free(&bytes);
}

TEST(numbers_may_be_unpacked_and_do_not_wrap) {
    paged_v1_GenerateRequest got = {0};
    CHECK_OK(pd_proto_decode(BYTES("\x10\x07\x12\x00\x12\x06\x08\x81\x80\x80\x80\x10"), REQUEST, &got, &check_error));
    CHECK_EQ(got.prompt_token_ids.count, 3);
    CHECK_EQ(got.prompt_token_ids.items[0], 7);
    CHECK_EQ(got.prompt_token_ids.items[1], 8);
    CHECK_EQ(got.prompt_token_ids.items[2], UINT32_MAX); /* 2^32 + 1 */
    pd_proto_release(REQUEST, &got);
}

TEST(a_number_is_not_taken_for_a_string_or_a_message) {
    CHECK_EQ(pd_proto_decode(BYTES("\x08\x41"), REQUEST, &(paged_v1_GenerateRequest){0}, NULL), PD_INVALID);
    CHECK_EQ(pd_proto_decode(BYTES("\x1d\x0a\x02hi"), REQUEST, &(paged_v1_GenerateRequest){0}, NULL), PD_INVALID);
}

TEST(empty_items_cannot_fill_the_memory) {
    pd_buf bytes = {0};
    for (int i = 0; i < 300000; i++) pd_buf_append(&bytes, "\x1a\x00", 2);
    CHECK_EQ(pd_proto_decode(pd_buf_str(&bytes), REQUEST, &(paged_v1_GenerateRequest){0}, NULL), PD_TOO_LARGE);
    pd_buf_free(&bytes);
}

/* The sanitizers see leaks and stray reads. What still decodes must survive a round trip unchanged. */
TEST(damaged_messages_fail_cleanly_or_stay_stable) {
    paged_v1_ToolCall calls[] = {{.id = BYTES("a"), .name = BYTES("f")}, {.arguments = BYTES("{}")}};
    paged_v1_Message messages[] = {{.role = BYTES("user")}, {.content = BYTES("yes"), .tool_calls = {calls, 2}}};
    paged_v1_GenerateRequest sent = {.messages = {messages, 2},
                                     .stop = {(pd_str[]){BYTES("x"), BYTES("")}, 2},
                                     .stop_token_ids = {(uint32_t[]){1, 70000}, 2},
                                     .logit_bias = {&(paged_v1_GenerateRequest_LogitBiasEntry){5, 1}, 1}};
    pd_buf whole = {0};
    pd_proto_encode(&whole, REQUEST, &sent);
    pd_rng rng = {.seed = 1};
    int n_refused = 0;
    for (int round = 0; round < 20000; round++) {
        size_t size = round % 2 ? whole.size : 1 + pd_rng_below(&rng, (uint32_t)whole.size);
        char *bytes = memcpy(malloc(size), whole.data, size);
        bytes[pd_rng_below(&rng, (uint32_t)size)] = (char)pd_rng_next(&rng);
        paged_v1_GenerateRequest first = {0}, second = {0};
        pd_buf once = {0}, twice = {0};
        n_refused += pd_proto_decode((pd_str){bytes, size}, REQUEST, &first, NULL) != PD_OK;
        pd_proto_encode(&once, REQUEST, &first);
        free(bytes);
        CHECK_OK(pd_proto_decode(pd_buf_str(&once), REQUEST, &second, &check_error));
        pd_proto_encode(&twice, REQUEST, &second);
        CHECK(once.size == twice.size && memcmp(pd_buf_str(&once).data, pd_buf_str(&twice).data, once.size) == 0);
        pd_proto_release(REQUEST, &first);
        pd_proto_release(REQUEST, &second);
        pd_buf_free(&once);
        pd_buf_free(&twice);
    }
    CHECK(n_refused > 1000 && n_refused < 19000);
    pd_buf_free(&whole);
}
