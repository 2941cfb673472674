/* Expected failures are a pd_status with a message in the caller's pd_error. Broken invariants are a PD_ASSERT. */
#ifndef PD_BASE_STATUS_H
#define PD_BASE_STATUS_H

#define PD_PRINTF(format_index, first_index) __attribute__((format(printf, format_index, first_index)))

typedef enum {
    PD_OK = 0,
    PD_INVALID,         /* bad input or a damaged file */
    PD_UNSUPPORTED,     /* well-formed, but more than we can do */
    PD_NOT_FOUND,       /* no such model, file or route */
    PD_UNAUTHENTICATED, /* a missing or wrong key */
    PD_TOO_LARGE,       /* a message beyond a size limit */
    PD_BUSY,            /* a queue or pool is full; trying later may work */
    PD_UNAVAILABLE,     /* starting, draining or unreachable */
    PD_CANCELLED,
    PD_TIMEOUT,
    PD_NO_MEMORY,
    PD_IO,
    PD_DEVICE, /* the device has failed and cannot go on */
    PD_INTERNAL,
} pd_status;

typedef struct {
    pd_status status;
    char message[508]; /* names the cause; lower case, no full stop */
} pd_error;

/* Fills `err`, which may be NULL, and yields `status`. A macro, so that the analyzer sees the value. */
#define pd_fail(err, status, ...) (pd_error_set(err, status, __VA_ARGS__), (status))
#define pd_fail_no_memory(err) pd_fail(err, PD_NO_MEMORY, "out of memory")

void pd_error_set(pd_error *err, pd_status status, const char *format, ...) PD_PRINTF(3, 4);
/* Puts "<context>: " before the message. */
void pd_error_prefix(pd_error *err, const char *format, ...) PD_PRINTF(2, 3);

/* Returns a failure to the caller. For functions that have nothing to undo. */
#define PD_TRY(call)                                \
    do {                                            \
        pd_status try_status = (call);              \
        if (try_status != PD_OK) return try_status; \
    } while (0)

/* Stays on in release builds. */
#define PD_ASSERT(condition) \
    (__builtin_expect(!!(condition), 1) ? (void)0 : pd_assert_failed(__FILE__, __LINE__, #condition))
__attribute__((noreturn)) void pd_assert_failed(const char *file, int line, const char *condition);

#endif
