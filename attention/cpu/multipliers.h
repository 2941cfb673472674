/* The ways in which this processor can multiply matrices. */
#ifndef PD_ATTENTION_CPU_MULTIPLIERS_H
#define PD_ATTENTION_CPU_MULTIPLIERS_H

#include "attention/cpu/flash.h"
#include "device/cpu/cpu.h"

enum { PD_CPU_F32, PD_CPU_BF16, PD_CPU_AMX, PD_CPU_N_MULTIPLIERS };

typedef struct {
    const char *name;
    const pd_flash_products *products; /* NULL if the processor lacks them */
    double cost;                       /* a rough time, where float32 takes 1 */
    bool (*enable)(void);              /* if not NULL, has to succeed before the first use */
} pd_cpu_multiplier;

void pd_cpu_find_multipliers(pd_cpu_isa isa, pd_cpu_multiplier out[PD_CPU_N_MULTIPLIERS]);

#endif
