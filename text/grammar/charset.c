#include "text/grammar/charset.h"

#include "base/math.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { MAX_RUNS = 8192 }; /* Unicode 15 has about 3,300 */

/* Stretches of code points with one general category. The last ends at PD_MAX_CODE. */
static struct {
    uint32_t low;
    char category[2];
} runs[MAX_RUNS];
static uint32_t n_runs;

static void find_runs(void) {
    for (int32_t code = 0, last = -1; code <= PD_MAX_CODE; code++) {
        int32_t category = (int32_t)utf8proc_category(code);
        if (category == last) continue;
        PD_ASSERT(n_runs < MAX_RUNS);
        runs[n_runs].low = (uint32_t)code;
        memcpy(runs[n_runs++].category, utf8proc_category_string(code), 2);
        last = category;
    }
}

void pd_charset_add(pd_work *work, pd_charset *set, uint32_t low, uint32_t high) { PD_PUSH(work, *set, {low, high}); }

bool pd_charset_add_category(pd_work *work, pd_charset *set, pd_str name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (name.size < 1 || name.size > 2) return false;
    pthread_once(&once, find_runs);
    pd_work_spend(work, n_runs);
    uint32_t n_before = set->n;
    for (uint32_t i = 0; i < n_runs; i++)
        if (memcmp(runs[i].category, name.data, name.size) == 0)
            pd_charset_add(work, set, runs[i].low, i + 1 < n_runs ? runs[i + 1].low - 1 : PD_MAX_CODE);
    return set->n > n_before;
}

void pd_charset_add_shorthand(pd_work *work, pd_charset *set, char letter, pd_dialect dialect) {
    enum { NARROW = 1 << PD_DIALECT_NARROW, WIDE = 1 << PD_DIALECT_WIDE, BOTH = NARROW | WIDE };
    static const struct {
        char letter;
        unsigned dialects;
        uint32_t low, high;
        const char *category;
    } parts[] = {
        {'d', NARROW, '0', '9', NULL},
        {'d', WIDE, 0, 0, "Nd"},
        {'w', NARROW, '0', '9', NULL},
        {'w', NARROW, 'A', 'Z', NULL},
        {'w', NARROW, '_', '_', NULL},
        {'w', NARROW, 'a', 'z', NULL},
        {'w', WIDE, 0, 0, "L"},
        {'w', WIDE, 0, 0, "M"},
        {'w', WIDE, 0, 0, "N"},
        {'w', WIDE, 0, 0, "Pc"},
        {'s', BOTH, '\t', '\r', NULL},
        {'s', BOTH, ' ', ' ', NULL},
        {'s', WIDE, 0x1c, 0x1f, NULL},
        {'s', WIDE, 0x85, 0x85, NULL},
        {'s', WIDE, 0xfeff, 0xfeff, NULL},
        {'s', WIDE, 0, 0, "Z"},
        {'.', BOTH, 0, '\n' - 1, NULL},
        {'.', WIDE, '\n' + 1, PD_MAX_CODE, NULL},
        {'.', NARROW, '\v', '\f', NULL},
        {'.', NARROW, '\r' + 1, 0x2027, NULL},
        {'.', NARROW, 0x202a, PD_MAX_CODE, NULL},
    };
    for (size_t i = 0; i < PD_COUNT(parts); i++) {
        if (parts[i].letter != letter || !(parts[i].dialects >> dialect & 1)) continue;
        if (parts[i].category)
            pd_charset_add_category(work, set, pd_str_of(parts[i].category));
        else
            pd_charset_add(work, set, parts[i].low, parts[i].high);
    }
}

void pd_charset_absorb(pd_work *work, pd_charset *set, pd_charset other) {
    pd_work_spend(work, other.n);
    for (uint32_t i = 0; i < other.n; i++) PD_PUSH(work, *set, other.at[i]);
    pd_work_free(work, other.at);
}

static int compare_ranges(const void *left, const void *right) {
    uint32_t a = ((const pd_code_range *)left)->low, b = ((const pd_code_range *)right)->low;
    return (a > b) - (a < b);
}

void pd_charset_merge(pd_work *work, pd_charset *set) {
    if (set->n < 2) return;
    pd_work_spend(work, (size_t)set->n * 24);
    qsort(set->at, set->n, sizeof *set->at, compare_ranges);
    pd_code_range *last = set->at;
    for (uint32_t i = 1; i < set->n; i++) {
        if (set->at[i].low > last->high + 1)
            *++last = set->at[i];
        else
            last->high = PD_MAX(last->high, set->at[i].high);
    }
    set->n = (uint32_t)(last - set->at) + 1;
}

void pd_charset_invert(pd_work *work, pd_charset *set) {
    pd_charset_merge(work, set);
    pd_charset others = {0};
    uint32_t low = 0;
    for (uint32_t i = 0; i < set->n; low = set->at[i++].high + 1)
        if (set->at[i].low > low) pd_charset_add(work, &others, low, set->at[i].low - 1);
    if (low <= PD_MAX_CODE) pd_charset_add(work, &others, low, PD_MAX_CODE);
    pd_work_free(work, set->at);
    *set = others;
}
