#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static pd_status fail_errno(pd_error *err, const char *path) {
    int cause = errno;
    if (cause == ENOENT) return pd_fail(err, PD_NOT_FOUND, "%s: %s", path, strerror(cause));
    return pd_fail(err, PD_IO, "%s: %s", path, strerror(cause));
}

static pd_status read_all(int fd, const char *path, size_t max_size, pd_buf *out, pd_error *err) {
    char chunk[1 << 16];
    for (size_t total = 0;;) {
        ssize_t got = read(fd, chunk, sizeof chunk);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return fail_errno(err, path);
        total += (size_t)got;
        if (total > max_size) return pd_fail(err, PD_TOO_LARGE, "%s: larger than %zu bytes", path, max_size);
        pd_buf_append(out, chunk, (size_t)got);
        if (out->failed) return pd_fail(err, PD_NO_MEMORY, "%s: out of memory", path);
        if (got == 0) return PD_OK;
    }
}

pd_status pd_file_read(const char *path, size_t max_size, pd_buf *out, pd_error *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return fail_errno(err, path);
    pd_status status = read_all(fd, path, max_size, out, err);
    close(fd);
    return status;
}

int pd_read_at(int fd, void *data, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(fd, (char *)data + done, size - done, (off_t)(offset + done));
        if (got == 0) return ENODATA;
        if (got < 0 && errno != EINTR) return errno;
        if (got > 0) done += (size_t)got;
    }
    return 0;
}

int pd_write_all(int fd, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t written = write(fd, (const char *)data + done, size - done);
        if (written < 0 && errno != EINTR) return errno;
        if (written > 0) done += (size_t)written;
    }
    return 0;
}

pd_status pd_file_replace(const char *path, const void *data, size_t size, pd_error *err) {
    char temporary[PATH_MAX];
    if (snprintf(temporary, sizeof temporary, "%s.tmp-XXXXXX", path) >= (int)sizeof temporary)
        return pd_fail(err, PD_INVALID, "%s: the path is too long", path);
    int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0) return fail_errno(err, path);
    pd_status status = pd_write_all(fd, data, size) == 0 ? PD_OK : fail_errno(err, path);
    if (close(fd) != 0 && status == PD_OK) status = fail_errno(err, path);
    if (status == PD_OK && rename(temporary, path) != 0) status = fail_errno(err, path);
    if (status != PD_OK) unlink(temporary);
    return status;
}

pd_status pd_make_dirs(const char *path, mode_t mode, pd_error *err) {
    char partial[PATH_MAX];
    size_t length = strlen(path);
    if (length >= sizeof partial) return pd_fail(err, PD_INVALID, "%s: the path is too long", path);
    for (size_t end = 1; end <= length; end++) {
        if (path[end] != '/' && path[end] != '\0') continue;
        memcpy(partial, path, end);
        partial[end] = '\0';
        if (mkdir(partial, mode) != 0 && errno != EEXIST) return fail_errno(err, partial);
    }
    return PD_OK;
}
