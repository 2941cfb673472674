/* What surrounds the experts' products: choosing before them, and combining after. */
#include "device/cuda/expert_choice.cuh"
#include "device/cuda/experts.h"
#include "device/cuda/kernels.h"

extern "C" {
#include "device/cuda/linear.h"
#include "device/cuda/weights.h"
}

#include <stdlib.h>

namespace {

constexpr uint32_t CHOOSING_WARPS = 4, COMBINING_THREADS = 128;

/* A warp to a row. */
template <int MAX_EXPERTS>
__global__ void choose(pd_experts_scratch scratch, const int32_t *pages, uint32_t n_rows, bool renormalised) {
    const uint32_t lane = threadIdx.x % WARP, row = blockIdx.x * CHOOSING_WARPS + threadIdx.x / WARP;
    const uint32_t n_experts = scratch.shape.n_experts, n_chosen = scratch.shape.n_chosen, pair = row * n_chosen + lane;
    let_successor_start();
    const bool idle = row >= n_rows || only_pads(pages, row);
    wait_for_predecessor();
    if (idle) return;

    const Choice choice =
        Candidates<MAX_EXPERTS>(scratch.logits + (size_t)row * n_experts, n_experts, true).take(n_chosen, renormalised);
    if (lane >= n_chosen) return;
    const uint32_t place = atomicAdd(scratch.counts + choice.expert * PD_EXPERT_COUNT_STRIDE, 1);
    scratch.shares[pair] = choice.share;
    scratch.lists[(size_t)choice.expert * scratch.max_rows + place] = pair;
}

/* blockIdx.y picks a stretch of the row. Also empties the lists for the next operation. */
template <typename T> __global__ void combine(T *out, pd_experts_scratch scratch, const int32_t *pages) {
    const uint32_t row = blockIdx.x, at = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
    const uint32_t width = scratch.shape.width, n_chosen = scratch.shape.n_chosen;
    let_successor_start();
    const bool idle = at >= width || only_pads(pages, row);
    wait_for_predecessor();
    if (row == 0 && blockIdx.y == 0)
        for (uint32_t expert = threadIdx.x; expert < scratch.shape.n_experts; expert += blockDim.x)
            scratch.counts[expert * PD_EXPERT_COUNT_STRIDE] = 0;
    if (idle) return;

    Floats<VECTOR> sum = load(out + (size_t)row * width + at);
#pragma unroll 8
    for (uint32_t pair = row * n_chosen; pair < (row + 1) * n_chosen; pair++) {
        const Floats<VECTOR> suggestion = load((const T *)scratch.suggestions + (size_t)pair * width + at);
        for (int i = 0; i < VECTOR; i++) sum[i] += scratch.shares[pair] * suggestion[i];
    }
    store(out + (size_t)row * width + at, sum);
}

/* Leaves the logits, and with `keeps_normed` the rows that they came from. */
void ask_router(pd_cuda *cuda, const pd_experts_op *op, bool keeps_normed) {
    const pd_experts_scratch &scratch = *op->scratch;
    pd_linear_op router = {scratch.logits, op->in, op->router, op->norm, PD_ACT_NONE, PD_OUT_LOGITS, op->n_rows};
    if (!keeps_normed) return pd_cuda_linear(&cuda->base, &router);
    const pd_add_norm_op norm = {scratch.normed, op->in, op->norm, op->n_rows, scratch.shape.width};
    pd_cuda_norm(cuda, &norm);
    router.in = scratch.normed, router.norm = {};
    if (cuda->hopper)
        pd_cuda_skinny_gemm(cuda, &router);
    else
        pd_cuda_linear(&cuda->base, &router);
}

void run_by_lists(pd_cuda *cuda, const pd_experts_op *op) {
    const pd_experts_scratch &scratch = *op->scratch;
    launch(cuda, scratch.shape.n_experts <= FEW_EXPERTS ? choose<FEW_EXPERTS> : choose<PD_MAX_EXPERTS>,
           {PD_DIV_UP(op->n_rows, CHOOSING_WARPS), CHOOSING_WARPS * WARP}, scratch, op->pages, op->n_rows,
           op->renormalised);
    pd_cuda_expert_gemm(cuda, op);
    const dim3 grid(op->n_rows, PD_DIV_UP(scratch.shape.width / VECTOR, COMBINING_THREADS));
    with_type(cuda->base.activation_type, [&](auto type) {
        using T = decltype(type);
        launch(cuda, combine<T>, {grid, COMBINING_THREADS}, (T *)op->out, scratch, op->pages);
    });
}

} // namespace

pd_status pd_cuda_load_experts(pd_device *device, const pd_matrix_source *sources, uint32_t n_sources, pd_matrix **out,
                               pd_error *err) {
    if (sources->fp8 && sources->n_inputs % (2 * VECTOR))
        return pd_fail(err, PD_UNSUPPORTED, "the GPU needs FP8 experts whose widths are multiples of %d, not %u",
                       2 * VECTOR, sources->n_inputs);
    return pd_cuda_load_stack(device, sources, n_sources, out, err);
}

pd_status pd_cuda_reserve_experts(pd_device *device, const pd_experts_shape *shape, pd_experts_scratch **out,
                                  pd_error *err) {
    pd_cuda *cuda = pd_cuda_of(device);
    if (shape->n_experts > cuda->limits.vocab_size) /* the router borrows the output head's scratch space */
        return pd_fail(err, PD_UNSUPPORTED, "the GPU cannot run a model with more experts than tokens");
    auto *scratch = (pd_experts_scratch *)calloc(1, sizeof **out);
    if (!scratch) return pd_fail_no_memory(err);
    PD_TRY(pd_cuda_own(cuda, scratch, free, err));
    scratch->shape = *shape;
    scratch->max_rows = cuda->limits.max_rows;
    const size_t n_rows = scratch->max_rows, n_pairs = n_rows * shape->n_chosen;
    const size_t element = pd_dtype_size(device->activation_type);
    const struct {
        void *buffer;
        size_t bytes;
    } buffers[] = {
        {&scratch->normed, n_rows * shape->width * element},
        {&scratch->logits, n_rows * shape->n_experts * sizeof(float)},
        {&scratch->shares, n_pairs * sizeof(float)},
        {&scratch->counts, shape->n_experts * PD_EXPERT_COUNT_STRIDE * sizeof(uint32_t)},
        {&scratch->lists, n_rows * shape->n_experts * sizeof(uint32_t)},
        {&scratch->features, n_pairs * shape->expert_size * element},
        {&scratch->rounded, PD_MAX(n_rows * shape->width, n_pairs * shape->expert_size)},
        {&cuda->row_scales,
         PD_MAX(n_pairs, cuda->limits.max_logit_rows) * sizeof(float)}, /* in place of a shorter one */
        {&scratch->suggestions, n_pairs * shape->width * element},
    };
    for (const auto &entry : buffers) PD_TRY(pd_cuda_alloc(device, entry.bytes, (void **)entry.buffer, err));
    *out = scratch;
    return PD_OK;
}

void pd_cuda_experts(pd_device *device, const pd_experts_op *op) {
    pd_cuda *cuda = pd_cuda_of(device);
    if (op->n_rows == 0) return;
    const bool few_rows = pd_cuda_expert_gemv_fits(op);
    ask_router(cuda, op, !few_rows);
    (few_rows ? pd_cuda_expert_gemv : run_by_lists)(cuda, op);
}
