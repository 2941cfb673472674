#define FLASH_BF16_PAIRS
#include "attention/cpu/flash_backward.h"
#include "attention/cpu/flash_many.h"

const pd_flash_products pd_flash_products_bf16 = {attend_many, differentiate};
