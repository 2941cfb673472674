/* Whole requests of every kind, on both protocols, for the vocabulary of tests/server/counting_model. */
#ifndef PD_TESTS_FAULTS_REQUESTS_H
#define PD_TESTS_FAULTS_REQUESTS_H

#include "base/buffer.h"

typedef struct {
    const char *name, *path;
    const char *body; /* JSON, a protobuf message, or NULL for a GET */
} fault_request;

extern const fault_request fault_requests[]; /* ends with {0} */

/* Returns false if the server said that it had failed, or broke the reply off. Otherwise the empty `gist` gets what the
 * reply says, without ids, times and the bounds between chunks. A reply that blames the client fails the test. */
bool fault_request_send(const char *socket_path, const fault_request *request, pd_buf *gist);

#endif
