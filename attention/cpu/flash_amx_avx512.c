#define FLASH_BF16_PAIRS
#define FLASH_AMX
#include "attention/cpu/flash_backward.h"
#include "attention/cpu/flash_many.h"

static float *attend_with_amx(pd_flash_tile *tile, float *scratch) {
    begin_amx();
    float *sums = attend_many(tile, scratch);
    end_amx();
    return sums;
}

static float *differentiate_with_amx(const pd_flash_tile *tile, const pd_flash_gradients *gradients, float *scratch) {
    begin_amx();
    float *sums = differentiate(tile, gradients, scratch);
    end_amx();
    return sums;
}

const pd_flash_products pd_flash_products_amx = {attend_with_amx, differentiate_with_amx};
