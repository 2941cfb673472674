#include "device/cpu/kernel_table.h"

const pd_cpu_kernels pd_cpu_kernels_avx2 = PD_CPU_KERNEL_TABLE;
