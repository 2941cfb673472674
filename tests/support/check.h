/* The unit-test harness. It is our own so that a test program runs wherever it is copied, a GPU machine for one.
 *
 *   TEST(adds_up) { CHECK_EQ(1 + 1, 2); }
 *
 * The harness supplies main(), which runs every test, or those whose names hold its argument. A failed check ends the
 * test that made it. If all tests skip, the program exits with 77, which CTest reports as skipped. */
#ifndef PD_TESTS_CHECK_H
#define PD_TESTS_CHECK_H

#include "base/status.h"

#include <stddef.h>
#include <stdint.h>

#define TEST(name)                                                                                  \
    static void name(void);                                                                         \
    __attribute__((constructor)) static void register_##name(void) { check_register(#name, name); } \
    static void name(void)

#define FAIL(...) check_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))
#define CHECK_EQ(got, want) check_equal(__FILE__, __LINE__, #got, (int64_t)(got), (int64_t)(want))
#define CHECK_STR(got, want) check_string(__FILE__, __LINE__, got, want)
#define CHECK_CONTAINS(text, part) check_contains(__FILE__, __LINE__, text, part)
/* `call` passes &check_error as its pd_error. */
#define CHECK_OK(call) ((call) == PD_OK ? (void)0 : FAIL("%s: %s", #call, check_error.message))
/* These two fail on NaN. CHECK_CLOSE bounds |got - want| / |want|, in the Euclidean norm. */
#define CHECK_NEAR(got, want, tolerance) check_near(__FILE__, __LINE__, #got, got, want, tolerance)
#define CHECK_CLOSE(got, want, count, tolerance) check_close(__FILE__, __LINE__, got, want, count, tolerance)

extern pd_error check_error;

/* Names the case under test, a seed for example, in the message of any later failure of this test. */
void check_context(const char *format, ...) PD_PRINTF(1, 2);
_Noreturn void check_skip(const char *reason);
/* Zeroed memory that is freed when the test ends. */
void *check_alloc(size_t count, size_t size);

void check_register(const char *name, void (*run)(void));
_Noreturn void check_fail(const char *file, int line, const char *format, ...) PD_PRINTF(3, 4);
void check_equal(const char *file, int line, const char *what, int64_t got, int64_t want);
void check_string(const char *file, int line, const char *got, const char *want);
void check_contains(const char *file, int line, const char *text, const char *part);
void check_near(const char *file, int line, const char *what, double got, double want, double tolerance);
void check_close(const char *file, int line, const float *got, const float *want, size_t count, double tolerance);

#endif
