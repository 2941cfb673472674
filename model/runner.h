/* The step table over a real network: staging, graphs, sampling and page transfers. */
#ifndef PD_MODEL_RUNNER_H
#define PD_MODEL_RUNNER_H

#include "model/forward.h"

typedef struct pd_runner pd_runner;

/* Allocates all that steps need but the pool, which the network's kv has planned. Borrows the network. */
pd_status pd_runner_new(pd_network *network, const pd_step_limits *limits, pd_runner **out, pd_error *err);
void pd_runner_free(pd_runner *runner);

/* Once the pool is there and attention is ready. A GPU warms up and, unless `eager`, records a graph per bucket. */
pd_status pd_runner_start(pd_runner *runner, bool eager, pd_error *err);
pd_stepper *pd_runner_stepper(pd_runner *runner);

#endif
