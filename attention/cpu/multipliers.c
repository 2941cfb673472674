#include "attention/cpu/multipliers.h"

#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool has_amx(void) {
    enum { AMX_BF16_AND_TILE = 1 << 22 | 1 << 24 };
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & AMX_BF16_AND_TILE) == AMX_BF16_AND_TILE;
}

/* Linux gives AMX to a process that asks. Its signal stacks must then be larger, so only a plan that could use it asks.
 */
static bool enable_amx(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

void pd_cpu_find_multipliers(pd_cpu_isa isa, pd_cpu_multiplier out[PD_CPU_N_MULTIPLIERS]) {
    static const pd_flash_products *const products[PD_N_ISAS] = {PD_FOR_EACH_ISA(pd_flash_products)};
    memset(out, 0, PD_CPU_N_MULTIPLIERS * sizeof *out);
    out[PD_CPU_F32] = (pd_cpu_multiplier){"f32", products[isa], .cost = 1};
#ifdef __x86_64__
    if (isa != PD_ISA_AVX512 || !__builtin_cpu_supports("avx512bf16")) return;
    /* Intel's processors take longer over a product of pairs than over two of floats. */
    out[PD_CPU_BF16] =
        (pd_cpu_multiplier){"bf16", &pd_flash_products_bf16, .cost = __builtin_cpu_is("amd") ? 0.55 : 1.4};
    if (has_amx()) out[PD_CPU_AMX] = (pd_cpu_multiplier){"amx", &pd_flash_products_amx, 0.4, enable_amx};
#endif
}
