/* One compilation's memory and budget.
 *
 * Nearly every line of the compiler can run out of one or the other, and no failure can be recovered from. So a failure
 * jumps straight back to pd_work_run, which frees all that was allocated here. Code below it may own nothing else. */
#ifndef PD_TEXT_GRAMMAR_WORK_H
#define PD_TEXT_GRAMMAR_WORK_H

#include "base/json_reader.h"
#include "base/list.h"
#include "base/utf8.h"

#include <setjmp.h>
#include <stdint.h>

typedef struct {
    /* For errors: the request's field and, in a schema, the part at fault. */
    const char *field;
    const json_t *root, *place;

    int64_t steps_left;
    size_t size_bytes, exported_bytes;
    pd_list blocks;
    char *spare; /* of the last block of small things */
    size_t spare_bytes;
    json_t *kept;
    pd_error error;
    jmp_buf escape;
} pd_work;

/* A larger input gets more steps. */
pd_status pd_work_run(void (*task)(pd_work *work, void *context), void *context, size_t input_bytes, pd_error *err);

_Noreturn void pd_work_fail(pd_work *work, pd_status status, const char *format, ...) PD_PRINTF(3, 4);
_Noreturn void pd_work_fail_too_complex(pd_work *work, const char *what);
_Noreturn void pd_work_fail_no_memory(pd_work *work);

/* A step is a few nanoseconds. Counting them, rather than time, makes a refusal the same on every machine. */
static inline void pd_work_spend(pd_work *work, size_t n_steps) {
    if ((work->steps_left -= (int64_t)n_steps) < 0) pd_work_fail_too_complex(work, "time");
}

/* Zeroed. Freeing early is optional, and takes NULL. */
void *pd_work_alloc(pd_work *work, size_t count, size_t size);
void pd_work_free(pd_work *work, void *memory);
/* A copy that is followed by a NUL, aligned for any integer, and cannot be freed early. */
void *pd_work_copy(pd_work *work, const void *data, size_t size);
/* A copy from malloc, which outlasts the work. */
void *pd_work_export(pd_work *work, const void *data, size_t size);
/* Takes over a new value, which is NULL if making it ran out of memory. */
json_t *pd_work_keep(pd_work *work, json_t *value);

/* A growable array. Zero-initialise it. */
#define PD_VECTOR(type)       \
    struct {                  \
        type *at;             \
        uint32_t n, capacity; \
    }

void *pd_work_grow(pd_work *work, void *items, uint32_t *capacity, size_t item_size);

/* The item is evaluated first, so it may itself push. */
#define PD_PUSH(work, vector, ...)                                                            \
    do {                                                                                      \
        __typeof__(*(vector).at) pushed = __VA_ARGS__;                                        \
        if ((vector).n == (vector).capacity)                                                  \
            (vector).at = pd_work_grow(work, (vector).at, &(vector).capacity, sizeof pushed); \
        (vector).at[(vector).n++] = pushed;                                                   \
    } while (0)

typedef PD_VECTOR(uint32_t) pd_ids;

/* Sorts, and drops repeats. */
void pd_ids_sort(pd_work *work, pd_ids *ids);

typedef struct {
    const void *key; /* never moves */
    uint32_t size, hash;
    uint32_t value; /* the caller's; starts as 0 */
} pd_interned;

/* Numbers distinct keys from 0, in the order in which they come. Zero-initialise it. */
typedef struct {
    PD_VECTOR(pd_interned) entries;
    uint32_t *slots, n_slots;
} pd_interner;

uint32_t pd_intern(pd_work *work, pd_interner *interner, const void *key, size_t size);
void pd_interner_free(pd_work *work, pd_interner *interner);

#endif
