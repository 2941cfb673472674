/* The state of one compile or render: its memory, its output, its limits and its way out.
 *
 * All memory comes from an arena that the run owns, so a failure anywhere is one longjmp with nothing to undo, and no
 * function of the interpreter returns an error. */
#ifndef PD_TEXT_JINJA_RUN_H
#define PD_TEXT_JINJA_RUN_H

#include "text/jinja/jinja.h"

#include <setjmp.h>
#include <stdint.h>

typedef struct pd_jj_chunk pd_jj_chunk;

typedef struct {
    pd_jj_chunk *chunk; /* the newest; it links to the older ones */
    size_t used;        /* bytes of that chunk */
} pd_jj_arena;

typedef struct {
    pd_jj_arena arena;
    uint64_t n_escapes; /* see pd_jj_checkpoint */
    pd_buf out;
    size_t memory_left, max_output;
    uint64_t steps_left;
    uint32_t depth, line;
    struct pd_jj_value *globals; /* indexed by symbol */

    jmp_buf on_failure;
    pd_status status;
    pd_jinja_cause cause;
    pd_error *err;
} pd_jj_run;

/* Prepares `run` and calls `work`. Afterwards the caller owns run->arena and run->out, also after a failure. */
pd_status pd_jj_protect(pd_jj_run *run, void (*work)(pd_jj_run *run, void *context), void *context, pd_error *err);
void pd_jj_arena_free(pd_jj_arena *arena);

_Noreturn void pd_jj_fail(pd_jj_run *run, const char *format, ...) PD_PRINTF(2, 3);
_Noreturn void pd_jj_exceed(pd_jj_run *run, const char *what);
_Noreturn void pd_jj_raise(pd_jj_run *run, pd_str message);
/* The arguments of "%.*s" for a name or a piece of text in a message. */
#define PD_JJ_BRIEF(str) pd_jj_brief_size(str, 80), (str).data
int pd_jj_brief_size(pd_str text, size_t max_size);

/* Widens the limits in proportion to input of this size, so that they stop runaway templates and not long chats. */
void pd_jj_allow_for_input(pd_jj_run *run, size_t size);

static inline void pd_jj_spend(pd_jj_run *run, uint64_t steps) {
    if (steps > run->steps_left) pd_jj_exceed(run, "steps");
    run->steps_left -= steps;
}

/* For bytes that are copied, compared or searched in bulk. Work by the character costs a step each. */
static inline void pd_jj_spend_bytes(pd_jj_run *run, size_t size) { pd_jj_spend(run, size / 64); }

/* Around every recursion that a template or its input controls. */
void pd_jj_enter(pd_jj_run *run);
static inline void pd_jj_leave(pd_jj_run *run) { run->depth--; }

/* Not zeroed. */
void *pd_jj_allocate(pd_jj_run *run, size_t count, size_t size);
void *pd_jj_clone(pd_jj_run *run, const void *data, size_t size);
#define PD_JJ_NEW(run, type, ...) ((type *)pd_jj_clone(run, &(type){__VA_ARGS__}, sizeof(type)))

/* Values never change and a loop's variables end with each pass, so what a pass allocates can outlive it only by being
 * stored in something mutable. Whoever does that counts an escape. Rewinding frees all that was allocated since the
 * checkpoint if nothing escaped, which stands in for a garbage collector. */
typedef struct {
    pd_jj_arena arena;
    uint64_t n_escapes;
} pd_jj_checkpoint;

static inline pd_jj_checkpoint pd_jj_checkpoint_now(const pd_jj_run *run) {
    return (pd_jj_checkpoint){run->arena, run->n_escapes};
}
void pd_jj_rewind(pd_jj_run *run, pd_jj_checkpoint checkpoint);

/* The output doubles as a stack of string builders: note run->out.size, write, and end with pd_jj_take. */
void pd_jj_put(pd_jj_run *run, pd_str text);
void pd_jj_puts(pd_jj_run *run, const char *text);
void pd_jj_put_char(pd_jj_run *run, uint32_t code);
void pd_jj_put_repeated(pd_jj_run *run, pd_str text, int64_t count);
/* Follows any direct write to run->out. */
void pd_jj_check_output(pd_jj_run *run);

#endif
