/* The CPU device, and what it lends to the CPU's attention. */
#ifndef PD_DEVICE_CPU_CPU_H
#define PD_DEVICE_CPU_CPU_H

#include "base/thread_pool.h"
#include "device/device.h"

typedef enum { PD_ISA_PORTABLE, PD_ISA_AVX2, PD_ISA_AVX512, PD_N_ISAS } pd_cpu_isa;

/* The initialiser of an array, indexed by pd_cpu_isa, of pointers to name_portable, name_avx2 and name_avx512. */
#ifdef __x86_64__
#define PD_FOR_EACH_ISA(name) &name##_portable, &name##_avx2, &name##_avx512
#else
#define PD_FOR_EACH_ISA(name) &name##_portable
#endif

/* Uses the widest instruction set that the processor has. PAGED_CPU_ISA=portable|avx2|avx512 in the environment sets a
 * ceiling. */
pd_status pd_cpu_open(const pd_device_config *config, pd_device **out, pd_error *err);

pd_cpu_isa pd_cpu_get_isa(const pd_device *device);
uint32_t pd_cpu_n_threads(const pd_device *device);
/* Runs the tasks on the device's threads, or on this one if `n_operations`, a rough count of multiply-adds over all of
 * them, is too small to repay the hand-over. */
void pd_cpu_run(pd_device *device, uint32_t n_tasks, uint64_t n_operations, pd_task_fn *run, void *context);

#endif
