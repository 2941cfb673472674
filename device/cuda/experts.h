/* A mixture of experts on the GPU, with no round trip to the host, so that a graph can hold it:
 *
 *   norm -> router -> choose -> gated product -> output product -> combine
 *
 * A pair is a row with one of its choices, numbered row * n_chosen + choice. Nothing is sorted or moved: choosing
 * appends each pair to its expert's list, and the products gather and scatter by those lists. The order within a list
 * varies from run to run, and changes no result. Very few rows take a shorter way, without lists. */
#ifndef PD_DEVICE_CUDA_EXPERTS_H
#define PD_DEVICE_CUDA_EXPERTS_H

#include "device/cuda/state.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Atomic additions to one sector of memory queue behind each other, so each count has its own. */
enum { PD_EXPERT_COUNT_STRIDE = 8 };

struct pd_experts_scratch {
    pd_experts_shape shape;
    uint32_t max_rows;
    void *normed;      /* [row][width] */
    float *logits;     /* [row][expert] */
    float *shares;     /* [pair] */
    uint32_t *counts;  /* [expert][PD_EXPERT_COUNT_STRIDE]: the length of each list; zeros between operations */
    uint32_t *lists;   /* [expert][max_rows] */
    void *features;    /* [pair][expert_size] */
    void *rounded;     /* `normed` or `features` in FP8 */
    void *suggestions; /* [pair][width]: an expert's output, before its share is taken */
};

/* The device table's load_stack, reserve_experts and experts. */
pd_status pd_cuda_load_experts(pd_device *device, const pd_matrix_source *sources, uint32_t n_sources, pd_matrix **out,
                               pd_error *err);
pd_status pd_cuda_reserve_experts(pd_device *device, const pd_experts_shape *shape, pd_experts_scratch **out,
                                  pd_error *err);
void pd_cuda_experts(pd_device *device, const pd_experts_op *op);

/* From `normed` to `features` to `suggestions`, straight after the kernel that fills the lists. */
void pd_cuda_expert_gemm(pd_cuda *cuda, const pd_experts_op *op);

/* One of those two products, on Hopper. */
bool pd_cuda_expert_tiled_gemm_fits(const pd_cuda *cuda, const pd_experts_op *op, const pd_matrix *stack);
void pd_cuda_expert_tiled_gemm(pd_cuda *cuda, const pd_experts_op *op, const pd_matrix *stack);

/* All that follows the router, for very few rows, straight after the kernel that writes `logits`. */
bool pd_cuda_expert_gemv_fits(const pd_experts_op *op);
void pd_cuda_expert_gemv(pd_cuda *cuda, const pd_experts_op *op);

#ifdef __cplusplus
}
#endif

#endif
