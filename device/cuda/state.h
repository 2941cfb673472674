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
enum { PD_CUDA_VECTOR = 8 };

/* Row-major, in the activation type, as cuBLASLt wants it. A gated matrix has its gate rows, then its up rows. */
struct pd_matrix {
    void *weights;
    void *bias; /* NULL, or one per stacked output */
    uint32_t n_stacked, n_inputs;
    bool gated;
};

static inline uint32_t pd_matrix_outputs(const pd_matrix *matrix) { return matrix->n_stacked >> matrix->gated; }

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
    float *adjusted_logits;
} pd_cuda;

static inline pd_cuda *pd_cuda_of(pd_device *device) { return (pd_cuda *)device; }
static inline cudaStream_t pd_cuda_stream(const pd_cuda *cuda) { return cuda->streams[PD_STREAM_COMPUTE]; }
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
