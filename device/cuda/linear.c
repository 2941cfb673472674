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

/* Leaves `op` with no norm. */
static void prepare_rows(pd_cuda *cuda, pd_linear_op *op, bool in_fp8) {
    if (op->norm.kind == PD_NORM_NONE && !in_fp8) return;
    const pd_add_norm_op rows = {cuda->normed, op->in, op->norm, op->n_rows, op->matrix->n_inputs};
    (in_fp8 ? pd_cuda_round_rows : pd_cuda_norm)(cuda, &rows);
    op->in = cuda->normed;
    op->norm.kind = PD_NORM_NONE;
}

static void multiply_one_row(pd_cuda *cuda, pd_linear_op op) {
    if (op.norm.kind != PD_NORM_RMS || op.norm.bias) prepare_rows(cuda, &op, false);
    pd_cuda_gemv(cuda, &op);
}

static void multiply_rows(pd_cuda *cuda, pd_linear_op op) {
    const bool fp8 = op.matrix->scales, ours = cuda->hopper && pd_matrix_has_row_groups(op.matrix);
    const bool few = op.n_rows <= PD_CUDA_SKINNY_ROWS;
    prepare_rows(cuda, &op, fp8);
    if (ours && !few && pd_cuda_try_tiled_gemm(cuda, &op)) return;
    if (ours && (few || fp8 || cuda->base.deterministic))
        pd_cuda_skinny_gemm(cuda, &op);
    else
        multiply_with_library(cuda, &op);
}

static void multiply_widened(pd_cuda *cuda, pd_linear_op op) {
    pd_cuda_widen_weights(cuda, op.matrix);
    pd_matrix wide = *op.matrix;
    wide.weights = cuda->widened, wide.scales = NULL, wide.scale_shift = 0;
    op.matrix = &wide;
    multiply_rows(cuda, op);
}

void pd_cuda_linear(pd_device *device, const pd_linear_op *op) {
    pd_cuda *cuda = pd_cuda_of(device);
    if (op->n_rows == 0) return;
    if (pd_cuda_gemv_fits(op) && !device->deterministic)
        multiply_one_row(cuda, *op);
    else if (op->matrix->scales && !pd_cuda_multiplies_fp8(cuda, op->matrix))
        multiply_widened(cuda, *op);
    else
        multiply_rows(cuda, *op);
}
