#include "device/cuda/linear.h"

#include "device/cuda/blas.h"
#include "device/cuda/kernels.h"

static void multiply_with_library(pd_cuda *cuda, const pd_linear_op *op) {
    if (!op->matrix->gated && op->activation == PD_ACT_NONE) {
        pd_blas_multiply(cuda, op);
        return;
    }
    pd_linear_op plain = *op;
    plain.out = cuda->product;
    pd_blas_multiply(cuda, &plain);
    pd_cuda_activate(cuda, op, cuda->product);
}

void pd_cuda_linear(pd_device *device, const pd_linear_op *whole) {
    pd_cuda *cuda = pd_cuda_of(device);
    pd_linear_op op = *whole;
    if (op.n_rows == 0) return;
    pd_matrix wide;
    if (op.matrix->scales) {
        pd_cuda_widen_weights(cuda, op.matrix);
        wide = *op.matrix;
        wide.weights = cuda->widened, wide.scales = NULL;
        op.matrix = &wide;
    }
    bool one_row = pd_cuda_gemv_fits(&op), fuses_norm = one_row && op.norm.kind == PD_NORM_RMS && !op.norm.bias;
    if (op.norm.kind != PD_NORM_NONE && !fuses_norm) {
        pd_cuda_norm(cuda, &(pd_add_norm_op){cuda->normed, op.in, op.norm, op.n_rows, op.matrix->n_inputs});
        op.in = cuda->normed;
        op.norm.kind = PD_NORM_NONE;
    }
    if (one_row)
        pd_cuda_gemv(cuda, &op);
    else if (pd_cuda_skinny_gemm_fits(cuda, &op))
        pd_cuda_skinny_gemm(cuda, &op);
    else if (pd_cuda_gated_gemm_fits(cuda, &op))
        pd_cuda_gated_gemm(cuda, &op);
    else
        multiply_with_library(cuda, &op);
}
