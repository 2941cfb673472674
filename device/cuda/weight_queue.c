/* One thread reads about 3 GB/s from the page cache and pinning costs half a second a GiB, so several threads each read
 * through two small pinned buffers: one fills while the other goes to the device. */
#include "device/cuda/weight_queue.h"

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
    pd_weight_patch patch; /* in place of most of the range, if it has a scaling */
    pd_matrix_part source;
} piece;

typedef struct {
    const piece *pieces;
    size_t n_pieces;
    atomic_size_t next;
} piece_queue;

typedef struct {
    piece_queue *queue;
    char *buffers, *device_buffers;
    cudaStream_t streams[BUFFERS_PER_READER];
    pthread_t thread;
    bool started;
    pd_error failure;
} reader;

/* Whole rows where they fit, since those can be read from the file. */
static void queue_patches(pd_cuda *cuda, piece next) {
    pd_weight_patch *patch = &next.patch;
    const uint32_t capacity = PIECE_BYTES / pd_dtype_size(next.source.type), n_inputs = patch->part.n_inputs;
    const uint32_t unit = patch->scaling == PD_FP8_PER_BLOCK ? PD_FP8_BLOCK : 1;
    const uint32_t width = PD_MIN(n_inputs, capacity / unit), height = capacity / width / unit * unit;
    if (unit == 1 && width < n_inputs) pd_cuda_fail(cuda, "rounding weights to FP8", "a layer is too wide");
    for (patch->first_row = 0; patch->first_row < patch->part.n_stacked; patch->first_row += height)
        for (patch->first_input = 0; patch->first_input < n_inputs; patch->first_input += width) {
            patch->n_rows = PD_MIN(height, patch->part.n_stacked - patch->first_row);
            patch->n_inputs = PD_MIN(width, n_inputs - patch->first_input);
            next.range.first = (uint64_t)patch->first_row * n_inputs;
            next.range.count = (uint64_t)patch->n_rows * patch->n_inputs;
            pd_buf_append(&cuda->pending_loads, &next, sizeof next);
        }
}

static void queue_ranges(pd_cuda *cuda, piece next) {
    for (const uint64_t total = next.range.count; next.range.first < total; next.range.first += next.range.count) {
        next.range.count = PD_MIN(total - next.range.first, PIECE_BYTES / pd_dtype_size(next.source.type));
        pd_buf_append(&cuda->pending_loads, &next, sizeof next);
    }
}

void pd_cuda_queue_part(pd_cuda *cuda, const pd_matrix_source *source, const pd_matrix_part *part,
                        const pd_matrix *to) {
    const pd_fp8_scaling rounding = part->type == PD_FP8_E4M3 ? PD_FP8_OFF : source->fp8;
    const piece whole = {.range = {to->weights, source->fp8 ? PD_FP8_E4M3 : cuda->base.activation_type, part->type, 0,
                                   (uint64_t)to->n_stacked * to->n_inputs, to->n_stacked, to->n_inputs,
                                   source->transposed},
                         .patch = {*to, rounding, part->type, 0, to->n_stacked, 0, to->n_inputs},
                         .source = *part};
    if (part->data)
        (rounding ? queue_patches : queue_ranges)(cuda, whole);
    else
        pd_cuda_check(cuda,
                      rounding ? pd_cuda_round_weights(pd_cuda_stream(cuda), &whole.patch, NULL, part->seed)
                               : pd_cuda_make_dummy_weights(pd_cuda_stream(cuda), &whole.range, part->seed),
                      "making weights");
}

/* For a patch whose rows do not follow each other in the source. */
static void gather_patch(const piece *next, char *buffer) {
    const pd_weight_patch *patch = &next->patch;
    const size_t element = pd_dtype_size(next->source.type);
    const size_t down = next->range.transposed ? 1 : patch->part.n_inputs,
                 across = next->range.transposed ? patch->part.n_stacked : 1;
    for (size_t row = patch->first_row; row < patch->first_row + patch->n_rows; row++)
        for (size_t input = patch->first_input; input < patch->first_input + patch->n_inputs; input++)
            buffer =
                mempcpy(buffer, (const char *)next->source.data + (row * down + input * across) * element, element);
}

static pd_status read_piece(const piece *next, char *buffer, pd_error *err) {
    size_t element = pd_dtype_size(next->source.type), start = next->range.first * element;
    size_t bytes = next->range.count * element;
    if (next->patch.scaling && (next->range.transposed || next->patch.n_inputs < next->range.n_inputs)) {
        gather_patch(next, buffer);
        return PD_OK;
    }
    if (next->source.fd < 0) {
        memcpy(buffer, (const char *)next->source.data + start, bytes);
        return PD_OK;
    }
    int cause = pd_read_at(next->source.fd, buffer, bytes, next->source.offset + start);
    return cause ? pd_fail(err, PD_IO, "cannot read weights: %s",
                           cause == ENODATA ? "the file has shrunk" : strerror(cause))
                 : PD_OK;
}

/* Rounding reads each weight twice, and the bus should carry it once. */
static cudaError_t send_patch(const piece *next, const char *buffer, char *device_buffer, cudaStream_t stream) {
    const size_t bytes = next->range.count * pd_dtype_size(next->source.type);
    cudaError_t result = cudaMemcpyAsync(device_buffer, buffer, bytes, cudaMemcpyHostToDevice, stream);
    return result == cudaSuccess ? pd_cuda_round_weights(stream, &next->patch, device_buffer, 0) : result;
}

static cudaError_t send_range(const pd_weight_range *range, const char *buffer, cudaStream_t stream) {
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
            sent(self, next->patch.scaling
                           ? send_patch(next, buffer, self->device_buffers + turn * PIECE_BYTES, self->streams[turn])
                           : send_range(&next->range, buffer, self->streams[turn]));
    }
    for (size_t i = 0; i < n_streams; i++) {
        sent(self, cudaStreamSynchronize(self->streams[i]));
        cudaStreamDestroy(self->streams[i]);
    }
    return NULL;
}

static pd_status run_readers(piece_queue *queue, char *buffers, char *device_buffers, size_t n_readers, pd_error *err) {
    reader readers[MAX_READERS] = {0};
    for (size_t i = 0; i < n_readers; i++) {
        const size_t at = i * BUFFERS_PER_READER * PIECE_BYTES;
        readers[i] = (reader){.queue = queue, .buffers = buffers + at, .device_buffers = device_buffers + at};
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
    const size_t bytes = n_readers * BUFFERS_PER_READER * PIECE_BYTES;
    void *buffers = NULL, *device_buffers = NULL;
    if (n_readers &&
        pd_cuda_check(cuda, cudaHostAlloc(&buffers, bytes, cudaHostAllocMapped), "pinning buffers for weights") &&
        pd_cuda_check(cuda, cudaMalloc(&device_buffers, bytes), "allocating buffers for weights"))
        status = run_readers(&queue, buffers, device_buffers, n_readers, err);
    if (buffers) cudaFreeHost(buffers);
    if (device_buffers) cudaFree(device_buffers);
    pd_buf_free(&cuda->pending_loads);
    return status == PD_OK ? device->ops->sync(device, err) : status;
}
