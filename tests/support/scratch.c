#include "tests/support/scratch.h"

#include "tests/support/check.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static char root[PATH_MAX / 2];

static int remove_one(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static void remove_root(void) { nftw(root, remove_one, 16, FTW_DEPTH | FTW_PHYS); }

const char *check_scratch_dir(void) {
    if (!*root) {
        const char *parent = getenv("TMPDIR");
        snprintf(root, sizeof root, "%s/paged-test-XXXXXX", parent ? parent : "/tmp");
        CHECK(mkdtemp(root));
        atexit(remove_root);
    }
    char *path = check_alloc(PATH_MAX, 1);
    snprintf(path, PATH_MAX, "%s/XXXXXX", root);
    CHECK(mkdtemp(path));
    return path;
}
