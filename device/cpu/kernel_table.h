/* The initialiser of a pd_cpu_kernels, for the instruction set of the including file. */
#ifndef PD_DEVICE_CPU_KERNEL_TABLE_H
#define PD_DEVICE_CPU_KERNEL_TABLE_H

#include "device/cpu/product_kernel.h"
#include "device/cpu/row_kernels.h"

#define PD_CPU_KERNEL_TABLE \
    { MAX_TILE_ROWS, multiply, normalize, add, rotate, zero_beyond, largest, exponentiate }

#endif
