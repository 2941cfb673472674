/* The public request struct as a protobuf message. */
#ifndef PD_CLIENT_REQUEST_H
#define PD_CLIENT_REQUEST_H

#include "base/status.h"
#include "client/paged_client.h"
#include "paged/v1/inference.pb.h"

/* `message` borrows the request's text. Release it afterwards, whatever the result. */
pd_status pd_client_request_convert(const pd_client_request *given, paged_v1_GenerateRequest *message, pd_error *err);
void pd_client_request_release(paged_v1_GenerateRequest *message);

#endif
