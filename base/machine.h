/* How much of the machine this process may use, inside a container too. */
#ifndef PD_BASE_MACHINE_H
#define PD_BASE_MACHINE_H

#include <stdint.h>

/* Physical cores in the affinity mask, but no more than the control group's quota. At least 1. */
uint32_t pd_usable_cores(void);
/* The machine's memory, or the control group's where that is less. What the kernel can reclaim counts as free. */
void pd_usable_memory(uint64_t *free_bytes, uint64_t *total_bytes);

#endif
