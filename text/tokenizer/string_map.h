/* Strings to ids, by open addressing. Zero-initialise it. */
#ifndef PD_TEXT_TOKENIZER_STRING_MAP_H
#define PD_TEXT_TOKENIZER_STRING_MAP_H

#include "base/buffer.h"

#include <stdint.h>

#define PD_MAX_TOKEN_ID ((1 << 22) - 1) /* keeps a damaged file from claiming gigabytes */

typedef struct {
    uint32_t hash; /* 0 in an empty slot */
    uint32_t offset, size;
    int32_t id;
} pd_string_slot;

typedef struct {
    pd_string_slot *slots;
    size_t n_slots, count;
    pd_buf text; /* the keys, end to end */
} pd_string_map;

/* Copies the key. A key that is already there gets the new id. */
pd_status pd_string_map_put(pd_string_map *map, pd_str key, int32_t id, pd_error *err);
/* The id, or -1. */
int32_t pd_string_map_get(const pd_string_map *map, pd_str key);
void pd_string_map_free(pd_string_map *map);

/* Valid until the next put. */
static inline pd_str pd_string_map_key(const pd_string_map *map, const pd_string_slot *slot) {
    return (pd_str){map->text.data + slot->offset, slot->size};
}

#endif
