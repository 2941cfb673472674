#include "attention/cpu/flash_kernel.h"

const pd_flash_kernel pd_flash_kernel_portable = {"portable", VEC_LANES, attend_few, read_row, write_row};
const pd_flash_products pd_flash_products_portable = {attend_many, differentiate};
