/* grpc.health.v1. Every service has the status of the server as a whole, which is that of /health. */
#include "server/grpc/services.h"

#include "grpc/health/v1/health.pb.h"

#include <stdlib.h>

enum { MAX_WATCHES = 4096 }; /* they need no key */

typedef grpc_health_v1_HealthCheckResponse_ServingStatus serving_status;
#define STATUS(name) grpc_health_v1_HealthCheckResponse_ServingStatus_##name

typedef struct pd_health_watch {
    pd_grpc_services *services;
    pd_call *call;
    bool known;
    serving_status sent;
    LIST_ENTRY(pd_health_watch) link;
} watch;

static serving_status status_of(const pd_grpc_services *services, bool known) {
    if (!known) return STATUS(SERVICE_UNKNOWN);
    return pd_front_check_ready(services->front, NULL) == PD_OK ? STATUS(SERVING) : STATUS(NOT_SERVING);
}

static void send_status(pd_call *call, serving_status status) {
    pd_call_send(call, grpc_health_v1_HealthCheckResponse_fields, &(grpc_health_v1_HealthCheckResponse){status});
}

/* Returns false if that has ended the call. */
static bool read_request(pd_call *call, pd_str message, bool *known) {
    grpc_health_v1_HealthCheckRequest request = {0};
    if (!pd_call_decode(call, message, grpc_health_v1_HealthCheckRequest_fields, &request)) return false;
    *known = !request.service.size || pd_grpc_has_service(request.service);
    return true;
}

void pd_grpc_health_check(void *context, pd_call *call, pd_str message) {
    bool known;
    if (!read_request(call, message, &known)) return;
    if (known) send_status(call, status_of(context, true));
    pd_call_finish(call, known ? NULL : &(pd_error){PD_NOT_FOUND, "there is no such service"});
}

static void on_gone(void *context) {
    watch *self = context;
    self->services->n_watches--;
    LIST_REMOVE(self, link);
    free(self);
}

void pd_grpc_health_watch(void *context, pd_call *call, pd_str message) {
    static const pd_exchange_events events = {.on_gone = on_gone};
    pd_grpc_services *services = context;
    bool known;
    if (!read_request(call, message, &known)) return;
    watch *self = services->n_watches < MAX_WATCHES ? malloc(sizeof *self) : NULL;
    if (!self) {
        pd_call_finish(call, &(pd_error){PD_BUSY, "too many clients watch the server's health"});
        return;
    }
    *self = (watch){services, call, known, .sent = status_of(services, known)};
    LIST_INSERT_HEAD(&services->watches, self, link);
    services->n_watches++;
    pd_call_watch(call, &events, self);
    send_status(call, self->sent);
}

void pd_grpc_health_changed(pd_grpc_services *services) {
    for (watch *self = LIST_FIRST(&services->watches); self; self = LIST_NEXT(self, link)) {
        serving_status status = status_of(services, self->known);
        if (status != self->sent) send_status(self->call, status);
        self->sent = status;
    }
}
