#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "kvcache/disk.h"
#include "kvcache/disk_entry.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PAGE_BYTES = 96, ENTRY_BYTES = PD_KV_ENTRY_HEADER_BYTES + PAGE_BYTES };

#define KEY(n) (&(pd_kv_key){{(n)}})

static const char *path_of(const char *dir, uint8_t n, const char *suffix) {
    char *path = check_alloc(PATH_MAX, 1);
    snprintf(path, PATH_MAX, "%s/pages/%02x%062d%s", dir, n, 0, suffix);
    return path;
}

static bool exists(const char *path) { return access(path, F_OK) == 0; }

static pd_kv_store *open_disk(const char *dir, uint64_t n_entries) {
    pd_kv_store *disk;
    pd_log_set_level(PD_LOG_ERROR);
    CHECK_OK(pd_kv_disk_open(dir, n_entries * ENTRY_BYTES, PAGE_BYTES, &disk, &check_error));
    return disk;
}

static bool await(pd_kv_store *disk) {
    pd_kv_store_result result;
    for (uint64_t start_ns = pd_now_ns(); !disk->ops->poll(disk, &result); usleep(100))
        CHECK(pd_seconds_since(start_ns) < 60);
    CHECK_EQ(result.tag, 5);
    return result.succeeded;
}

static bool put(pd_kv_store *disk, uint8_t n) {
    char page[PAGE_BYTES];
    memset(page, n, sizeof page);
    CHECK(!disk->ops->touch(disk, KEY(n)));
    disk->ops->write(disk, KEY(n), page, 5);
    CHECK(!disk->ops->has(disk, KEY(n)));
    return await(disk);
}

static bool get(pd_kv_store *disk, uint8_t n) {
    uint8_t page[PAGE_BYTES];
    if (!disk->ops->has(disk, KEY(n))) return false;
    disk->ops->read(disk, KEY(n), page, 5);
    bool found = await(disk);
    CHECK_EQ(disk->ops->has(disk, KEY(n)), found);
    for (size_t i = 0; found && i < sizeof page; i++) CHECK_EQ(page[i], n);
    return found;
}

TEST(entries_are_private_and_outlive_the_process) {
    const char *dir = check_scratch_dir();
    mode_t mask = umask(0);
    pd_kv_store *disk = open_disk(dir, 10);
    CHECK(put(disk, 1));
    pd_kv_disk_close(disk);
    umask(mask);
    struct stat status;
    CHECK(stat(path_of(dir, 1, ""), &status) == 0);
    CHECK_EQ(status.st_mode & 0777, 0600);
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/pages", dir);
    CHECK(stat(folder, &status) == 0);
    CHECK_EQ(status.st_mode & 0777, 0700);
    disk = open_disk(dir, 10);
    CHECK(get(disk, 1) && !get(disk, 2));
    CHECK_EQ(disk->stats.used_bytes, ENTRY_BYTES);
    pd_kv_disk_close(disk);
}

TEST(any_changed_byte_or_length_is_a_miss) {
    const char *dir = check_scratch_dir(), *path = path_of(dir, 1, "");
    int folder;
    char page[PAGE_BYTES] = "a page";
    pd_buf good = {0};
    CHECK_OK(pd_kv_entries_open(dir, &folder, &check_error));
    CHECK_EQ(pd_kv_entry_write(folder, KEY(1), page, sizeof page), 0);
    CHECK_OK(pd_file_read(path, ENTRY_BYTES, &good, &check_error));
    for (size_t i = 0; i < good.size; i++) {
        good.data[i] ^= 1;
        CHECK_OK(pd_file_replace(path, good.data, good.size, &check_error));
        CHECK_EQ(pd_kv_entry_read(folder, KEY(1), page, sizeof page), EBADMSG);
        CHECK(!exists(path));
        good.data[i] ^= 1;
    }
    for (size_t size = 0; size <= good.size + 1; size++) {
        CHECK_OK(pd_file_replace(path, good.data, size, &check_error));
        CHECK_EQ(pd_kv_entry_read(folder, KEY(1), page, sizeof page), size == good.size ? 0 : EBADMSG);
    }
    pd_buf_free(&good);
    close(folder);
}

TEST(an_entry_that_is_foreign_or_gone_is_a_miss_and_is_written_again) {
    const char *dir = check_scratch_dir();
    pd_kv_store *disk = open_disk(dir, 10);
    CHECK(put(disk, 1) && put(disk, 2));
    CHECK(rename(path_of(dir, 1, ""), path_of(dir, 2, "")) == 0);
    CHECK(!get(disk, 1) && !get(disk, 2));
    CHECK_EQ(disk->stats.failed_pages, 2);
    CHECK_EQ(disk->stats.used_bytes, 0);
    CHECK(put(disk, 2) && get(disk, 2));
    pd_kv_disk_close(disk);
}

TEST(the_cap_evicts_the_least_recently_used_also_at_start_up) {
    const char *dir = check_scratch_dir();
    pd_kv_store *disk = open_disk(dir, 3);
    CHECK(put(disk, 1) && put(disk, 2) && put(disk, 3) && get(disk, 1) && put(disk, 4));
    CHECK(!exists(path_of(dir, 2, "")) && !get(disk, 2));
    CHECK_EQ(disk->stats.used_bytes, 3 * ENTRY_BYTES);
    pd_kv_disk_close(disk);

    CHECK(utimensat(AT_FDCWD, path_of(dir, 4, ""), (struct timespec[]){{1, 0}, {1, 0}}, 0) == 0);
    disk = open_disk(dir, 2);
    CHECK(get(disk, 1) && get(disk, 3) && !exists(path_of(dir, 4, "")));
    pd_kv_disk_close(disk);
}

TEST(start_up_removes_unfinished_entries_and_nothing_else) {
    const char *dir = check_scratch_dir(), *unfinished = path_of(dir, 1, ".tmp-1"), *other = path_of(dir, 1, ".txt");
    pd_kv_disk_close(open_disk(dir, 1));
    CHECK_OK(pd_file_replace(unfinished, "x", 1, &check_error));
    CHECK_OK(pd_file_replace(other, "x", 1, &check_error));
    pd_kv_store *disk = open_disk(dir, 1);
    CHECK(!exists(unfinished) && exists(other) && !get(disk, 1));
    pd_kv_disk_close(disk);
}

TEST(two_daemons_on_one_folder_cost_each_other_at_most_a_miss) {
    const char *dir = check_scratch_dir();
    pd_kv_store *one = open_disk(dir, 2), *other = open_disk(dir, 2);
    CHECK(put(one, 1) && put(other, 1) && get(one, 1) && get(other, 1));
    CHECK(put(other, 2) && put(other, 3));
    CHECK(!get(one, 1) && put(one, 1) && get(one, 1));
    CHECK(one->stats.enabled && other->stats.enabled);
    pd_kv_disk_close(one);
    pd_kv_disk_close(other);
}

TEST(a_full_disk_turns_the_tier_off) {
    const char *dir = check_scratch_dir();
    pd_kv_store *disk = open_disk(dir, 10);
    struct rlimit former;
    CHECK(getrlimit(RLIMIT_FSIZE, &former) == 0);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ENTRY_BYTES - 1, former.rlim_max}) == 0);
    bool written = put(disk, 1);
    CHECK(setrlimit(RLIMIT_FSIZE, &former) == 0);
    CHECK(!written && !disk->stats.enabled && !exists(path_of(dir, 1, "")));
    CHECK(disk->ops->touch(disk, KEY(2)));
    pd_kv_disk_close(disk);
}

TEST(a_folder_that_cannot_be_used_is_named) {
    pd_kv_store *disk;
    CHECK_EQ(pd_kv_disk_open("/dev/null/kv", 1000, PAGE_BYTES, &disk, &check_error), PD_IO);
    CHECK_CONTAINS(check_error.message, "/dev/null/kv");
    CHECK_EQ(pd_kv_disk_open(check_scratch_dir(), 10, PAGE_BYTES, &disk, &check_error), PD_INVALID);
}
