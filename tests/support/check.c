#include "tests/support/check.h"

#include <inttypes.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TESTS = 256, EXIT_SKIPPED = 77 };
typedef enum { PASSED, FAILED, SKIPPED, N_OUTCOMES } outcome;

typedef struct block {
    struct block *next;
    _Alignas(64) char data[];
} block;

pd_error check_error;

static struct {
    const char *name;
    void (*run)(void);
} tests[MAX_TESTS];
static size_t n_tests;
static jmp_buf test_end;
static char context[256];
static block *blocks;

void check_register(const char *name, void (*run)(void)) {
    PD_ASSERT(n_tests < MAX_TESTS);
    tests[n_tests].name = name;
    tests[n_tests++].run = run;
}

void check_context(const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);
}

void check_fail(const char *file, int line, const char *format, ...) {
    va_list args;
    va_start(args, format);
    printf("%s:%d: ", file, line);
    vprintf(format, args);
    va_end(args);
    printf(*context ? " [%s]\n" : "%s\n", context);
    longjmp(test_end, FAILED);
}

void check_skip(const char *reason) {
    printf("%s\n", reason);
    longjmp(test_end, SKIPPED);
}

void *check_alloc(size_t count, size_t size) {
    block *fresh = NULL;
    if (posix_memalign((void **)&fresh, 64, sizeof *fresh + count * size)) FAIL("out of memory");
    fresh->next = blocks;
    blocks = fresh;
    return memset(fresh->data, 0, count * size);
}

void check_equal(const char *file, int line, const char *what, int64_t got, int64_t want) {
    if (got != want) check_fail(file, line, "%s is %" PRId64 ", not %" PRId64, what, got, want);
}

void check_string(const char *file, int line, const char *got, const char *want) {
    if (!got || strcmp(got, want) != 0) check_fail(file, line, "got \"%s\", not \"%s\"", got ? got : "(null)", want);
}

void check_contains(const char *file, int line, const char *text, const char *part) {
    if (!text || !strstr(text, part)) check_fail(file, line, "\"%s\" lacks \"%s\"", text ? text : "(null)", part);
}

void check_near(const char *file, int line, const char *what, double got, double want, double tolerance) {
    if (!(fabs(got - want) <= tolerance)) check_fail(file, line, "%s is %g, not %g +- %g", what, got, want, tolerance);
}

void check_close(const char *file, int line, const float *got, const float *want, size_t count, double tolerance) {
    double wrong = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        wrong += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
        size += (double)want[i] * want[i];
    }
    if (!(sqrt(wrong) <= tolerance * sqrt(size)))
        check_fail(file, line, "relative error %g is above %g", sqrt(wrong / size), tolerance);
}

static outcome run_test(void (*run)(void)) {
    *context = '\0';
    switch (setjmp(test_end)) {
    case FAILED: return FAILED;
    case SKIPPED: return SKIPPED;
    default: run(); return PASSED;
    }
}

static void free_blocks(void) {
    while (blocks) {
        block *next = blocks->next;
        free(blocks);
        blocks = next;
    }
}

int main(int argc, char **argv) {
    static const char *const labels[N_OUTCOMES] = {"ok", "FAILED", "skipped"};
    unsigned counts[N_OUTCOMES] = {0};
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (size_t i = 0; i < n_tests; i++) {
        if (argc > 1 && !strstr(tests[i].name, argv[1])) continue;
        outcome result = run_test(tests[i].run);
        free_blocks();
        counts[result]++;
        printf("%-7s %s\n", labels[result], tests[i].name);
    }
    printf("%u passed, %u failed, %u skipped\n", counts[PASSED], counts[FAILED], counts[SKIPPED]);
    if (counts[FAILED]) return EXIT_FAILURE;
    return counts[PASSED] ? EXIT_SUCCESS : counts[SKIPPED] ? EXIT_SKIPPED : EXIT_FAILURE;
}
