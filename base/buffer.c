#include "base/buffer.h"

#include "base/math.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIN_CAPACITY = 64 };

static bool make_room(pd_buf *buf, size_t extra) {
    if (extra < buf->capacity - buf->size) return true;
    if (extra > SIZE_MAX / 4 - buf->size) return false;
    size_t capacity = PD_MAX(PD_MAX(buf->capacity * 2, MIN_CAPACITY), buf->size + extra + 1);
    char *data = realloc(buf->data, capacity);
    if (!data) return false;
    buf->data = data;
    buf->capacity = capacity;
    return true;
}

void *pd_buf_extend(pd_buf *buf, size_t size) {
    buf->failed = buf->failed || !make_room(buf, size);
    if (buf->failed) return NULL;
    char *fresh = buf->data + buf->size;
    buf->size += size;
    buf->data[buf->size] = '\0';
    return fresh;
}

void pd_buf_reserve(pd_buf *buf, size_t extra) {
    if (make_room(buf, extra)) buf->data[buf->size] = '\0';
}

void pd_buf_append(pd_buf *buf, const void *data, size_t size) {
    void *fresh = pd_buf_extend(buf, size);
    if (fresh && size) memcpy(fresh, data, size);
}

void pd_buf_puts(pd_buf *buf, const char *text) { pd_buf_append(buf, text, strlen(text)); }
void pd_buf_putc(pd_buf *buf, char byte) { pd_buf_append(buf, &byte, 1); }

void pd_buf_printf(pd_buf *buf, const char *format, ...) {
    char brief[256];
    va_list args;
    va_start(args, format);
    int length = vsnprintf(brief, sizeof brief, format, args);
    va_end(args);
    if (length < 0) buf->failed = true;
    char *fresh = pd_buf_extend(buf, (size_t)length);
    if (!fresh) return;
    if ((size_t)length < sizeof brief) {
        memcpy(fresh, brief, (size_t)length);
        return;
    }
    va_start(args, format);
    vsnprintf(fresh, (size_t)length + 1, format, args);
    va_end(args);
}

void pd_buf_truncate(pd_buf *buf, size_t size) {
    PD_ASSERT(size <= buf->size);
    buf->size = size;
    if (buf->data) buf->data[size] = '\0';
}

void pd_buf_consume(pd_buf *buf, size_t size) {
    PD_ASSERT(size <= buf->size);
    if (size) memmove(buf->data, buf->data + size, buf->size - size);
    pd_buf_truncate(buf, buf->size - size);
}

void pd_buf_free(pd_buf *buf) {
    free(buf->data);
    *buf = (pd_buf){0};
}

pd_str pd_str_of(const char *text) { return (pd_str){text, strlen(text)}; }

bool pd_str_is(pd_str str, const char *text) {
    return str.size == strlen(text) && (!str.size || memcmp(str.data, text, str.size) == 0);
}
