#include "attention/cpu/flash_kernel.h"

const pd_flash_kernel pd_flash_kernel_avx2 = {TILE_QUERIES, attend};
