#include "base/buffer.h"
#include "tests/support/check.h"

TEST(appends_stay_terminated) {
    pd_buf buf = {0};
    pd_buf_puts(&buf, "ab");
    pd_buf_printf(&buf, "%300d", 7);
    CHECK_EQ(buf.size, 302);
    pd_buf_consume(&buf, 300);
    pd_buf_putc(&buf, '!');
    CHECK_STR(buf.data, " 7!");
    pd_buf_free(&buf);
}

TEST(failure_sticks) {
    pd_buf buf = {0};
    CHECK(pd_buf_extend(&buf, SIZE_MAX) == NULL);
    pd_buf_puts(&buf, "dropped");
    CHECK(buf.failed && buf.size == 0);
}
