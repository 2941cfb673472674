/* What follows the sums of a product in our own kernels: bias, activation, gate and the store. */
#pragma once

#include "device/cuda/vector.cuh"

template <typename T> struct Epilogue {
    void *out;
    const T *bias;
    uint32_t n_outputs;
    bool gated;
    pd_activation activation;
    pd_output_mode mode;

    explicit Epilogue(const pd_linear_op &op)
        : out(op.out), bias((const T *)op.matrix->bias), n_outputs(pd_matrix_outputs(op.matrix)),
          gated(op.matrix->gated), activation(op.activation), mode(op.mode) {}

    /* For outputs [output, output + N) of a row. `up` counts only if the matrix is gated. */
    template <int N> __device__ void finish(uint32_t row, uint32_t output, Floats<N> sum, Floats<N> up) const {
        size_t at = (size_t)row * n_outputs + output;
        if (mode == PD_OUT_LOGITS) return store((float *)out + at, sum);
        Floats<N> sum_bias = {}, up_bias = {}, before = {};
        if (bias) sum_bias = load<N>(bias + output);
        if (bias && gated) up_bias = load<N>(bias + n_outputs + output);
        if (mode == PD_OUT_ADD) before = load<N>((const T *)out + at);
#pragma unroll
        for (int i = 0; i < N; i++)
            sum[i] = before[i] + activate(activation, sum[i] + sum_bias[i]) * (gated ? up[i] + up_bias[i] : 1);
        store((T *)out + at, sum);
    }
};
