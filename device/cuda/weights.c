/* One thread reads about 3 GB/s from the page cache and pinning costs half a second a GiB, so several threads each read
 * through two small pinned buffers: one fills while the other goes to the device. */
#include "device/cuda/weights.h"

#include "base/file.h"
#include "base/machine.h"
#include "base/math.h"
#include "base/thread.h"
#include "device/cuda/kernels.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { PIECE_BYTES = 2 << 20, MAX_READERS = 12, BUFFERS_PER_READER = 2 };

typedef struct {
    pd_weight_range range;
    pd_matrix_part source;
} piece;

typedef struct {
    const piece *pieces;
    size_t n_pieces;
    atomic_size_t next;
} piece_queue;

typedef struct {
    piece_queue *queue;
    char *buffers;
    cudaStream_t streams[BUFFERS_PER_READER];
    pthread_t thread;
    bool started;
    pd_error failure;
} reader;

static void queue_part(pd_cuda *cuda, const pd_matrix_source *source, const pd_matrix_part *part, void *to) {
    piece next = {
        {to, cuda->base.activation_type, part->type, 0, 0, part->n_outputs, source->n_inputs, source->transposed},
        *part};
    uint64_t total = (uint64_t)part->n_outputs * source->n_inputs;
    if (!part->data) {
        next.range.count = total;
        pd_cuda_check(cuda, pd_cuda_make_dummy_weights(pd_cuda_stream(cuda), &next.range, part->seed),
                      "making weights");
        return;
    }
    for (; next.range.first < total; next.range.first += next.range.count) {
        next.range.count = PD_MIN(total - next.range.first, PIECE_BYTES / pd_dtype_size(part->type));
        pd_buf_append(&cuda->pending_loads, &next, sizeof next);
    }
}

static pd_status load_bias(pd_cuda *cuda, pd_matrix *matrix, const float *bias, pd_error *err) {
    size_t bytes = matrix->n_stacked * pd_dtype_size(cuda->base.activation_type);
    PD_TRY(pd_cuda_alloc(&cuda->base, bytes, &matrix->bias, err));
    void *narrow = malloc(PD_MAX(bytes, 1));
    if (!narrow) return pd_fail_no_memory(err);
    pd_from_f32(narrow, cuda->base.activation_type, bias, matrix->n_stacked);
    cuda->base.ops->write(&cuda->base, matrix->bias, narrow, bytes);
    free(narrow);
    return PD_OK;
}

pd_status pd_cuda_load_matrix(pd_device *device, const pd_matrix_source *source, pd_matrix **out, pd_error *err) {
    pd_cuda *cuda = pd_cuda_of(device);
    if (source->n_inputs % PD_CUDA_VECTOR)
        return pd_fail(err, PD_UNSUPPORTED, "the GPU needs layer widths that are multiples of %d, not %u",
                       PD_CUDA_VECTOR, source->n_inputs);
    pd_matrix *matrix = calloc(1, sizeof *matrix);
    if (!matrix) return pd_fail_no_memory(err);
    PD_TRY(pd_cuda_own(cuda, matrix, free, err));
    *matrix = (pd_matrix){.n_inputs = source->n_inputs, .gated = source->gated};
    for (uint32_t i = 0; i < source->n_parts; i++) matrix->n_stacked += source->parts[i].n_outputs;

    size_t row_bytes = source->n_inputs * pd_dtype_size(device->activation_type);
    PD_TRY(pd_cuda_alloc(device, matrix->n_stacked * row_bytes, &matrix->weights, err));
    if (source->bias) PD_TRY(load_bias(cuda, matrix, source->bias, err));
    char *to = matrix->weights;
    for (uint32_t i = 0; i < source->n_parts; to += source->parts[i++].n_outputs * row_bytes)
        queue_part(cuda, source, &source->parts[i], to);
    *out = matrix;
    return cuda->pending_loads.failed ? pd_fail_no_memory(err) : pd_cuda_status(cuda, err);
}

static pd_status read_piece(const piece *next, char *buffer, pd_error *err) {
    size_t element = pd_dtype_size(next->source.type), start = next->range.first * element;
    size_t bytes = next->range.count * element;
    if (next->source.fd < 0) {
        memcpy(buffer, (const char *)next->source.data + start, bytes);
        return PD_OK;
    }
    int cause = pd_read_at(next->source.fd, buffer, bytes, next->source.offset + start);
    return cause ? pd_fail(err, PD_IO, "cannot read weights: %s",
                           cause == ENODATA ? "the file has shrunk" : strerror(cause))
                 : PD_OK;
}

static cudaError_t send_piece(const pd_weight_range *range, const char *buffer, cudaStream_t stream) {
    if (range->transposed || range->stored_type != range->type) return pd_cuda_convert_weights(stream, range, buffer);
    size_t element = pd_dtype_size(range->type);
    return cudaMemcpyAsync((char *)range->part + range->first * element, buffer, range->count * element,
                           cudaMemcpyHostToDevice, stream);
}

static bool sent(reader *self, cudaError_t result) {
    if (result != cudaSuccess && self->failure.status == PD_OK)
        pd_error_set(&self->failure, PD_DEVICE, "cannot copy weights to the GPU: %s", cudaGetErrorString(result));
    return self->failure.status == PD_OK;
}

static void *read_pieces(void *argument) {
    reader *self = argument;
    size_t n_streams = 0;
    while (n_streams < BUFFERS_PER_READER &&
           sent(self, cudaStreamCreateWithFlags(&self->streams[n_streams], cudaStreamNonBlocking)))
        n_streams++;
    for (size_t turn = 0; self->failure.status == PD_OK; turn = (turn + 1) % BUFFERS_PER_READER) {
        size_t index = atomic_fetch_add(&self->queue->next, 1);
        if (index >= self->queue->n_pieces) break;
        const piece *next = &self->queue->pieces[index];
        char *buffer = self->buffers + turn * PIECE_BYTES;
        if (sent(self, cudaStreamSynchronize(self->streams[turn])) && read_piece(next, buffer, &self->failure) == PD_OK)
            sent(self, send_piece(&next->range, buffer, self->streams[turn]));
    }
    for (size_t i = 0; i < n_streams; i++) {
        sent(self, cudaStreamSynchronize(self->streams[i]));
        cudaStreamDestroy(self->streams[i]);
    }
    return NULL;
}

static pd_status run_readers(piece_queue *queue, char *buffers, size_t n_readers, pd_error *err) {
    reader readers[MAX_READERS] = {0};
    for (size_t i = 0; i < n_readers; i++) {
        readers[i] = (reader){.queue = queue, .buffers = buffers + i * BUFFERS_PER_READER * PIECE_BYTES};
        /* The first is this thread, which also does the share of any that cannot start. */
        readers[i].started =
            i > 0 && pd_thread_start(&readers[i].thread, "pd-weights", read_pieces, &readers[i], NULL) == PD_OK;
    }
    read_pieces(&readers[0]);
    pd_status status = PD_OK;
    for (size_t i = 0; i < n_readers; i++) {
        if (readers[i].started) pthread_join(readers[i].thread, NULL);
        if (readers[i].failure.status != PD_OK)
            status = pd_fail(err, readers[i].failure.status, "%s", readers[i].failure.message);
    }
    return status;
}

pd_status pd_cuda_finish_loading(pd_device *device, pd_error *err) {
    pd_cuda *cuda = pd_cuda_of(device);
    piece_queue queue = {(const piece *)cuda->pending_loads.data, cuda->pending_loads.size / sizeof(piece), 0};
    size_t n_readers = PD_MIN(PD_MIN(queue.n_pieces, MAX_READERS), pd_usable_cores());
    pd_status status = PD_OK;
    void *buffers = NULL;
    if (n_readers &&
        pd_cuda_check(cuda, cudaHostAlloc(&buffers, n_readers * BUFFERS_PER_READER * PIECE_BYTES, cudaHostAllocMapped),
                      "pinning buffers for weights")) {
        status = run_readers(&queue, buffers, n_readers, err);
        cudaFreeHost(buffers);
    }
    pd_buf_free(&cuda->pending_loads);
    return status == PD_OK ? device->ops->sync(device, err) : status;
}
