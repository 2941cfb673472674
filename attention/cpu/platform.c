#include "attention/cpu/platform.h"

#include "device/cpu/cpu.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

enum { ALIGNMENT = 256 };

/* ---------------------------------------------------------------- threads */

typedef struct {
    _Atomic int64_t n_left;
    pd_cpu_task_fn *run;
    const void *context;
} task_list;

/* Products with subnormal floats take an x86 processor fifty times as long, so tasks count them as zero. */
#ifdef __x86_64__
static uint32_t flush_subnormals(void) {
    const uint32_t mode = _mm_getcsr();
    _mm_setcsr(mode | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    return mode;
}

static void restore_float_mode(uint32_t mode) { _mm_setcsr(mode); }
#else
static uint32_t flush_subnormals(void) { return 0; }
static void restore_float_mode(uint32_t mode) { (void)mode; }
#endif

static void take_tasks(void *context, uint32_t worker, uint32_t thread) {
    (void)thread;
    task_list *list = context;
    const uint32_t mode = flush_subnormals();
    for (int64_t n; (n = atomic_fetch_sub_explicit(&list->n_left, 1, memory_order_relaxed)) > 0;)
        list->run(list->context, n - 1, worker);
    restore_float_mode(mode);
}

void pd_cpu_share_out(pd_cpu_platform *platform, uint32_t n_workers, size_t n_tasks, double n_operations,
                      pd_cpu_task_fn *run, const void *context) {
    task_list list = {(int64_t)n_tasks, run, context};
    if (n_workers == 1 || n_tasks <= 1) {
        take_tasks(&list, 0, 0);
        return;
    }
    pthread_mutex_lock(&platform->threads_lock);
    pd_cpu_run(platform->device, PD_MIN(n_workers, n_tasks), (uint64_t)fmin(n_operations, 0x1p62), take_tasks, &list);
    pthread_mutex_unlock(&platform->threads_lock);
}

/* ---------------------------------------------------------------- splitting a projection */

typedef struct {
    const pd_flash_kernel *kernel;
    const pd_sdpa_qkv_split *split;
} split_job;

static void split_head(const split_job *job, char *to, const char *from, const char *bias, float gain) {
    enum { RUN = 256 };
    const pd_sdpa_type type = job->split->type;
    const int64_t size = (int64_t)pd_sdpa_type_size(type), dim = job->split->dim;
    for (int64_t done = 0; done < dim; done += RUN) {
        const size_t n = PD_MIN(dim - done, RUN);
        float values[RUN], addends[RUN];
        job->kernel->read(values, from + done * size, type, size, n);
        if (bias) job->kernel->read(addends, bias + done * size, type, size, n);
        for (size_t i = 0; i < n && bias; i++) values[i] += addends[i];
        job->kernel->write(to + done * size, type, size, values, n, gain);
    }
}

static void split_token(const void *context, size_t row, uint32_t worker) {
    (void)worker;
    const split_job *job = context;
    const pd_sdpa_qkv_split *s = job->split;
    const size_t bytes = s->dim * pd_sdpa_type_size(s->type), batch = row / s->tokens, token = row % s->tokens;
    const char *from = (const char *)s->qkv + row * (s->q_heads + 2 * s->kv_heads) * bytes, *bias = s->bias;
    char *const results[] = {s->q, s->k, s->v};
    for (size_t part = 0; part < PD_COUNT(results); part++) {
        const size_t n_heads = part == 0 ? s->q_heads : s->kv_heads;
        for (size_t head = 0; head < n_heads; head++, from += bytes, bias = bias ? bias + bytes : NULL) {
            const size_t at =
                s->layout == PD_SDPA_BHSD ? (batch * n_heads + head) * s->tokens + token : row * n_heads + head;
            split_head(job, results[part] + at * bytes, from, bias, part == 0 ? s->q_scale : 1);
        }
    }
}

static pd_status split_qkv(pd_sdpa_platform *base, const pd_sdpa_qkv_split *split, pd_sdpa_stream stream,
                           pd_error *err) {
    (void)stream, (void)err;
    pd_cpu_platform *platform = (pd_cpu_platform *)base;
    const size_t n_rows = (size_t)split->batch * split->tokens;
    pd_cpu_share_out(platform, pd_cpu_n_threads(platform->device), n_rows,
                     8.0 * (double)n_rows * split->q_heads * split->dim, split_token,
                     &(split_job){platform->kernel, split});
    return PD_OK;
}

/* ---------------------------------------------------------------- memory */

static pd_status allocate(pd_sdpa_platform *platform, size_t bytes, void **out, pd_error *err) {
    (void)platform;
    if (bytes <= PTRDIFF_MAX && posix_memalign(out, ALIGNMENT, PD_MAX(bytes, 1)) == 0) return PD_OK;
    return pd_fail(err, PD_NO_MEMORY, "cannot allocate %zu MiB of memory", (bytes >> 20) + 1);
}

static void release(pd_sdpa_platform *platform, void *memory) {
    (void)platform;
    free(memory);
}

static pd_status borrow(pd_sdpa_platform *platform, size_t bytes, pd_sdpa_stream stream, void **out, pd_error *err) {
    (void)stream;
    return allocate(platform, bytes, out, err);
}

static void give_back(pd_sdpa_platform *platform, void *memory, pd_sdpa_stream stream) {
    (void)stream;
    release(platform, memory);
}

static pd_status copy(pd_sdpa_platform *platform, void *to, const void *from, size_t bytes, pd_sdpa_stream stream,
                      pd_error *err) {
    (void)platform, (void)stream, (void)err;
    memmove(to, from, bytes);
    return PD_OK;
}

static pd_status synchronize(pd_sdpa_platform *platform, pd_sdpa_stream stream, pd_error *err) {
    (void)platform, (void)stream, (void)err;
    return PD_OK;
}

/* ---------------------------------------------------------------- life */

static void close_platform(pd_sdpa_platform *base) {
    pthread_mutex_destroy(&((pd_cpu_platform *)base)->threads_lock);
    free(base);
}

pd_status pd_cpu_sdpa_open(pd_device *device, pd_sdpa_platform **out, pd_error *err) {
    static const pd_flash_kernel *const kernels[PD_N_ISAS] = {PD_FOR_EACH_ISA(pd_flash_kernel)};
    static const pd_sdpa_platform_ops ops = {.close = close_platform,
                                             .alloc = allocate,
                                             .free = release,
                                             .borrow = borrow,
                                             .give_back = give_back,
                                             .copy = copy,
                                             .synchronize = synchronize,
                                             .split_qkv = split_qkv};
    pd_cpu_platform *platform = malloc(sizeof *platform);
    if (!platform) return pd_fail_no_memory(err);
    const pd_cpu_isa isa = pd_cpu_get_isa(device);
    *platform = (pd_cpu_platform){.base = {.ops = &ops, .backends = {&pd_cpu_sdpa_backend}},
                                  .device = device,
                                  .kernel = kernels[isa],
                                  .threads_lock = PTHREAD_MUTEX_INITIALIZER};
    pd_cpu_find_multipliers(isa, platform->multipliers);
    snprintf(platform->base.identity, sizeof platform->base.identity, "CPU, %s kernels%s%s", platform->kernel->name,
             platform->multipliers[PD_CPU_BF16].products ? ", bf16" : "",
             platform->multipliers[PD_CPU_AMX].products ? ", amx" : "");
    *out = &platform->base;
    return PD_OK;
}
