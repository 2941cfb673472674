#include "attention/cpu/flash_kernel.h"

const pd_flash_kernel pd_flash_kernel_avx2 = {"avx2", VEC_LANES, attend_few, read_row, write_row};
const pd_flash_products pd_flash_products_avx2 = {attend_many, differentiate};
