#include "base/math.h"
#include "base/random.h"
#include "text/jinja/value.h"

#include <string.h>

enum { MAX_UNHASHED = 8, SLOTS_PER_ENTRY = 2 };

bool pd_jj_is_hashable(pd_jj_run *run, pd_jj_value key) {
    if (key.kind != PD_JJ_TUPLE)
        return key.kind != PD_JJ_LIST && key.kind != PD_JJ_DICT && key.kind != PD_JJ_KEYS && key.kind != PD_JJ_ITEMS;
    pd_jj_enter(run);
    size_t i = 0;
    while (i < key.size && pd_jj_is_hashable(run, key.items[i])) i++;
    pd_jj_spend(run, i);
    pd_jj_leave(run);
    return i == key.size;
}

/* Not keyed: colliding keys cost steps, so the step limit bounds what they can do. */
static uint64_t hash(pd_jj_run *run, pd_jj_value key) {
    uint64_t sum = 0;
    if (pd_jj_is_number(key)) {
        double real = pd_jj_need_real(run, key) + 0.0; /* so that 1 meets 1.0, and 0.0 meets -0.0 */
        memcpy(&sum, &real, sizeof sum);
    } else if (key.kind == PD_JJ_STRING) {
        pd_jj_spend(run, key.size / 8);
        for (size_t i = 0; i < key.size; i++) sum = (sum ^ (uint8_t)key.text[i]) * 0x100000001b3U;
    } else if (key.kind == PD_JJ_TUPLE) {
        for (size_t i = 0; i < key.size; i++) sum = pd_random_at(sum, hash(run, key.items[i]));
    }
    return pd_random_at(sum, 0);
}

/* The slot that holds `key`, or the free one where it belongs. */
static uint32_t *find_slot(pd_jj_run *run, const pd_jj_dict *dict, pd_jj_value key) {
    size_t n_slots = (size_t)dict->capacity * SLOTS_PER_ENTRY, at = hash(run, key) % n_slots;
    while (dict->slots[at] && !pd_jj_equal(run, dict->keys[dict->slots[at] - 1], key)) at = (at + 1) % n_slots;
    return &dict->slots[at];
}

static void reserve(pd_jj_run *run, pd_jj_dict *dict, size_t capacity) {
    pd_jj_value *entries = pd_jj_allocate(run, capacity, 2 * sizeof *entries);
    for (size_t i = 0; i < dict->count; i++) {
        entries[i] = dict->keys[i];
        entries[capacity + i] = dict->values[i];
    }
    *dict = (pd_jj_dict){
        .keys = entries, .values = entries + capacity, .count = dict->count, .capacity = (uint32_t)capacity};
    if (capacity <= MAX_UNHASHED) return;
    size_t table_size = capacity * SLOTS_PER_ENTRY * sizeof *dict->slots;
    dict->slots = memset(pd_jj_allocate(run, table_size, 1), 0, table_size);
    for (uint32_t i = 0; i < dict->count; i++) *find_slot(run, dict, dict->keys[i]) = i + 1;
}

pd_jj_value pd_jj_new_dict(pd_jj_run *run, size_t capacity) {
    pd_jj_dict *dict = PD_JJ_NEW(run, pd_jj_dict, 0);
    reserve(run, dict, capacity);
    return (pd_jj_value){.kind = PD_JJ_DICT, .dict = dict};
}

/* dict->count if there is no such key. */
static size_t position_of(pd_jj_run *run, const pd_jj_dict *dict, pd_jj_value key) {
    if (!pd_jj_is_hashable(run, key)) pd_jj_fail(run, "a %s cannot be a key", pd_jj_type_name(key));
    if (dict->slots) {
        uint32_t slot = *find_slot(run, dict, key);
        return slot ? slot - 1 : dict->count;
    }
    for (size_t i = 0; i < dict->count; i++) {
        if (key.kind == PD_JJ_STRING && dict->keys[i].size != key.size) continue;
        if (pd_jj_equal(run, dict->keys[i], key)) return i;
    }
    return dict->count;
}

pd_jj_value *pd_jj_dict_find(pd_jj_run *run, const pd_jj_dict *dict, pd_jj_value key) {
    size_t position = position_of(run, dict, key);
    return position < dict->count ? &dict->values[position] : NULL;
}

void pd_jj_dict_put(pd_jj_run *run, pd_jj_dict *dict, pd_jj_value key, pd_jj_value value) {
    size_t position = position_of(run, dict, key);
    if (position < dict->count) {
        dict->values[position] = value;
        return;
    }
    if (dict->count == dict->capacity) reserve(run, dict, PD_MAX((size_t)dict->capacity * 2, 4));
    if (dict->slots) *find_slot(run, dict, key) = dict->count + 1;
    dict->keys[dict->count] = key;
    dict->values[dict->count++] = value;
}

void pd_jj_namespace_put(pd_jj_run *run, pd_jj_dict *dict, pd_jj_value key, pd_jj_value value) {
    uint32_t count = dict->count;
    pd_jj_dict_put(run, dict, key, value);
    bool needs_no_memory = value.kind == PD_JJ_NONE || pd_jj_is_number(value) || value.is_lasting;
    if (!needs_no_memory || dict->count != count) run->n_escapes++;
}

pd_jj_value pd_jj_dict_pairs(pd_jj_run *run, const pd_jj_dict *dict) {
    pd_jj_value *pairs = pd_jj_allocate(run, dict->count, sizeof *pairs);
    for (size_t i = 0; i < dict->count; i++) pairs[i] = pd_jj_pair(run, dict->keys[i], dict->values[i]);
    return pd_jj_sequence(PD_JJ_LIST, pairs, dict->count);
}
