/* Equality, order and sorting, by Python's rules. */
#include "base/math.h"
#include "text/jinja/value.h"

#include <string.h>

/* A long double holds every 64-bit integer exactly. */
static long double exact(pd_jj_value number) {
    return number.kind == PD_JJ_FLOAT ? (long double)number.real : (long double)number.integer;
}

static pd_jj_ordering order_numbers(long double a, long double b) {
    if (a < b) return PD_JJ_BELOW;
    if (a > b) return PD_JJ_ABOVE;
    return a == b ? PD_JJ_SAME : PD_JJ_UNORDERED;
}

static pd_jj_ordering order_strings(pd_jj_run *run, pd_jj_value a, pd_jj_value b) {
    size_t shared = PD_MIN(a.size, b.size);
    pd_jj_spend_bytes(run, shared);
    int difference = memcmp(a.text, b.text, shared);
    return difference ? order_numbers(difference, 0) : order_numbers(a.size, b.size);
}

static size_t first_difference(pd_jj_run *run, pd_jj_value a, pd_jj_value b) {
    size_t i = 0;
    while (i < a.size && i < b.size && pd_jj_equal(run, a.items[i], b.items[i])) i++;
    return i;
}

static bool dicts_equal(pd_jj_run *run, const pd_jj_dict *a, const pd_jj_dict *b) {
    if (a->count != b->count) return false;
    for (size_t i = 0; i < a->count && a != b; i++) {
        const pd_jj_value *other = pd_jj_dict_find(run, b, a->keys[i]);
        if (!other || !pd_jj_equal(run, a->values[i], *other)) return false;
    }
    return true;
}

bool pd_jj_same_text(pd_jj_value a, pd_jj_value b) { return a.size == b.size && memcmp(a.text, b.text, a.size) == 0; }

bool pd_jj_equal(pd_jj_run *run, pd_jj_value a, pd_jj_value b) {
    pd_jj_spend(run, 1);
    if (pd_jj_is_number(a) && pd_jj_is_number(b)) return exact(a) == exact(b);
    if (a.kind != b.kind || a.kind <= PD_JJ_NONE) return a.kind == b.kind;
    if (a.kind == PD_JJ_STRING) return a.size == b.size && order_strings(run, a, b) == PD_JJ_SAME;
    if (a.kind != PD_JJ_DICT && !pd_jj_has_items(a)) return a.dict == b.dict;
    pd_jj_enter(run);
    bool equal = a.kind == PD_JJ_DICT ? dicts_equal(run, a.dict, b.dict)
                                      : a.size == b.size && first_difference(run, a, b) == a.size;
    pd_jj_leave(run);
    return equal;
}

pd_jj_ordering pd_jj_order(pd_jj_run *run, pd_jj_value a, pd_jj_value b) {
    pd_jj_spend(run, 1);
    if (pd_jj_is_number(a) && pd_jj_is_number(b)) return order_numbers(exact(a), exact(b));
    if (a.kind != b.kind || a.kind < PD_JJ_STRING || a.kind > PD_JJ_TUPLE) {
        pd_jj_need_defined(run, a);
        pd_jj_need_defined(run, b);
        pd_jj_fail(run, "cannot order %s and %s", pd_jj_type_name(a), pd_jj_type_name(b));
    }
    if (a.kind == PD_JJ_STRING) return order_strings(run, a, b);
    pd_jj_enter(run);
    size_t i = first_difference(run, a, b);
    pd_jj_ordering order =
        i < a.size && i < b.size ? pd_jj_order(run, a.items[i], b.items[i]) : order_numbers(a.size, b.size);
    pd_jj_leave(run);
    return order;
}

/* A merge sort of our own, because qsort is not stable and a failing comparison could not jump out of it. */
pd_jj_value pd_jj_sort(pd_jj_run *run, pd_jj_value list, const pd_jj_value *keys, bool reverse) {
    size_t count = list.size;
    uint32_t *from = pd_jj_allocate(run, count, sizeof *from), *to = pd_jj_allocate(run, count, sizeof *to);
    for (uint32_t i = 0; i < count; i++) from[i] = i;
    pd_jj_ordering overtakes = reverse ? PD_JJ_ABOVE : PD_JJ_BELOW;
    for (size_t width = 1; width < count; width *= 2) {
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = PD_MIN(start + width, count), end = PD_MIN(middle + width, count);
            for (size_t i = start, left = start, right = middle; i < end; i++) {
                bool take_right = left == middle ||
                                  (right < end && pd_jj_order(run, keys[from[right]], keys[from[left]]) == overtakes);
                to[i] = from[take_right ? right++ : left++];
            }
        }
        uint32_t *merged = to;
        to = from;
        from = merged;
    }
    pd_jj_value *sorted = pd_jj_allocate(run, count, sizeof *sorted);
    for (size_t i = 0; i < count; i++) sorted[i] = list.items[from[i]];
    return pd_jj_sequence(PD_JJ_LIST, sorted, count);
}
