#include "base/checksum.h"
#include "base/file.h"
#include "base/file_checksums.h"
#include "base/random.h"
#include "tests/support/check.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

TEST(each_mib_has_its_sum_and_a_short_file_is_an_error) {
    enum { MIB = 1 << 20, SIZE = 2 * MIB + 5 };
    uint8_t *bytes = check_alloc(SIZE, 1);
    for (size_t i = 0; i < SIZE; i++) bytes[i] = (uint8_t)pd_random_at(1, i);
    int fd = memfd_create("weights", MFD_CLOEXEC);
    CHECK_EQ(pd_write_all(fd, bytes, SIZE), 0);
    const uint64_t wanted[] = {pd_checksum(bytes, MIB), pd_checksum(bytes + MIB, MIB),
                               pd_checksum(bytes + SIZE - 5, 5)};
    pd_buf sums = {0};
    CHECK_OK(pd_file_checksums(fd, SIZE, &sums, &check_error));
    CHECK(sums.size == sizeof wanted && memcmp(sums.data, wanted, sizeof wanted) == 0);
    CHECK_EQ(pd_file_checksums(fd, SIZE + 1, &sums, &check_error), PD_IO);
    pd_buf_free(&sums);
    close(fd);
}
