/* Head norms, RoPE and the write to the pool, in one pass over a row of QKV.
 *
 * A block takes a row. A thread takes VECTOR elements from the first half of a head and their partners from the second,
 * and the threads of a head are neighbouring lanes. */
#include "device/cuda/kernels.h"
#include "device/cuda/vector.cuh"

namespace {

constexpr uint32_t MAX_HALF_DIM = WARP * VECTOR, MAX_THREADS = 512;

struct Halves {
    Floats<VECTOR> low, high;
};

__device__ void normalise(Halves &x, const pd_norm &norm, float mean_square, uint32_t at, uint32_t half_dim) {
    float scale = rsqrtf(mean_square + norm.epsilon);
    Floats<VECTOR> low = load(norm.weight + at), high = load(norm.weight + half_dim + at);
    for (int i = 0; i < VECTOR; i++) x.low[i] *= scale * low[i], x.high[i] *= scale * high[i];
}

__device__ void rotate(Halves &x, Floats<VECTOR> cosine, Floats<VECTOR> sine) {
    for (int i = 0; i < VECTOR; i++) {
        float low = x.low[i], high = x.high[i];
        x.low[i] = low * cosine[i] - high * sine[i];
        x.high[i] = high * cosine[i] + low * sine[i];
    }
}

/* Returns whether every element was finite. Conversion to FP8 saturates. */
template <typename KV> __device__ bool store_finite(KV *to, Floats<VECTOR> x, float scale) {
    constexpr bool FP8 = sizeof(KV) == 1;
    bool all_finite = true;
    for (int i = 0; i < VECTOR; i++) {
        bool finite = isfinite(FP8 ? x[i] : (float)KV(x[i]));
        x[i] = !finite ? 0 : FP8 ? x[i] / scale : x[i];
        all_finite &= finite;
    }
    store(to, x);
    return all_finite;
}

template <typename T, typename KV> __global__ void store_kv(pd_store_kv_op op, uint32_t lanes_per_head) {
    __shared__ alignas(16) float cosines[MAX_HALF_DIM], sines[MAX_HALF_DIM];
    let_successor_start();
    const uint32_t row = blockIdx.x, dim = op.format.head_dim, half_dim = dim / 2, n_kv_heads = op.format.n_heads;
    const uint32_t first_value_head = op.n_q_heads + n_kv_heads, n_heads = first_value_head + n_kv_heads;
    const int32_t position = op.positions[row], page = op.pages[row];
    for (uint32_t i = threadIdx.x; op.frequencies && i < half_dim; i += blockDim.x) {
        float sine, cosine;
        sincosf((float)position * op.frequencies[i], &sine, &cosine);
        cosines[i] = cosine * op.rotation_gain, sines[i] = sine * op.rotation_gain;
    }
    __syncthreads();
    wait_for_predecessor();

    const uint32_t at = threadIdx.x % lanes_per_head * VECTOR;
    for (uint32_t first_head = 0; first_head < n_heads; first_head += blockDim.x / lanes_per_head) {
        uint32_t head = first_head + threadIdx.x / lanes_per_head;
        bool active = head < n_heads && at < half_dim, is_query = head < op.n_q_heads,
             is_value = head >= first_value_head;
        const T *in = (const T *)op.qkv + ((size_t)row * n_heads + head) * dim + at;
        Halves x = {};
        if (active) x = {load(in), load(in + half_dim)};
        float mean_square = warp_sum(sum_of_squares(x.low) + sum_of_squares(x.high), lanes_per_head) / dim;
        if (!active) continue;

        const pd_norm norm = is_query ? op.q_norm : op.k_norm;
        if (!is_value && norm.kind != PD_NORM_NONE) normalise(x, norm, mean_square, at, half_dim);
        if (!is_value && op.frequencies) rotate(x, load(cosines + at), load(sines + at));
        if (is_query) {
            T *q = (T *)op.q + ((size_t)row * op.n_q_heads + head) * dim + at;
            store(q, x.low), store(q + half_dim, x.high);
        } else if (page >= 0) {
            uint32_t kv_head = head - (is_value ? first_value_head : op.n_q_heads), tokens = op.format.page_tokens;
            size_t entry = ((size_t)page * n_kv_heads + kv_head) * tokens + position % tokens;
            KV *to = (KV *)(is_value ? op.layer.values : op.layer.keys) + entry * dim + at;
            float scale = is_value ? op.layer.value_scale : op.layer.key_scale;
            if (!(store_finite(to, x.low, scale) & store_finite(to + half_dim, x.high, scale)))
                op.faults[op.owners[row]] = 1;
        }
    }
}

} // namespace

void pd_cuda_store_kv(pd_device *device, const pd_store_kv_op *op) {
    pd_cuda *cuda = pd_cuda_of(device);
    uint32_t half_dim = op->format.head_dim / 2, lanes_per_head = 1;
    if (op->format.head_dim % (2 * VECTOR) || half_dim > MAX_HALF_DIM)
        return pd_cuda_fail(cuda, "storing keys", "the head size is not a multiple of 16 up to 512");
    if (op->format.type != PD_FP8_E4M3 && op->format.type != device->activation_type)
        return pd_cuda_fail(cuda, "storing keys", "the pool's type is neither the activations' nor FP8");
    while (lanes_per_head * VECTOR < half_dim) lanes_per_head *= 2;
    uint32_t threads = PD_ROUND_UP((op->n_q_heads + 2 * op->format.n_heads) * lanes_per_head, WARP);
    with_type(device->activation_type, [&](auto type) {
        using T = decltype(type);
        launch(cuda, op->format.type == PD_FP8_E4M3 ? store_kv<T, __nv_fp8_e4m3> : store_kv<T, T>,
               {op->n_rows, PD_MIN(threads, MAX_THREADS)}, *op, lanes_per_head);
    });
}
