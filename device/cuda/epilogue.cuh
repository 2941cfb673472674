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
    bool rounds_before_adding = false; /* as tiled_gemm.cu must */

    explicit Epilogue(const pd_linear_op &op)
        : out(op.out), bias((const T *)op.matrix->bias), n_outputs(pd_matrix_outputs(op.matrix)),
          gated(op.matrix->gated), activation(op.activation), mode(op.mode) {}

    /* What a result is added to. */
    __device__ float addend(uint32_t row, uint32_t output) const {
        return mode == PD_OUT_ADD ? (float)((const T *)out)[(size_t)row * n_outputs + output] : 0;
    }

    /* `up` counts only if the matrix is gated. */
    __device__ void finish(uint32_t row, uint32_t output, float sum, float up, float addend) const {
        const size_t at = (size_t)row * n_outputs + output;
        if (mode == PD_OUT_LOGITS) {
            ((float *)out)[at] = sum;
            return;
        }
        if (bias) sum += (float)bias[output];
        if (bias && gated) up += (float)bias[n_outputs + output];
        const float result = activate(activation, sum) * (gated ? up : 1);
        ((T *)out)[at] = T(mode == PD_OUT_ADD ? addend + (rounds_before_adding ? (float)T(result) : result) : result);
    }
};
