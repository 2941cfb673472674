#include "text/jinja/run.h"

#include "base/math.h"
#include "base/utf8.h"

#include <sanitizer/asan_interface.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_STEPS = 100 * 1000 * 1000,
    MAX_DEPTH = 1200,
    BASE_MEMORY = 128 << 20,
    BASE_OUTPUT = 16 << 20,
    MAX_OUTPUT = 1 << 30,
    STEPS_PER_INPUT_BYTE = 4,
    MEMORY_PER_INPUT_BYTE = 16,
    OUTPUT_PER_INPUT_BYTE = 8,
    CHUNK_SIZE = 32 << 10,
    ALIGNMENT = 8,
};

struct pd_jj_chunk {
    pd_jj_chunk *older;
    size_t size;
    char bytes[];
};

pd_status pd_jj_protect(pd_jj_run *run, void (*work)(pd_jj_run *run, void *context), void *context, pd_error *err) {
    *run = (pd_jj_run){
        .memory_left = BASE_MEMORY, .max_output = BASE_OUTPUT, .steps_left = MAX_STEPS, .line = 1, .err = err};
    if (!setjmp(run->on_failure)) work(run, context);
    return run->status;
}

static _Noreturn void stop(pd_jj_run *run, pd_status status, pd_jinja_cause cause) {
    run->status = status;
    run->cause = cause;
    longjmp(run->on_failure, 1);
}

static _Noreturn void out_of_memory(pd_jj_run *run) { stop(run, pd_fail_no_memory(run->err), PD_JINJA_LIMIT); }

void pd_jj_fail(pd_jj_run *run, const char *format, ...) {
    char text[400];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    stop(run, pd_fail(run->err, PD_INVALID, "line %u: %s", run->line, text), PD_JINJA_FAULT);
}

void pd_jj_exceed(pd_jj_run *run, const char *what) {
    stop(run, pd_fail(run->err, PD_INVALID, "line %u: the limit on %s is exceeded", run->line, what), PD_JINJA_LIMIT);
}

void pd_jj_raise(pd_jj_run *run, pd_str message) {
    int size = pd_jj_brief_size(message, sizeof run->err->message - 1);
    stop(run, pd_fail(run->err, PD_INVALID, "%.*s", size, message.data), PD_JINJA_RAISED);
}

int pd_jj_brief_size(pd_str text, size_t max_size) {
    return (int)pd_utf8_valid_prefix((pd_str){text.data, PD_MIN(text.size, max_size)});
}

void pd_jj_allow_for_input(pd_jj_run *run, size_t size) {
    run->steps_left += size * STEPS_PER_INPUT_BYTE;
    run->memory_left += size * MEMORY_PER_INPUT_BYTE;
    run->max_output = PD_MIN(run->max_output + size * OUTPUT_PER_INPUT_BYTE, MAX_OUTPUT);
}

void pd_jj_enter(pd_jj_run *run) {
    if (++run->depth > MAX_DEPTH) pd_jj_exceed(run, "depth");
    pd_jj_spend(run, 1);
}

static void add_chunk(pd_jj_run *run, size_t size) {
    if (size > run->memory_left) pd_jj_exceed(run, "memory");
    pd_jj_chunk *chunk = malloc(sizeof *chunk + size);
    if (!chunk) out_of_memory(run);
    *chunk = (pd_jj_chunk){.older = run->arena.chunk, .size = size};
    ASAN_POISON_MEMORY_REGION(chunk->bytes, size);
    run->memory_left -= size;
    run->arena = (pd_jj_arena){.chunk = chunk};
}

void *pd_jj_allocate(pd_jj_run *run, size_t count, size_t size) {
    size_t wanted;
    /* Values keep their sizes in 32 bits. */
    if (__builtin_mul_overflow(count, size, &wanted) || wanted > INT32_MAX) pd_jj_exceed(run, "memory");
    size_t rounded = PD_ROUND_UP(wanted, ALIGNMENT);
    pd_jj_spend_bytes(run, rounded);
    pd_jj_arena *arena = &run->arena;
    if (!arena->chunk || rounded > arena->chunk->size - arena->used) add_chunk(run, PD_MAX(rounded, CHUNK_SIZE));
    char *fresh = arena->chunk->bytes + arena->used;
    arena->used += rounded;
    ASAN_UNPOISON_MEMORY_REGION(fresh, wanted);
    return fresh;
}

void *pd_jj_clone(pd_jj_run *run, const void *data, size_t size) {
    void *copy = pd_jj_allocate(run, size, 1);
    return size ? memcpy(copy, data, size) : copy;
}

static size_t free_chunks_after(pd_jj_arena *arena, const pd_jj_chunk *kept) {
    size_t freed = 0;
    while (arena->chunk != kept) {
        pd_jj_chunk *chunk = arena->chunk;
        arena->chunk = chunk->older;
        freed += chunk->size;
        free(chunk);
    }
    return freed;
}

void pd_jj_arena_free(pd_jj_arena *arena) { free_chunks_after(arena, NULL); }

void pd_jj_rewind(pd_jj_run *run, pd_jj_checkpoint checkpoint) {
    if (run->n_escapes != checkpoint.n_escapes) return;
    pd_jj_arena *arena = &run->arena;
    size_t end = arena->chunk == checkpoint.arena.chunk ? arena->used : checkpoint.arena.chunk->size;
    run->memory_left += free_chunks_after(arena, checkpoint.arena.chunk);
    arena->used = checkpoint.arena.used;
    ASAN_POISON_MEMORY_REGION(arena->chunk->bytes + arena->used, end - arena->used);
}

void pd_jj_check_output(pd_jj_run *run) {
    if (run->out.failed) out_of_memory(run);
    if (run->out.size > run->max_output) pd_jj_exceed(run, "output");
}

void pd_jj_put(pd_jj_run *run, pd_str text) {
    if (text.size > run->max_output - run->out.size) pd_jj_exceed(run, "output");
    pd_jj_spend(run, 1);
    pd_jj_spend_bytes(run, text.size);
    pd_buf_append(&run->out, text.data, text.size);
    pd_jj_check_output(run);
}

void pd_jj_puts(pd_jj_run *run, const char *text) { pd_jj_put(run, pd_str_of(text)); }

void pd_jj_put_char(pd_jj_run *run, uint32_t code) {
    char bytes[PD_UTF8_MAX];
    pd_jj_put(run, (pd_str){bytes, pd_utf8_encode(code, bytes)});
}

void pd_jj_put_repeated(pd_jj_run *run, pd_str text, int64_t count) {
    for (int64_t i = 0; i < count && text.size; i++) pd_jj_put(run, text);
}
