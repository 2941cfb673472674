#include "server/grpc/services.h"

#include "base/math.h"

#include <string.h>

static const pd_grpc_method methods[] = {
    {PD_GRPC_GENERATE_PATH, PD_CALL_LARGE_REQUEST, pd_grpc_generate},
    {PD_GRPC_INFO_PATH, PD_CALL_SMALL_REQUEST, pd_grpc_info},
    {PD_GRPC_ATTENTION_PATH("Open"), PD_CALL_SMALL_REQUEST, pd_grpc_open},
    {PD_GRPC_ATTENTION_PATH("Attend"), PD_CALL_PACED_STREAM, pd_grpc_attend},
    {PD_GRPC_ATTENTION_PATH("Fork"), PD_CALL_SMALL_REQUEST, pd_grpc_fork},
    {PD_GRPC_ATTENTION_PATH("Truncate"), PD_CALL_SMALL_REQUEST, pd_grpc_truncate},
    {PD_GRPC_ATTENTION_PATH("Close"), PD_CALL_SMALL_REQUEST, pd_grpc_close_session},
    {PD_GRPC_ATTENTION_PATH("Describe"), PD_CALL_SMALL_REQUEST, pd_grpc_describe},
    {PD_GRPC_ATTENTION_PATH("Geometry"), PD_CALL_SMALL_REQUEST, pd_grpc_geometry},
    {PD_GRPC_ATTENTION_PATH("Sdpa"), PD_CALL_LARGE_REQUEST, pd_grpc_sdpa},
    {PD_GRPC_HEALTH_CHECK_PATH, PD_CALL_SMALL_REQUEST, pd_grpc_health_check},
    {"/grpc.health.v1.Health/Watch", PD_CALL_SMALL_REQUEST, pd_grpc_health_watch},
    {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", PD_CALL_REQUEST_STREAM, pd_grpc_reflect},
    {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", PD_CALL_REQUEST_STREAM, pd_grpc_reflect},
};

bool pd_grpc_has_service(pd_str name) {
    for (size_t i = 0; i < PD_COUNT(methods); i++) {
        const char *service = methods[i].path + 1;
        if (strcspn(service, "/") == name.size && memcmp(service, name.data, name.size) == 0) return true;
    }
    return false;
}

static void handle(void *context, pd_exchange *exchange) {
    pd_grpc_services *services = context;
    const pd_grpc_method *method = NULL;
    for (size_t i = 0; i < PD_COUNT(methods) && !method; i++)
        if (pd_str_is(pd_exchange_path(exchange), methods[i].path)) method = &methods[i];
    pd_call_start(services->loop, exchange, method, services, services->front->limits.max_body_bytes);
}

pd_http_routes pd_grpc_routes(pd_grpc_services *services) { return (pd_http_routes){handle, pd_call_refuse, services}; }
