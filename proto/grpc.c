#include "proto/grpc.h"

#include "base/math.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

void pd_grpc_frame(pd_buf *out, const pb_msgdesc_t *type, const void *message) {
    size_t start = out->size;
    pd_buf_extend(out, PD_GRPC_PREFIX_SIZE);
    pd_proto_encode(out, type, message);
    if (out->failed) return;
    size_t size = out->size - start - PD_GRPC_PREFIX_SIZE;
    out->failed = size > UINT32_MAX;
    uint8_t *prefix = (uint8_t *)out->data + start;
    prefix[0] = 0;
    for (int i = 1; i < PD_GRPC_PREFIX_SIZE; i++) prefix[i] = (uint8_t)(size >> (32 - 8 * i));
}

pd_status pd_grpc_next_message(pd_str *input, size_t max_size, pd_str *message, pd_error *err) {
    *message = (pd_str){0};
    if (input->size < PD_GRPC_PREFIX_SIZE) return PD_OK;
    const uint8_t *prefix = (const uint8_t *)input->data;
    if (prefix[0] == 1) return pd_fail(err, PD_UNSUPPORTED, "compressed messages are not supported");
    if (prefix[0]) return pd_fail(err, PD_INVALID, "a message begins with the unknown flag %u", prefix[0]);
    size_t size = 0;
    for (int i = 1; i < PD_GRPC_PREFIX_SIZE; i++) size = size << 8 | prefix[i];
    if (size > max_size)
        return pd_fail(err, PD_TOO_LARGE, "the message has %zu bytes, and the limit is %zu", size, max_size);
    size_t framed_size = PD_GRPC_PREFIX_SIZE + size;
    if (input->size < framed_size) return PD_OK;
    *message = (pd_str){input->data + PD_GRPC_PREFIX_SIZE, size};
    *input = (pd_str){input->data + framed_size, input->size - framed_size};
    return PD_OK;
}

pd_grpc_code pd_grpc_code_of(pd_status status) {
    switch (status) {
    case PD_OK: return PD_GRPC_OK;
    case PD_INVALID:
    case PD_UNSUPPORTED: return PD_GRPC_INVALID_ARGUMENT;
    case PD_NOT_FOUND: return PD_GRPC_NOT_FOUND;
    case PD_UNAUTHENTICATED: return PD_GRPC_UNAUTHENTICATED;
    case PD_TOO_LARGE:
    case PD_BUSY:
    case PD_NO_MEMORY: return PD_GRPC_RESOURCE_EXHAUSTED;
    case PD_UNAVAILABLE: return PD_GRPC_UNAVAILABLE;
    case PD_CANCELLED: return PD_GRPC_CANCELLED;
    case PD_TIMEOUT: return PD_GRPC_DEADLINE_EXCEEDED;
    default: return PD_GRPC_INTERNAL;
    }
}

pd_status pd_grpc_status_of(int code) {
    switch (code) {
    case PD_GRPC_OK: return PD_OK;
    case PD_GRPC_CANCELLED: return PD_CANCELLED;
    case PD_GRPC_INVALID_ARGUMENT: return PD_INVALID;
    case PD_GRPC_DEADLINE_EXCEEDED: return PD_TIMEOUT;
    case PD_GRPC_NOT_FOUND: return PD_NOT_FOUND;
    case PD_GRPC_RESOURCE_EXHAUSTED: return PD_BUSY;
    case PD_GRPC_UNIMPLEMENTED: return PD_UNSUPPORTED;
    case PD_GRPC_UNAVAILABLE: return PD_UNAVAILABLE;
    case PD_GRPC_UNAUTHENTICATED: return PD_UNAUTHENTICATED;
    default: return PD_INTERNAL;
    }
}

void pd_grpc_escape(pd_buf *out, pd_str text) {
    for (size_t i = 0; i < text.size; i++) {
        uint8_t byte = (uint8_t)text.data[i];
        /* HTTP/2 forbids a space at either end of a value. */
        bool inner_space = byte == ' ' && i > 0 && i + 1 < text.size;
        if (inner_space || (byte > ' ' && byte <= '~' && byte != '%'))
            pd_buf_putc(out, (char)byte);
        else
            pd_buf_printf(out, "%%%02X", byte);
    }
}

void pd_grpc_unescape(pd_buf *out, pd_str value) {
    for (size_t i = 0; i < value.size; i++) {
        const char *at = value.data + i;
        if (at[0] == '%' && i + 2 < value.size && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            pd_buf_putc(out, (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16));
            i += 2;
        } else {
            pd_buf_putc(out, at[0]);
        }
    }
}

enum { MAX_TIMEOUT_DIGITS = 8, MAX_TIMEOUT_COUNT = 99999999 };

static const struct {
    char letter;
    uint64_t ns;
} units[] = {{'n', 1}, {'u', 1000}, {'m', 1000000}, {'S', 1000000000}, {'M', 60000000000}, {'H', 3600000000000}};

bool pd_grpc_parse_timeout(pd_str value, uint64_t *timeout_ns) {
    if (value.size < 2 || value.size > MAX_TIMEOUT_DIGITS + 1) return false;
    uint64_t count = 0;
    for (size_t i = 0; i + 1 < value.size; i++) {
        if (!isdigit((uint8_t)value.data[i])) return false;
        count = count * 10 + (uint64_t)(value.data[i] - '0');
    }
    for (size_t i = 0; i < PD_COUNT(units); i++) {
        if (units[i].letter != value.data[value.size - 1]) continue;
        if (__builtin_mul_overflow(count, units[i].ns, timeout_ns)) *timeout_ns = UINT64_MAX;
        return true;
    }
    return false;
}

void pd_grpc_format_timeout(uint64_t timeout_ns, char value[PD_GRPC_TIMEOUT_SIZE]) {
    for (size_t i = 0; i < PD_COUNT(units); i++) {
        uint64_t count = timeout_ns / units[i].ns + (timeout_ns % units[i].ns != 0);
        if (count > MAX_TIMEOUT_COUNT) continue; /* in hours, every 64-bit value fits */
        snprintf(value, PD_GRPC_TIMEOUT_SIZE, "%u%c", (unsigned)count, units[i].letter);
        return;
    }
}
