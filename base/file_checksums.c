#include "base/file_checksums.h"

#include "base/checksum.h"
#include "base/file.h"
#include "base/machine.h"
#include "base/math.h"
#include "base/thread_pool.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { PIECE_BYTES = 1 << 20, MAX_READERS = 16 };

typedef struct {
    int fd;
    uint64_t size;
    char *buffers;  /* by thread */
    uint64_t *sums; /* by piece */
    atomic_int cause;
} reading;

static void sum_piece(void *context, uint32_t piece, uint32_t thread) {
    reading *file = context;
    if (file->cause) return;
    char *buffer = file->buffers + (size_t)thread * PIECE_BYTES;
    uint64_t offset = (uint64_t)piece * PIECE_BYTES;
    size_t size = PD_MIN(file->size - offset, PIECE_BYTES);
    int cause = pd_read_at(file->fd, buffer, size, offset);
    if (cause)
        file->cause = cause;
    else
        file->sums[piece] = pd_checksum(buffer, size);
}

pd_status pd_file_checksums(int fd, uint64_t size, pd_buf *sums, pd_error *err) {
    uint32_t n_pieces = (uint32_t)PD_DIV_UP(size, PIECE_BYTES), n_cores = pd_usable_cores();
    uint32_t n_readers = PD_MIN(n_cores, MAX_READERS);
    pd_thread_pool *readers;
    PD_TRY(pd_thread_pool_new(n_readers, &readers, err));
    reading file = {fd, size, calloc(n_readers, PIECE_BYTES), calloc((size_t)n_pieces + 1, sizeof(uint64_t)), 0};
    bool allocated = file.buffers && file.sums;
    if (allocated) {
        pd_thread_pool_run(readers, n_pieces, sum_piece, &file);
        pd_buf_append(sums, file.sums, n_pieces * sizeof *file.sums);
    }
    free(file.sums);
    free(file.buffers);
    pd_thread_pool_free(readers);
    if (!allocated || sums->failed) return pd_fail_no_memory(err);
    return file.cause ? pd_fail(err, PD_IO, "cannot read it: %s", strerror(file.cause)) : PD_OK;
}
