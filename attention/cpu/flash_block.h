/* What both of the flash loops use. Keys pass in blocks, under a running softmax. */
#ifndef PD_ATTENTION_CPU_FLASH_BLOCK_H
#define PD_ATTENTION_CPU_FLASH_BLOCK_H

#include "attention/cpu/flash.h"
#include "base/math.h"
#include "device/cpu/vector.h"

#include <float.h>

enum { TILE_QUERIES = 2 * VEC_LANES, BLOCK_KEYS = PD_FLASH_BLOCK_KEYS };

typedef struct {
    uint32_t first_key, n_keys;
    size_t offsets[BLOCK_KEYS]; /* in bytes, into either array of the pool; those past n_keys repeat the last */
} key_block;

/* The block that starts at `key`. False at the end of the tile's keys, which leaves `block` alone. */
static bool locate_block(const pd_flash_tile *tile, uint32_t key, key_block *block) {
    if (key >= tile->end_key) return false;
    const pd_kv_format f = tile->format;
    size_t row_bytes = f.head_dim * pd_dtype_size(f.type), n = 0;
    uint32_t end = PD_MIN((key / BLOCK_KEYS + 1) * BLOCK_KEYS, tile->end_key);
    block->first_key = key;
    block->n_keys = end - key;
    while (key < end) {
        size_t page = (size_t)tile->pages[key >> __builtin_ctz(f.page_tokens)], place = key & (f.page_tokens - 1);
        size_t offset = ((page * f.n_heads + tile->kv_head) * f.page_tokens + place) * row_bytes;
        for (; place < f.page_tokens && key < end; place++, key++, offset += row_bytes) block->offsets[n++] = offset;
    }
    for (; n < BLOCK_KEYS; n++) block->offsets[n] = block->offsets[n - 1];
    return true;
}

static void write_output(const pd_flash_tile *tile, const pd_flash_query *query, const float *sums, size_t stride) {
    float gain = query->total == 0 ? 0 : tile->value_scale / query->total;
    for (size_t i = 0; i < tile->format.head_dim; i++) query->out[i] = sums[i * stride] * gain;
}

#endif
