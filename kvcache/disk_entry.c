#include "kvcache/disk_entry.h"

#include "base/checksum.h"
#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOLDER_NAME "pages"
#define UNFINISHED ".tmp-"

enum { FORMAT_VERSION = 1, NAME_LENGTH = 2 * PD_KV_KEY_BYTES };

typedef struct {
    char magic[8];
    uint32_t version, zero;
    uint64_t page_bytes, checksum;
    pd_kv_key key;
} header;

_Static_assert(sizeof(header) == PD_KV_ENTRY_HEADER_BYTES, "the header has no padding");

typedef struct {
    char text[NAME_LENGTH + 1];
} entry_name;

static entry_name name_of(const pd_kv_key *key) {
    entry_name name;
    sodium_bin2hex(name.text, sizeof name.text, key->bytes, sizeof key->bytes);
    return name;
}

static header header_of(const pd_kv_key *key, const void *page, size_t page_bytes) {
    return (header){"paged-kv", FORMAT_VERSION, 0, page_bytes, pd_checksum(page, page_bytes), *key};
}

/* ---------------------------------------------------------------- the folder */

static const char *make_private(int folder) {
    struct stat status;
    if (fstat(folder, &status) != 0) return strerror(errno);
    if (status.st_uid != geteuid()) return "it belongs to another user";
    if ((status.st_mode & (S_IRWXG | S_IRWXO)) && fchmod(folder, S_IRWXU) != 0) return strerror(errno);
    return NULL;
}

pd_status pd_kv_entries_open(const char *path, int *folder, pd_error *err) {
    char inner[PATH_MAX];
    if (!*path) return pd_fail(err, PD_INVALID, "the folder's name is empty");
    if (snprintf(inner, sizeof inner, "%s/" FOLDER_NAME, path) >= (int)sizeof inner)
        return pd_fail(err, PD_INVALID, "%s: the path is too long", path);
    PD_TRY(pd_make_dirs(inner, S_IRWXU, err));
    int fd = open(inner, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0) return pd_fail(err, PD_IO, "%s: %s", inner, strerror(errno));
    const char *problem = make_private(fd);
    if (problem) {
        close(fd);
        return pd_fail(err, PD_IO, "%s: %s", inner, problem);
    }
    *folder = fd;
    return PD_OK;
}

/* Files that we did not name are left alone. Removing what another daemon is still writing costs it that one page. */
static void note_file(int folder, const char *name, pd_buf *infos) {
    pd_kv_entry_info info;
    struct stat status;
    if (strspn(name, "0123456789abcdef") != NAME_LENGTH) return;
    if (strncmp(name + NAME_LENGTH, UNFINISHED, strlen(UNFINISHED)) == 0) unlinkat(folder, name, 0);
    if (name[NAME_LENGTH] || fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(status.st_mode))
        return;
    sodium_hex2bin(info.key.bytes, sizeof info.key.bytes, name, NAME_LENGTH, NULL, NULL, NULL);
    info.bytes = (uint64_t)status.st_size;
    info.used_ns = (int64_t)((uint64_t)status.st_mtim.tv_sec * 1000000000U + (uint64_t)status.st_mtim.tv_nsec);
    pd_buf_append(infos, &info, sizeof info);
}

static int compare_use(const void *a, const void *b) {
    int64_t first = ((const pd_kv_entry_info *)a)->used_ns, second = ((const pd_kv_entry_info *)b)->used_ns;
    return (first > second) - (first < second);
}

pd_status pd_kv_entries_list(int folder, pd_buf *infos, pd_error *err) {
    int fd = openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing) {
        pd_error_set(err, PD_IO, "cannot list the folder: %s", strerror(errno));
        if (fd >= 0) close(fd);
        return PD_IO;
    }
    for (const struct dirent *file; (file = readdir(listing));) note_file(folder, file->d_name, infos);
    closedir(listing);
    if (infos->failed) return pd_fail_no_memory(err);
    if (infos->size) qsort(infos->data, infos->size / sizeof(pd_kv_entry_info), sizeof(pd_kv_entry_info), compare_use);
    return PD_OK;
}

/* ---------------------------------------------------------------- one entry */

int pd_kv_entry_write(int folder, const pd_kv_key *key, const void *page, size_t page_bytes) {
    entry_name name = name_of(key);
    char unfinished[NAME_LENGTH + 32];
    snprintf(unfinished, sizeof unfinished, "%s" UNFINISHED "%08" PRIx32, name.text, randombytes_random());
    int fd = openat(folder, unfinished, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (fd < 0) return errno;
    header head = header_of(key, page, page_bytes);
    int cause = pd_write_all(fd, &head, sizeof head);
    if (!cause) cause = pd_write_all(fd, page, page_bytes);
    if (close(fd) != 0 && !cause) cause = errno;
    if (!cause && renameat(folder, unfinished, folder, name.text) != 0) cause = errno;
    if (cause) unlinkat(folder, unfinished, 0);
    return cause;
}

static int read_and_verify(int fd, const pd_kv_key *key, void *page, size_t page_bytes) {
    struct stat status;
    header found;
    if (fstat(fd, &status) != 0) return errno;
    if (!S_ISREG(status.st_mode) || (uint64_t)status.st_size != sizeof found + page_bytes) return EBADMSG;
    int cause = pd_read_at(fd, &found, sizeof found, 0);
    if (!cause) cause = pd_read_at(fd, page, page_bytes, sizeof found);
    if (cause) return cause;
    header wanted = header_of(key, page, page_bytes);
    return memcmp(&found, &wanted, sizeof found) == 0 ? 0 : EBADMSG;
}

int pd_kv_entry_read(int folder, const pd_kv_key *key, void *page, size_t page_bytes) {
    int fd = openat(folder, name_of(key).text, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) return errno;
    int cause = read_and_verify(fd, key, page, page_bytes);
    if (!cause) futimens(fd, NULL);
    close(fd);
    if (cause) pd_kv_entry_remove(folder, key);
    return cause;
}

void pd_kv_entry_remove(int folder, const pd_kv_key *key) { unlinkat(folder, name_of(key).text, 0); }
