/* pd_flash_kernel.attend, for the instruction set of the including file. */
#ifndef PD_ATTENTION_CPU_FLASH_KERNEL_H
#define PD_ATTENTION_CPU_FLASH_KERNEL_H

#include "attention/cpu/flash_few.h"
#include "attention/cpu/flash_many.h"

static void attend(pd_flash_tile *tile, float *scratch) {
    if (tile->n_queries <= VEC_LANES && tile->format.head_dim % VEC_LANES == 0)
        attend_few(tile, scratch);
    else
        attend_many(tile, scratch);
}

#endif
