#include "text/tokenizer/string_map.h"

#include "base/math.h"

#include <stdlib.h>
#include <string.h>

/* Not keyed: clients only look strings up, and cannot lengthen a probe sequence. */
static uint32_t hash_of(pd_str key) {
    const uint64_t multiplier = 0x9e3779b97f4a7c15U;
    uint64_t hash = key.size * multiplier, word = 0;
    size_t at = 0;
    for (; at + 8 <= key.size; at += 8) {
        memcpy(&word, key.data + at, 8);
        hash = (hash ^ word) * multiplier;
        hash ^= hash >> 32;
    }
    for (word = 0; at < key.size; at++) word = word << 8 | (uint8_t)key.data[at];
    hash = (hash ^ word) * multiplier;
    hash = (hash ^ hash >> 32) * multiplier;
    return (uint32_t)(hash >> 32) | 0x80000000U;
}

/* The key's slot, or the empty one where it belongs. */
static pd_string_slot *probe(const pd_string_map *map, pd_str key, uint32_t hash) {
    for (size_t i = hash;; i++) {
        pd_string_slot *slot = &map->slots[i & (map->n_slots - 1)];
        if (!slot->hash) return slot;
        if (slot->hash == hash && slot->size == key.size && !memcmp(map->text.data + slot->offset, key.data, key.size))
            return slot;
    }
}

static bool grow(pd_string_map *map) {
    size_t n_slots = PD_MAX(map->n_slots * 2, 64);
    pd_string_slot *slots = calloc(n_slots, sizeof *slots);
    if (!slots) return false;
    for (size_t old = 0; old < map->n_slots; old++) {
        size_t i = map->slots[old].hash;
        if (!i) continue;
        while (slots[i & (n_slots - 1)].hash) i++;
        slots[i & (n_slots - 1)] = map->slots[old];
    }
    free(map->slots);
    map->slots = slots;
    map->n_slots = n_slots;
    return true;
}

pd_status pd_string_map_put(pd_string_map *map, pd_str key, int32_t id, pd_error *err) {
    if (map->count >= map->n_slots / 8 * 5 && !grow(map)) return pd_fail_no_memory(err);
    uint32_t hash = hash_of(key);
    pd_string_slot *slot = probe(map, key, hash);
    if (!slot->hash) {
        size_t offset = map->text.size;
        pd_buf_append(&map->text, key.data, key.size);
        if (map->text.failed || map->text.size > UINT32_MAX) return pd_fail_no_memory(err);
        *slot = (pd_string_slot){.hash = hash, .offset = (uint32_t)offset, .size = (uint32_t)key.size};
        map->count++;
    }
    slot->id = id;
    return PD_OK;
}

int32_t pd_string_map_get(const pd_string_map *map, pd_str key) {
    if (!map->count) return -1;
    const pd_string_slot *slot = probe(map, key, hash_of(key));
    return slot->hash ? slot->id : -1;
}

void pd_string_map_free(pd_string_map *map) {
    free(map->slots);
    pd_buf_free(&map->text);
    *map = (pd_string_map){0};
}
