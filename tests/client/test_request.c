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
