/* cuBLASLt is column-major, so it sees out^T = matrix * in^T, with the matrix transposed from how it lies.
 *
 * Its heuristic picks among many kernels by the number of rows, and loading one waits for all the queued steps. So the
 * first product of each kind, which is in the warm-up, picks and loads a kernel for every range of rows. */
#include "device/cuda/blas.h"

#include "base/math.h"

#include <cublasLt.h>
#include <stdlib.h>

enum { WORKSPACE_BYTES = 32 << 20 }; /* what NVIDIA recommends for Hopper */

enum { N_RANGES = 54, LOADING_ROWS = 64 };

typedef struct {
    uint32_t n_stacked, n_inputs;
    pd_output_mode mode;
    bool biased;
    cublasLtMatmulHeuristicResult_t choices[N_RANGES];
} product_kind;

struct pd_blas {
    pd_buf kinds;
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
    pd_buf_free(&blas->kinds);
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

/* The last range, which ends at 8,192, also serves all that is longer. */
static uint32_t range_end(uint32_t range) {
    return range < 8 ? 32 * (range + 1) : range < 38 ? 128 * (range - 5) : 256 * (range - 21);
}

static uint32_t range_of(uint32_t n_rows) {
    uint32_t range = 0;
    while (range + 1 < N_RANGES && range_end(range) < n_rows) range++;
    return range;
}

static void run(pd_cuda *cuda, const pd_linear_op *op, const cublasLtMatmulHeuristicResult_t *choice) {
    const float one = 1, kept = op->mode == PD_OUT_ADD ? 1 : 0;
    product p;
    if (!describe(cuda, op, &p)) return;
    /* Without an algorithm, the library picks one for this very shape. */
    const cublasLtMatmulAlgo_t *attempts[] = {choice->state == CUBLAS_STATUS_SUCCESS ? &choice->algo : NULL, NULL};
    cublasStatus_t result = CUBLAS_STATUS_NOT_SUPPORTED;
    for (size_t i = 0; i < PD_COUNT(attempts) && result == CUBLAS_STATUS_NOT_SUPPORTED; i++)
        result = cublasLtMatmul(cuda->blas->handle, &p.how, &one, op->matrix->weights, &p.matrix, op->in, &p.in, &kept,
                                op->out, &p.out, op->out, &p.out, attempts[i], cuda->blas->workspace, WORKSPACE_BYTES,
                                pd_cuda_stream(cuda));
    check(cuda, result);
    cuda->may_overlap = cuda->hopper;
}

static cublasLtMatmulHeuristicResult_t choose(pd_cuda *cuda, pd_linear_op op, uint32_t n_rows) {
    const uint64_t workspace_bytes = WORKSPACE_BYTES;
    cublasLtMatmulPreferenceOpaque_t wishes;
    cublasLtMatmulHeuristicResult_t choice = {0};
    product p;
    int n_found = 0;
    op.n_rows = n_rows;
    check(cuda, cublasLtMatmulPreferenceInit(&wishes));
    check(cuda, cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                     &workspace_bytes, sizeof workspace_bytes));
    if (describe(cuda, &op, &p))
        cublasLtMatmulAlgoGetHeuristic(cuda->blas->handle, &p.how, &p.matrix, &p.in, &p.out, &p.out, &wishes, 1,
                                       &choice, &n_found);
    if (n_found == 0) choice.state = CUBLAS_STATUS_NOT_SUPPORTED;
    return choice;
}

static void load_kernels(pd_cuda *cuda, const pd_linear_op *op, product_kind *kind) {
    const bool logits = op->mode == PD_OUT_LOGITS;
    const uint32_t max_rows = PD_MAX(cuda->limits.max_logit_rows, logits ? 0 : cuda->limits.max_rows);
    pd_linear_op trial = *op;
    trial.out = logits ? cuda->adjusted_logits : cuda->product;
    trial.n_rows = PD_MIN(op->n_rows, LOADING_ROWS);
    for (uint32_t range = 0; range < N_RANGES; range++) {
        kind->choices[range].state = CUBLAS_STATUS_NOT_SUPPORTED;
        if (range > range_of(max_rows)) continue;
        kind->choices[range] = choose(cuda, *op, range_end(range));
        run(cuda, &trial, &kind->choices[range]);
    }
}

static const product_kind *kind_of(pd_cuda *cuda, const pd_linear_op *op) {
    const pd_matrix *matrix = op->matrix;
    pd_buf *kinds = &cuda->blas->kinds;
    for (size_t i = 0; i < kinds->size / sizeof(product_kind); i++) {
        const product_kind *kind = (const product_kind *)kinds->data + i;
        if (kind->n_stacked == matrix->n_stacked && kind->n_inputs == matrix->n_inputs && kind->mode == op->mode &&
            kind->biased == (matrix->bias != NULL))
            return kind;
    }
    product_kind *fresh = pd_buf_extend(kinds, sizeof *fresh);
    if (!fresh) return NULL;
    *fresh = (product_kind){
        .n_stacked = matrix->n_stacked, .n_inputs = matrix->n_inputs, .mode = op->mode, .biased = matrix->bias != NULL};
    load_kernels(cuda, op, fresh);
    return fresh;
}

void pd_blas_multiply(pd_cuda *cuda, const pd_linear_op *op) {
    const product_kind *kind = kind_of(cuda, op);
    if (kind)
        run(cuda, op, &kind->choices[range_of(op->n_rows)]);
    else
        pd_cuda_fail(cuda, "calling cuBLASLt", "out of memory");
}
