#include "model/hub/hub.h"

#include <sys/stat.h>

pd_status pd_hub_resolve(const char *model, const pd_hub_options *options, pd_buf *folder, pd_error *err) {
    (void)options;
    struct stat info;
    if (stat(model, &info) != 0 || !S_ISDIR(info.st_mode))
        return pd_fail(err, PD_NOT_FOUND, "%s: no such folder", model);
    pd_buf_puts(folder, model);
    return folder->failed ? pd_fail_no_memory(err) : PD_OK;
}
