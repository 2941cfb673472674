#include "base/machine.h"
#include "base/math.h"
#include "device/cpu/state.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIN_PARALLEL_OPERATIONS = 100000 };

static const char *const isa_names[PD_N_ISAS] = {"portable", "avx2", "avx512"};
static const pd_cpu_kernels *const kernel_sets[PD_N_ISAS] = {PD_FOR_EACH_ISA(pd_cpu_kernels)};

static void close_cpu(pd_device *device) {
    pd_cpu *cpu = pd_cpu_of(device);
    pd_thread_pool_free(cpu->threads);
    pd_cpu_free_all(&cpu->memory);
    free(cpu);
}

static void memory(pd_device *device, uint64_t *free_bytes, uint64_t *total_bytes) {
    (void)device;
    pd_usable_memory(free_bytes, total_bytes);
}

static pd_status alloc(pd_device *device, size_t bytes, void **out, pd_error *err) {
    return pd_cpu_alloc_lazy(&pd_cpu_of(device)->memory, bytes, out, err);
}

static pd_status reserve(pd_device *device, const pd_device_limits *limits, pd_error *err) {
    pd_cpu *cpu = pd_cpu_of(device);
    size_t row_floats = PD_ROUND_UP((size_t)limits->max_inputs, PD_RUN_INPUTS);
    size_t sample_floats = PD_ROUND_UP((size_t)limits->vocab_size, PD_RUN_INPUTS) * PD_SAMPLE_FLOATS_PER_TOKEN;
    cpu->max_rows = limits->max_rows;
    cpu->packed_floats = PD_MAX(limits->max_rows, limits->max_logit_rows) * row_floats;
    cpu->thread_floats = PD_MAX(2 * row_floats, sample_floats);
    PD_TRY(alloc(device, cpu->packed_floats * sizeof(float), (void **)&cpu->packed_rows, err));
    size_t scratch_bytes = pd_cpu_n_threads(device) * cpu->thread_floats * sizeof(float);
    return alloc(device, scratch_bytes, (void **)&cpu->thread_scratch, err);
}

static void copy_bytes(pd_device *device, void *to, const void *from, size_t bytes) {
    (void)device;
    if (bytes) memcpy(to, from, bytes);
}

static void copy(pd_device *device, pd_stream stream, const pd_strided_copy *c) {
    (void)stream;
    for (size_t i = 0; i < c->n_runs; i++)
        copy_bytes(device, (char *)c->to + i * c->to_stride, (const char *)c->from + i * c->from_stride, c->run_bytes);
}

/* All work is over when its call returns, so there is never anything to wait for and an event needs no state. */
static pd_status finish(pd_device *device, pd_error *err) {
    (void)device, (void)err;
    return PD_OK;
}

static pd_status new_event(pd_device *device, pd_event **out, pd_error *err) {
    return alloc(device, 1, (void **)out, err);
}

static void record(pd_device *device, pd_stream stream, pd_event *event) { (void)device, (void)stream, (void)event; }

static pd_status wait_event(pd_device *device, pd_event *event, pd_error *err) {
    (void)event;
    return finish(device, err);
}

static pd_status poll_event(pd_device *device, pd_event *event, bool *reached, pd_error *err) {
    *reached = true;
    return wait_event(device, event, err);
}

static const pd_device_ops cpu_ops = {
    .close = close_cpu,
    .memory = memory,
    .alloc = alloc,
    .alloc_host = alloc,
    .load_matrix = pd_cpu_load_matrix,
    .load_stack = pd_cpu_load_stack,
    .finish_loading = finish,
    .reserve = reserve,
    .reserve_experts = pd_cpu_reserve_experts,
    .upload = copy_bytes,
    .download = copy_bytes,
    .write = copy_bytes,
    .copy = copy,
    .embed = pd_cpu_embed,
    .linear = pd_cpu_linear,
    .experts = pd_cpu_experts,
    .add_norm = pd_cpu_add_norm,
    .gather = pd_cpu_gather,
    .store_kv = pd_cpu_store_kv,
    .sample = pd_cpu_sample,
    .new_event = new_event,
    .record = record,
    .poll = poll_event,
    .wait = wait_event,
    .sync = finish,
};

/* Every processor with AVX2 and FMA has F16C too. */
static pd_cpu_isa widest_isa(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq"))
        return PD_ISA_AVX512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return PD_ISA_AVX2;
#endif
    return PD_ISA_PORTABLE;
}

static pd_status choose_isa(pd_cpu_isa *isa, pd_error *err) {
    const char *ceiling = getenv("PAGED_CPU_ISA");
    *isa = widest_isa();
    if (!ceiling || !*ceiling) return PD_OK;
    for (pd_cpu_isa named = 0; named < PD_N_ISAS; named++) {
        if (strcmp(ceiling, isa_names[named]) != 0) continue;
        *isa = PD_MIN(*isa, named);
        return PD_OK;
    }
    return pd_fail(err, PD_INVALID, "PAGED_CPU_ISA is \"%s\", not portable, avx2 or avx512", ceiling);
}

pd_status pd_cpu_open(const pd_device_config *config, pd_device **out, pd_error *err) {
    pd_cpu_isa isa;
    PD_TRY(choose_isa(&isa, err));
    pd_cpu *cpu = malloc(sizeof *cpu);
    if (!cpu) return pd_fail_no_memory(err);
    *cpu = (pd_cpu){.base = {.ops = &cpu_ops, .kind = PD_DEVICE_CPU, .activation_type = PD_F32},
                    .isa = isa,
                    .kernels = kernel_sets[isa]};
    pd_status status = pd_thread_pool_new(config->n_threads, &cpu->threads, err);
    if (status != PD_OK) {
        free(cpu);
        return status;
    }
    uint32_t n_threads = pd_thread_pool_size(cpu->threads);
    snprintf(cpu->base.description, sizeof cpu->base.description, "CPU, %u thread%s, %s kernels", n_threads,
             n_threads == 1 ? "" : "s", isa_names[isa]);
    *out = &cpu->base;
    return PD_OK;
}

pd_cpu_isa pd_cpu_get_isa(const pd_device *device) { return ((const pd_cpu *)device)->isa; }

uint32_t pd_cpu_n_threads(const pd_device *device) { return pd_thread_pool_size(((const pd_cpu *)device)->threads); }

void pd_cpu_run(pd_device *device, uint32_t n_tasks, uint64_t n_operations, pd_task_fn *run, void *context) {
    if (n_operations >= MIN_PARALLEL_OPERATIONS)
        pd_thread_pool_run(pd_cpu_of(device)->threads, n_tasks, run, context);
    else
        for (uint32_t task = 0; task < n_tasks; task++) run(context, task, 0);
}
