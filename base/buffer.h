/* A growable run of bytes. Zero-initialise it. Running out of memory sets `failed` and drops every later append, so a
 * writer checks once at the end. The bytes are always followed by a NUL that `size` does not count. */
#ifndef PD_BASE_BUFFER_H
#define PD_BASE_BUFFER_H

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    char *data; /* from malloc; NULL until something is appended */
    size_t size, capacity;
    bool failed;
} pd_buf;

/* Borrowed text, which may hold NULs and need not end in one. */
typedef struct {
    const char *data;
    size_t size;
} pd_str;

/* Grows the buffer by `size` bytes and returns them for the caller to fill, or NULL. */
void *pd_buf_extend(pd_buf *buf, size_t size);
/* A hint that `extra` more bytes may follow. Lack of memory for it is no failure. */
void pd_buf_reserve(pd_buf *buf, size_t extra);
void pd_buf_append(pd_buf *buf, const void *data, size_t size);
void pd_buf_puts(pd_buf *buf, const char *text);
void pd_buf_putc(pd_buf *buf, char byte);
void pd_buf_printf(pd_buf *buf, const char *format, ...) PD_PRINTF(2, 3);
/* Keeps the first `size` bytes. */
void pd_buf_truncate(pd_buf *buf, size_t size);
/* Drops the first `size` bytes. */
void pd_buf_consume(pd_buf *buf, size_t size);
/* Leaves the buffer empty and usable. */
void pd_buf_free(pd_buf *buf);

static inline pd_str pd_buf_str(const pd_buf *buf) { return (pd_str){buf->data ? buf->data : "", buf->size}; }
pd_str pd_str_of(const char *text);
bool pd_str_is(pd_str str, const char *text);

#endif
