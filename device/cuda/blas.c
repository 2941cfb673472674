/* cuBLASLt is column-major, so it sees out^T = matrix * in^T, with the matrix transposed from how it lies. */
#include "device/cuda/blas.h"

#include <cublasLt.h>
#include <stdlib.h>

enum { WORKSPACE_BYTES = 32 << 20 }; /* what NVIDIA recommends for Hopper */

struct pd_blas {
    cublasLtHandle_t handle;
    void *workspace;
};

/* Descriptors in our own memory, so that a product allocates nothing. */
typedef struct {
    cublasLtMatmulDescOpaque_t how;
    cublasLtMatrixLayoutOpaque_t matrix, in, out;
} product;

static void close_blas(void *resource) {
    pd_blas *blas = resource;
    if (blas->handle) cublasLtDestroy(blas->handle);
    free(blas);
}

static bool check(pd_cuda *cuda, cublasStatus_t result) {
    if (result != CUBLAS_STATUS_SUCCESS) pd_cuda_fail(cuda, "calling cuBLASLt", cublasLtGetStatusString(result));
    return pd_cuda_healthy(cuda);
}

pd_status pd_blas_open(pd_cuda *cuda, pd_error *err) {
    pd_blas *blas = calloc(1, sizeof *blas);
    if (!blas) return pd_fail_no_memory(err);
    PD_TRY(pd_cuda_own(cuda, blas, close_blas, err));
    cuda->blas = blas;
    if (!check(cuda, cublasLtCreate(&blas->handle))) return pd_cuda_status(cuda, err);
    return pd_cuda_alloc(&cuda->base, WORKSPACE_BYTES, &blas->workspace, err);
}

#define SET(p, name, value) \
    cublasLtMatmulDescSetAttribute(&(p)->how, CUBLASLT_MATMUL_DESC_##name, &(value), sizeof(value))

static bool describe(pd_cuda *cuda, const pd_linear_op *op, product *p) {
    const pd_matrix *matrix = op->matrix;
    const cudaDataType type = cuda->base.activation_type == PD_F16 ? CUDA_R_16F : CUDA_R_16BF;
    const cublasOperation_t transpose = CUBLAS_OP_T;
    const cublasLtEpilogue_t add_bias = CUBLASLT_EPILOGUE_BIAS;
    check(cuda, cublasLtMatmulDescInit(&p->how, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    check(cuda, SET(p, TRANSA, transpose));
    if (matrix->bias && op->mode != PD_OUT_LOGITS) {
        check(cuda, SET(p, EPILOGUE, add_bias));
        check(cuda, SET(p, BIAS_POINTER, matrix->bias));
    }
    check(cuda, cublasLtMatrixLayoutInit(&p->matrix, type, matrix->n_inputs, matrix->n_stacked, matrix->n_inputs));
    check(cuda, cublasLtMatrixLayoutInit(&p->in, type, matrix->n_inputs, op->n_rows, matrix->n_inputs));
    return check(cuda, cublasLtMatrixLayoutInit(&p->out, op->mode == PD_OUT_LOGITS ? CUDA_R_32F : type,
                                                matrix->n_stacked, op->n_rows, matrix->n_stacked));
}

void pd_blas_multiply(pd_cuda *cuda, const pd_linear_op *op) {
    const float one = 1, kept = op->mode == PD_OUT_ADD ? 1 : 0;
    product p;
    if (!pd_cuda_healthy(cuda) || !describe(cuda, op, &p)) return;
    /* Without an algorithm, the library takes its heuristic's first choice, and caches it by shape. */
    check(cuda, cublasLtMatmul(cuda->blas->handle, &p.how, &one, op->matrix->weights, &p.matrix, op->in, &p.in, &kept,
                               op->out, &p.out, op->out, &p.out, NULL, cuda->blas->workspace, WORKSPACE_BYTES,
                               pd_cuda_stream(cuda)));
    cuda->may_overlap = cuda->hopper;
}
