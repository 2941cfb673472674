/* Files. Every error message names the path. */
#ifndef PD_BASE_FILE_H
#define PD_BASE_FILE_H

#include "base/buffer.h"

#include <stdint.h>
#include <sys/types.h>

/* Appends the file to `out`. PD_NOT_FOUND if it does not exist, PD_TOO_LARGE beyond `max_size` bytes. */
pd_status pd_file_read(const char *path, size_t max_size, pd_buf *out, pd_error *err);
/* Readers see the old file or the whole new one, never a part. Only the user may read it. */
pd_status pd_file_replace(const char *path, const void *data, size_t size, pd_error *err);
/* Like mkdir -p. */
pd_status pd_make_dirs(const char *path, mode_t mode, pd_error *err);

/* Both move all `size` bytes, and return 0 or an errno: ENODATA if the file ends too soon. */
int pd_read_at(int fd, void *data, size_t size, uint64_t offset);
int pd_write_all(int fd, const void *data, size_t size);

#endif
