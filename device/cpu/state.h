/* What the files of the CPU device share. */
#ifndef PD_DEVICE_CPU_STATE_H
#define PD_DEVICE_CPU_STATE_H

#include "device/cpu/cpu.h"
#include "device/cpu/kernels.h"
#include "device/cpu/memory.h"

typedef struct {
    pd_device base;
    pd_cpu_isa isa;
    const pd_cpu_kernels *kernels;
    pd_thread_pool *threads;
    pd_cpu_memory memory;

    uint32_t max_rows;
    float *packed_rows; /* the input of a product */
    size_t packed_floats;
    float *thread_scratch;
    size_t thread_floats; /* for each thread */
} pd_cpu;

static inline pd_cpu *pd_cpu_of(pd_device *device) { return (pd_cpu *)device; }

static inline float *pd_cpu_scratch(const pd_cpu *cpu, uint32_t thread, size_t n_floats) {
    PD_ASSERT(n_floats <= cpu->thread_floats);
    return cpu->thread_scratch + thread * cpu->thread_floats;
}

/* Sampling needs this many floats of a thread's scratch for each token of the vocabulary. */
enum { PD_SAMPLE_FLOATS_PER_TOKEN = 3 };

pd_status pd_cpu_load_matrix(pd_device *device, const pd_matrix_source *source, pd_matrix **out, pd_error *err);
pd_status pd_cpu_load_stack(pd_device *device, const pd_matrix_source *sources, uint32_t n_sources, pd_matrix **out,
                            pd_error *err);
pd_status pd_cpu_reserve_experts(pd_device *device, const pd_experts_shape *shape, pd_experts_scratch **out,
                                 pd_error *err);
void pd_cpu_embed(pd_device *device, const pd_embed_op *op);
void pd_cpu_linear(pd_device *device, const pd_linear_op *op);
void pd_cpu_experts(pd_device *device, const pd_experts_op *op);
void pd_cpu_add_norm(pd_device *device, const pd_add_norm_op *op);
void pd_cpu_gather(pd_device *device, const pd_gather_op *op);
void pd_cpu_store_kv(pd_device *device, const pd_store_kv_op *op);
void pd_cpu_sample(pd_device *device, const pd_sample_op *op);

#endif
