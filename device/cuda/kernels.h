/* The launchers of our own kernels. Unless one takes a stream, it queues on the compute stream and failures stick. */
#ifndef PD_DEVICE_CUDA_KERNELS_H
#define PD_DEVICE_CUDA_KERNELS_H

#include "device/cuda/state.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An H100 also runs a module that was built without sm_90a, in which the Hopper kernels are empty. Fails if the module
 * has no code for this GPU. */
cudaError_t pd_cuda_runs_hopper_code(bool *answer);

void pd_cuda_embed(pd_device *device, const pd_embed_op *op);
void pd_cuda_add_norm(pd_device *device, const pd_add_norm_op *op);
void pd_cuda_gather(pd_device *device, const pd_gather_op *op);
void pd_cuda_store_kv(pd_device *device, const pd_store_kv_op *op);
void pd_cuda_sample(pd_device *device, const pd_sample_op *op);

/* out = norm(in) */
void pd_cuda_norm(pd_cuda *cuda, const pd_add_norm_op *op);
/* The same in FP8, with each row's scale in cuda->row_scales. The norm may be none. */
void pd_cuda_round_rows(pd_cuda *cuda, const pd_add_norm_op *op);
/* Finishes a product of op->matrix, whose stacked outputs are in `product`, with op's activation and gate. */
void pd_cuda_activate(pd_cuda *cuda, const pd_linear_op *op, const void *product);

/* One row, with an RMS norm or none. */
bool pd_cuda_gemv_fits(const pd_linear_op *op);
void pd_cuda_gemv(pd_cuda *cuda, const pd_linear_op *op);

/* The next two are for Hopper and a matrix with row groups, and ignore op->norm. An FP8 matrix must be regular, and
 * takes the rows from pd_cuda_round_rows. On a deterministic device they give the same bits. */

/* Any product, and the fastest up to this many rows. */
enum { PD_CUDA_SKINNY_ROWS = 64 };
void pd_cuda_skinny_gemm(pd_cuda *cuda, const pd_linear_op *op);
/* A product of many rows. Returns false, having done nothing, where it cannot or another kernel is faster. */
bool pd_cuda_try_tiled_gemm(pd_cuda *cuda, const pd_linear_op *op);
size_t pd_cuda_segment_sums_bytes(const pd_cuda *cuda);

/* A step's small transfers, done by a kernel so that they never queue behind pages on the copy engines. */
void pd_cuda_copy_small(pd_cuda *cuda, const pd_strided_copy *copy);

/* Elements [first, first + count) of a matrix part, in the order in which they are stored. */
typedef struct {
    void *part; /* the part's first row in the matrix */
    pd_dtype type, stored_type;
    uint64_t first, count;
    uint32_t n_outputs, n_inputs;
    bool transposed;
} pd_weight_range;

cudaError_t pd_cuda_convert_weights(cudaStream_t stream, const pd_weight_range *range, const void *stored);
cudaError_t pd_cuda_make_dummy_weights(cudaStream_t stream, const pd_weight_range *range, uint64_t seed);

/* A rectangle of a matrix part, which holds every weight that shares a scale with one in it. */
typedef struct {
    pd_matrix part; /* the part alone */
    pd_fp8_scaling scaling;
    pd_dtype stored_type;
    uint32_t first_row, n_rows, first_input, n_inputs;
} pd_weight_patch;

/* Fills in the patch's FP8 weights and scales, from its rows in `stored` or, if that is NULL, from the seed. */
cudaError_t pd_cuda_round_weights(cudaStream_t stream, const pd_weight_patch *patch, const void *stored, uint64_t seed);
/* Copies an FP8 matrix to cuda->widened, in the activation type. */
void pd_cuda_widen_weights(pd_cuda *cuda, const pd_matrix *matrix);

#ifdef __cplusplus
}
#endif

#endif
