#ifndef PD_SERVER_NET_LOOP_H
#define PD_SERVER_NET_LOOP_H

#include "base/status.h"

#include <uv.h>

/* uv_loop_init, for a program that would rather not abort. */
pd_status pd_loop_init(uv_loop_t *loop, pd_error *err);

#endif
