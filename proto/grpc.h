/* What both ends of a gRPC call need on top of HTTP/2: message framing, status codes and header values. */
#ifndef PD_PROTO_GRPC_H
#define PD_PROTO_GRPC_H

#include "proto/message.h"

#include <stdint.h>

#define PD_GRPC_CONTENT_TYPE "application/grpc"
#define PD_GRPC_GENERATE_PATH "/paged.v1.Inference/Generate"
#define PD_GRPC_INFO_PATH "/paged.v1.Inference/Info"
#define PD_GRPC_ATTENTION_PATH(method) "/paged.v1.Attention/" method
#define PD_GRPC_HEALTH_CHECK_PATH "/grpc.health.v1.Health/Check"

/* A flag for compression and a big-endian length come before each message. */
enum { PD_GRPC_PREFIX_SIZE = 5 };

/* Appends a message with its prefix, or sets out->failed. */
void pd_grpc_frame(pd_buf *out, const pb_msgdesc_t *type, const void *message);

/* Takes the first message off the front of `input`, the bytes that a stream has brought so far. If that is not whole
 * yet, message->data is NULL and `input` stays as it is. A message beyond `max_size` is PD_TOO_LARGE and a compressed
 * one PD_UNSUPPORTED, as soon as its prefix is there. */
pd_status pd_grpc_next_message(pd_str *input, size_t max_size, pd_str *message, pd_error *err);

typedef enum {
    PD_GRPC_OK = 0,
    PD_GRPC_CANCELLED = 1,
    PD_GRPC_UNKNOWN = 2,
    PD_GRPC_INVALID_ARGUMENT = 3,
    PD_GRPC_DEADLINE_EXCEEDED = 4,
    PD_GRPC_NOT_FOUND = 5,
    PD_GRPC_RESOURCE_EXHAUSTED = 8,
    PD_GRPC_UNIMPLEMENTED = 12,
    PD_GRPC_INTERNAL = 13,
    PD_GRPC_UNAVAILABLE = 14,
    PD_GRPC_UNAUTHENTICATED = 16,
} pd_grpc_code;

/* PD_UNSUPPORTED is INVALID_ARGUMENT, as it is 400 in HTTP: UNIMPLEMENTED would say that the method is missing. */
pd_grpc_code pd_grpc_code_of(pd_status status);
/* For the value of a grpc-status trailer. */
pd_status pd_grpc_status_of(int code);

/* The percent-encoding of grpc-message. Both append to `out`. A bad escape is kept as it stands. */
void pd_grpc_escape(pd_buf *out, pd_str text);
void pd_grpc_unescape(pd_buf *out, pd_str value);

/* The value of grpc-timeout, such as "250m". Parsing saturates, and returns false if the value is malformed. */
bool pd_grpc_parse_timeout(pd_str value, uint64_t *timeout_ns);
enum { PD_GRPC_TIMEOUT_SIZE = 10 };
void pd_grpc_format_timeout(uint64_t timeout_ns, char value[PD_GRPC_TIMEOUT_SIZE]);

#endif
