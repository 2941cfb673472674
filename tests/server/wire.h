/* A blocking client for a server on a Unix socket, which shares no code with ours. Each call is one connection. It
 * aborts if the server breaks the protocol, ends a request twice, or leaves it waiting for a minute. */
#ifndef PD_TESTS_SERVER_WIRE_H
#define PD_TESTS_SERVER_WIRE_H

#include "base/buffer.h"

enum { WIRE_BROKEN = -1 };

typedef struct {
    int status;  /* HTTP's or gRPC's, or WIRE_BROKEN if the connection or stream broke before the reply's end */
    pd_buf body; /* the caller frees it */
} wire_reply;

/* Sends the bytes, shuts down its sending side, and reads until the server closes. */
void wire_raw(const char *socket_path, pd_str bytes);
/* Over HTTP/1.1: a POST, or a GET if body.data is NULL. */
wire_reply wire_http(const char *socket_path, const char *route, pd_str body);
/* Frames `message`, and sends `more` after it as it is. The reply's body keeps its framing. */
wire_reply wire_grpc(const char *socket_path, const char *method, pd_str message, pd_str more);

#endif
