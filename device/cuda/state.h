/* What the files of the CUDA module share: the device's state and its sticky failure. */
#ifndef PD_DEVICE_CUDA_STATE_H
#define PD_DEVICE_CUDA_STATE_H

#ifdef __cplusplus
extern "C" {
#endif

#include "base/buffer.h"
#include "device/device.h"

#ifdef __cplusplus
}
#endif

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PD_CUDA_EXPORT __attribute__((visibility("default")))

/* Kernels move 16 bytes at a time, which is this many activations. */
enum { PD_CUDA_VECTOR = 8, PD_CUDA_ROW_GROUP = 16 };

/* Row-major, in the activation type or FP8. A gated matrix has its gate rows, then its up rows. Zeros follow the last
 * row, up to a multiple of PD_CUDA_ROW_GROUP. */
struct pd_matrix {
    void *weights;
    void *bias; /* NULL, or one per stacked output */
    uint32_t n_stacked, n_inputs;
    bool gated;
    /* NULL unless the weights are FP8. A row of scales serves 1 << scale_shift rows of weights: PD_FP8_BLOCK if they
     * are scaled by blocks and no part ends within one, and otherwise 1. It has one scale, or one for each block. */
    float *scales;
    uint32_t scale_shift, n_scale_columns;
};

PD_SHARED_INLINE uint32_t pd_matrix_outputs(const pd_matrix *matrix) { return matrix->n_stacked >> matrix->gated; }
PD_SHARED_INLINE size_t pd_matrix_row_bytes(const pd_matrix *matrix) {
    return (size_t)matrix->n_inputs << !matrix->scales;
}

/* The scale of an FP8 weight. In a stack, rows are numbered on through its matrices. */
PD_SHARED_INLINE float *pd_matrix_scale(const pd_matrix *matrix, size_t row, uint32_t input) {
    return matrix->scales + (row >> matrix->scale_shift) * matrix->n_scale_columns +
           (matrix->n_scale_columns > 1 ? input / PD_FP8_BLOCK : 0);
}

/* Whether the products can read an FP8 matrix as it lies. */
static inline bool pd_matrix_is_regular_fp8(const pd_matrix *matrix) {
    return matrix->scales && matrix->n_inputs % (2 * PD_CUDA_VECTOR) == 0 &&
           (matrix->scale_shift || matrix->n_scale_columns == 1);
}

/* Whether Hopper's products, which fetch gates and ups in turns, can. */
static inline bool pd_matrix_has_row_groups(const pd_matrix *matrix) {
    return !matrix->gated || matrix->n_stacked % PD_CUDA_ROW_GROUP == 0;
}

typedef struct pd_blas pd_blas;

typedef struct {
    pd_device base;
    cudaStream_t streams[PD_N_STREAMS];
    uint32_t n_sms;
    size_t max_shared_bytes; /* of one block */
    int capability;          /* 90 for 9.0 */
    bool hopper;             /* runs our sm_90a code: dependent launch, clusters, TMA and wgmma */
    /* The next kernel may start before the last has ended. Copies clear this, because kernels read what was copied
     * (positions, plans, page tables) before they wait for their predecessor. */
    bool may_overlap;
    pd_error failure;

    pd_buf resources;     /* released at close */
    pd_buf pending_loads; /* pieces of matrices that finish_loading will fill */
    pd_device_limits limits;
    pd_blas *blas;
    void *encode_tensor_map; /* the driver's cuTensorMapEncodeTiled, on Hopper */
    void *normed, *product;  /* scratch activations, before and after a product that is not fused */
    float *row_scales;       /* of the rows in `normed`, when they are FP8 */
    void *widened;           /* a 16-bit copy of an FP8 matrix that no product can read */
    size_t widened_bytes;
    bool has_fp8;
    void *segment_sums; /* with FP8 or determinism: for blocks of tiled_gemm.cu that share a tile */
    float *adjusted_logits;
} pd_cuda;

static inline pd_cuda *pd_cuda_of(pd_device *device) { return (pd_cuda *)device; }
static inline cudaStream_t pd_cuda_stream(const pd_cuda *cuda) { return cuda->streams[PD_STREAM_COMPUTE]; }
static inline bool pd_cuda_multiplies_fp8(const pd_cuda *cuda, const pd_matrix *matrix) {
    return cuda->hopper && pd_matrix_is_regular_fp8(matrix) && pd_matrix_has_row_groups(matrix);
}
static inline bool pd_cuda_healthy(const pd_cuda *cuda) { return cuda->failure.status == PD_OK; }

/* Makes a failure stick, unless one already has. Returns whether the device is still healthy. */
bool pd_cuda_check(pd_cuda *cuda, cudaError_t result, const char *doing);
void pd_cuda_fail(pd_cuda *cuda, const char *doing, const char *cause);
/* The sticky failure, or PD_OK. */
pd_status pd_cuda_status(const pd_cuda *cuda, pd_error *err);

/* Takes `resource` over, also on failure. */
pd_status pd_cuda_own(pd_cuda *cuda, void *resource, void (*release)(void *), pd_error *err);
void pd_cuda_release_all(pd_cuda *cuda);
/* Both are zeroed and last until the device is closed. */
pd_status pd_cuda_alloc(pd_device *device, size_t bytes, void **out, pd_error *err);
pd_status pd_cuda_alloc_host(pd_device *device, size_t bytes, void **out, pd_error *err);

#ifdef __cplusplus
}
#endif

#endif
