/* The gRPC services: Inference, Attention, health and reflection. */
#ifndef PD_SERVER_GRPC_SERVICES_H
#define PD_SERVER_GRPC_SERVICES_H

#include "server/generation/generation.h"
#include "server/grpc/call.h"
#include "server/http/front.h"

#include <sys/queue.h>

typedef struct pd_attention_service pd_attention_service;

/* Set the first two in a zeroed struct, and the third before the front is ready. */
typedef struct {
    uv_loop_t *loop;
    pd_front *front;
    pd_generator *generator;

    LIST_HEAD(, pd_health_watch) watches;
    size_t n_watches;
    pd_attention_service *attention; /* NULL before its first call */
} pd_grpc_services;

pd_http_routes pd_grpc_routes(pd_grpc_services *services);
/* Call it whenever the front's readiness may have changed. */
void pd_grpc_health_changed(pd_grpc_services *services);
/* After the last connection has gone, and before the generator closes. Waits for the device, unless that is stuck. The
 * loop frees the memory. Returns false if a thread is still at work, and may yet use the loop. */
bool pd_grpc_close(pd_grpc_services *services);

/* The methods. Their context is the pd_grpc_services. */
void pd_grpc_generate(void *context, pd_call *call, pd_str message);
void pd_grpc_info(void *context, pd_call *call, pd_str message);
void pd_grpc_open(void *context, pd_call *call, pd_str message);
void pd_grpc_attend(void *context, pd_call *call, pd_str message);
void pd_grpc_fork(void *context, pd_call *call, pd_str message);
void pd_grpc_truncate(void *context, pd_call *call, pd_str message);
void pd_grpc_close_session(void *context, pd_call *call, pd_str message);
void pd_grpc_describe(void *context, pd_call *call, pd_str message);
void pd_grpc_geometry(void *context, pd_call *call, pd_str message);
void pd_grpc_sdpa(void *context, pd_call *call, pd_str message);
void pd_grpc_health_check(void *context, pd_call *call, pd_str message);
void pd_grpc_health_watch(void *context, pd_call *call, pd_str message);
void pd_grpc_reflect(void *context, pd_call *call, pd_str message);

/* By its full name, such as "paged.v1.Inference". */
bool pd_grpc_has_service(pd_str name);

#endif
