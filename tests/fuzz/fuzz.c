#include "tests/fuzz/fuzz.h"

#include "base/log.h"
#include "proto/grpc.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_COPIES = 16 };

static char *copies[MAX_COPIES];
static size_t n_copies;
static char folder[32];

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!*folder) {
        pd_log_set_level(PD_LOG_ERROR);
        fuzz_folder();
    }
    fuzz_one((pd_str){(const char *)data, size});
    while (n_copies) free(copies[--n_copies]);
    return 0;
}

static pd_str exact_copy(pd_str text) {
    if (!text.size) return pd_str_of("");
    char *copy = malloc(text.size);
    PD_ASSERT(copy && n_copies < MAX_COPIES);
    copies[n_copies++] = memcpy(copy, text.data, text.size);
    return (pd_str){copy, text.size};
}

pd_str fuzz_next_part(pd_str *input) {
    static const char divider[] = "\n----\n";
    const char *end = input->data + input->size, *found = memmem(input->data, input->size, divider, strlen(divider));
    pd_str part = {input->data, (size_t)((found ? found : end) - input->data)};
    input->data = found ? found + strlen(divider) : end;
    input->size = (size_t)(end - input->data);
    return exact_copy(part);
}

pd_str fuzz_next_bytes(pd_str *input) {
    pd_buf bytes = {0};
    pd_grpc_unescape(&bytes, fuzz_next_part(input));
    pd_str copy = exact_copy(pd_buf_str(&bytes));
    pd_buf_free(&bytes);
    return copy;
}

size_t fuzz_next_choice(pd_str *input, const char *const *names, size_t count) {
    pd_str name = fuzz_next_part(input);
    size_t index = 0;
    while (index < count && !pd_str_is(name, names[index])) index++;
    return index;
}

static int remove_one(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static void remove_folder(void) { nftw(folder, remove_one, 4, FTW_DEPTH | FTW_PHYS); }

const char *fuzz_folder(void) {
    if (!*folder) {
        snprintf(folder, sizeof folder, "%s/paged-fuzz-XXXXXX", access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp");
        PD_ASSERT(mkdtemp(folder));
        atexit(remove_folder);
    }
    return folder;
}

void fuzz_put_file(const char *name, pd_str content) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", fuzz_folder(), name);
    unlink(path);
    if (!content.size) return;
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    PD_ASSERT(fd >= 0 && write(fd, content.data, content.size) == (ssize_t)content.size);
    close(fd);
}

bool fuzz_accepted(pd_status status, const pd_error *err) {
    if (status == PD_OK) return true;
    PD_ASSERT(status != PD_INTERNAL && status != PD_NO_MEMORY && err->status == status);
    return false;
}

void fuzz_check_equal(const pd_buf *a, const pd_buf *b) {
    PD_ASSERT(a->size == b->size && memcmp(pd_buf_str(a).data, pd_buf_str(b).data, a->size) == 0);
}
