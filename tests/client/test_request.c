#include "client/request.h"
#include "tests/support/check.h"

static pd_status convert(const pd_client_request *request) {
    paged_v1_GenerateRequest message;
    pd_status status = pd_client_request_convert(request, &message, &check_error);
    pd_client_request_release(&message);
    return status;
}

TEST(a_request_without_its_size_is_refused) {
    CHECK_EQ(convert(&(pd_client_request){.prompt = "x"}), PD_INVALID);
    CHECK_CONTAINS(check_error.message, "struct_size");
}

TEST(a_newer_request_passes_unless_it_uses_what_is_new) {
    struct {
        pd_client_request known;
        uint64_t added;
    } newer = {.known = {.struct_size = sizeof newer, .prompt = "x"}};
    CHECK_OK(convert(&newer.known));
    newer.added = 1;
    CHECK_EQ(convert(&newer.known), PD_INVALID);
}

TEST(top_k_is_not_cut_to_32_bits) {
    CHECK_EQ(convert(&(pd_client_request){.struct_size = sizeof(pd_client_request), .top_k = {true, (1LL << 32) + 1}}),
             PD_INVALID);
}

TEST(constraints_reach_the_message_unless_the_struct_ends_before_them) {
    const char *const choice[] = {"yes", "no"};
    pd_client_request request = {.struct_size = sizeof request,
                                 .json_object = true,
                                 .json_schema = "{}",
                                 .regex = "a",
                                 .choice = choice,
                                 .n_choice = 2};
    paged_v1_GenerateRequest message;
    CHECK_OK(pd_client_request_convert(&request, &message, &check_error));
    CHECK(message.json_object && pd_str_is(message.json_schema, "{}") && pd_str_is(message.regex, "a"));
    CHECK(message.choice.count == 2 && pd_str_is(message.choice.items[1], "no"));
    pd_client_request_release(&message);

    request.struct_size = offsetof(pd_client_request, json_object);
    CHECK_OK(pd_client_request_convert(&request, &message, &check_error));
    CHECK(!message.json_object && !message.json_schema.size && !message.choice.count);
    pd_client_request_release(&message);
}
