#include "tests/faults/inject.h"

#include "base/clock.h"
#include "tests/support/check.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FAMINE_NS = 3000000, MAX_DESCRIPTOR = 256, SETTLING_MS = 10000 };

static _Atomic fault_kind armed_kind;
static _Atomic int64_t calls_left;
static _Atomic uint64_t famine_end_ns;
static atomic_bool fired;
static atomic_int n_mappings;
static _Thread_local bool sheltered;

bool fault_fired(void) { return fired; }
void fault_expose(bool exposed) { sheltered = !exposed; }

static bool fails(fault_kind kind) {
    if (sheltered || kind != (armed_kind == FAULT_FAMINE ? FAULT_MEMORY : armed_kind)) return false;
    if (calls_left > 0 && calls_left-- == 1) {
        if (armed_kind == FAULT_FAMINE) famine_end_ns = pd_now_ns() + FAMINE_NS;
        fired = true;
    } else if (pd_now_ns() >= famine_end_ns) {
        return false;
    }
    errno = kind == FAULT_DISK ? EIO : ENOMEM;
    return true;
}

bool fault_gpu_fails(void) { return fails(FAULT_GPU); }
void fault_gpu_holds(int more) { n_mappings += more; }

static int count_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < MAX_DESCRIPTOR; fd++) count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

/* A server may close its end of a connection a little after the client has. */
static void check_given_back(const fault_sweep *sweep) {
    for (int ms = 0; ms < SETTLING_MS && count_descriptors() > sweep->n_descriptors; ms++) usleep(1000);
    CHECK(count_descriptors() <= sweep->n_descriptors);
    CHECK_EQ(n_mappings, sweep->n_mappings);
}

bool fault_next(fault_sweep *sweep) {
    calls_left = 0;
    famine_end_ns = 0;
    sheltered = true;
    if (sweep->call == 0) {
        sweep->n_descriptors = count_descriptors();
        sweep->n_mappings = n_mappings;
    } else {
        check_given_back(sweep);
        if (!fired) {
            CHECK(sweep->call > 1);
            printf("        %s: fewer than %" PRIu64 " calls\n", sweep->name, sweep->call);
            return false;
        }
    }
    sweep->call += sweep->call && sweep->stride && !getenv("PAGED_TEST_FULL") ? sweep->stride : 1;
    check_context("%s, call %" PRIu64, sweep->name, sweep->call);
    fired = false;
    armed_kind = sweep->kind;
    calls_left = (int64_t)sweep->call;
    return true;
}

/* tests/CMakeLists.txt reads the names from the lines that begin with WRAP. */
/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp, bugprone-macro-parentheses) */
#define WRAP(name, type, parameters) \
    type __real_##name parameters;   \
    type __wrap_##name parameters;   \
    type __wrap_##name parameters

WRAP(malloc, void *, (size_t size)) { return fails(FAULT_MEMORY) ? NULL : __real_malloc(size); }
WRAP(calloc, void *, (size_t count, size_t size)) { return fails(FAULT_MEMORY) ? NULL : __real_calloc(count, size); }
WRAP(realloc, void *, (void *old, size_t size)) { return fails(FAULT_MEMORY) ? NULL : __real_realloc(old, size); }
WRAP(strdup, char *, (const char *text)) { return fails(FAULT_MEMORY) ? NULL : __real_strdup(text); }
WRAP(strndup, char *, (const char *text, size_t size)) {
    return fails(FAULT_MEMORY) ? NULL : __real_strndup(text, size);
}
WRAP(aligned_alloc, void *, (size_t alignment, size_t size)) {
    return fails(FAULT_MEMORY) ? NULL : __real_aligned_alloc(alignment, size);
}
WRAP(posix_memalign, int, (void **out, size_t alignment, size_t size)) {
    return fails(FAULT_MEMORY) ? ENOMEM : __real_posix_memalign(out, alignment, size);
}
WRAP(pthread_create, int, (pthread_t * thread, const pthread_attr_t *options, void *(*run)(void *), void *context)) {
    return fails(FAULT_MEMORY) ? EAGAIN : __real_pthread_create(thread, options, run, context);
}
WRAP(mmap, void *, (void *at, size_t size, int protection, int flags, int fd, off_t offset)) {
    void *mapped = fails(FAULT_MEMORY) ? MAP_FAILED : __real_mmap(at, size, protection, flags, fd, offset);
    n_mappings += mapped != MAP_FAILED;
    return mapped;
}
WRAP(munmap, int, (void *at, size_t size)) {
    n_mappings--;
    return __real_munmap(at, size);
}

static mode_t mode_of(int flags, va_list more) { return flags & O_CREAT ? va_arg(more, mode_t) : 0; }

WRAP(openat, int, (int folder, const char *name, int flags, ...)) {
    va_list more;
    va_start(more, flags);
    mode_t mode = mode_of(flags, more);
    va_end(more);
    return fails(FAULT_DISK) ? -1 : __real_openat(folder, name, flags, mode);
}
WRAP(open, int, (const char *path, int flags, ...)) {
    va_list more;
    va_start(more, flags);
    mode_t mode = mode_of(flags, more);
    va_end(more);
    return fails(FAULT_DISK) ? -1 : __real_open(path, flags, mode);
}
WRAP(close, int, (int fd)) {
    int result = __real_close(fd);
    return fails(FAULT_DISK) ? -1 : result;
}
WRAP(read, ssize_t, (int fd, void *data, size_t size)) { return fails(FAULT_DISK) ? -1 : __real_read(fd, data, size); }
WRAP(pread, ssize_t, (int fd, void *data, size_t size, off_t offset)) {
    return fails(FAULT_DISK) ? -1 : __real_pread(fd, data, size, offset);
}
WRAP(write, ssize_t, (int fd, const void *data, size_t size)) {
    return fails(FAULT_DISK) ? -1 : __real_write(fd, data, size);
}
WRAP(fstat, int, (int fd, struct stat *out)) { return fails(FAULT_DISK) ? -1 : __real_fstat(fd, out); }
WRAP(fstatat, int, (int folder, const char *name, struct stat *out, int flags)) {
    return fails(FAULT_DISK) ? -1 : __real_fstatat(folder, name, out, flags);
}
WRAP(futimens, int, (int fd, const struct timespec *times)) {
    return fails(FAULT_DISK) ? -1 : __real_futimens(fd, times);
}
WRAP(renameat, int, (int from_folder, const char *from, int to_folder, const char *to)) {
    return fails(FAULT_DISK) ? -1 : __real_renameat(from_folder, from, to_folder, to);
}
WRAP(unlinkat, int, (int folder, const char *name, int flags)) {
    return fails(FAULT_DISK) ? -1 : __real_unlinkat(folder, name, flags);
}
WRAP(mkdir, int, (const char *path, mode_t mode)) { return fails(FAULT_DISK) ? -1 : __real_mkdir(path, mode); }
WRAP(fdopendir, DIR *, (int fd)) { return fails(FAULT_DISK) ? NULL : __real_fdopendir(fd); }
WRAP(readdir, struct dirent *, (DIR * listing)) { return fails(FAULT_DISK) ? NULL : __real_readdir(listing); }
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp, bugprone-macro-parentheses) */
