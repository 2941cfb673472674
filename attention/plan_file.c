#include "attention/plan_file.h"

#include "base/checksum.h"
#include "base/file.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

enum { FORMAT_VERSION = 1, MAX_FILE_BYTES = 64 << 20 };

typedef struct {
    char magic[8];
    uint32_t version;
    pd_plan_key key;
    uint64_t checksum;
} header;

_Static_assert(sizeof(header) == 72, "a change to the header needs a new format version");

static header header_for(const pd_plan_key *key, pd_str plan) {
    return (header){"PDPLAN", FORMAT_VERSION, *key, pd_checksum(plan.data, plan.size)};
}

static bool path_for(const char *dir, const pd_plan_key *key, char path[PATH_MAX]) {
    return snprintf(path, PATH_MAX, "%s/%016" PRIx64 ".plan", dir, pd_checksum(key, sizeof *key)) < PATH_MAX;
}

pd_status pd_plan_file_write(const char *dir, const pd_plan_key *key, pd_str plan, pd_error *err) {
    char path[PATH_MAX];
    if (!path_for(dir, key, path)) return pd_fail(err, PD_INVALID, "%s: the path is too long", dir);
    PD_TRY(pd_make_dirs(dir, 0700, err));
    header head = header_for(key, plan);
    pd_buf file = {0};
    pd_buf_append(&file, &head, sizeof head);
    pd_buf_append(&file, plan.data, plan.size);
    pd_status status = file.failed ? pd_fail_no_memory(err) : pd_file_replace(path, file.data, file.size, err);
    pd_buf_free(&file);
    return status;
}

bool pd_plan_file_read(const char *dir, const pd_plan_key *key, pd_buf *plan) {
    char path[PATH_MAX];
    if (!path_for(dir, key, path) || pd_file_read(path, MAX_FILE_BYTES, plan, NULL) != PD_OK ||
        plan->size < sizeof(header))
        return false;
    header wanted = header_for(key, (pd_str){plan->data + sizeof wanted, plan->size - sizeof wanted});
    if (memcmp(plan->data, &wanted, sizeof wanted) != 0) return false;
    pd_buf_consume(plan, sizeof wanted);
    return true;
}
