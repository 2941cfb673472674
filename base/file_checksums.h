#ifndef PD_BASE_FILE_CHECKSUMS_H
#define PD_BASE_FILE_CHECKSUMS_H

#include "base/buffer.h"

#include <stdint.h>

/* Appends a pd_checksum for each MiB of the file's first `size` bytes, read by several threads. Stored names depend on
 * these, so they never change. */
pd_status pd_file_checksums(int fd, uint64_t size, pd_buf *sums, pd_error *err);

#endif
