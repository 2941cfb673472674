/* A model with random weights, for a benchmark of whole steps. */
#ifndef PD_BENCH_DUMMY_MODEL_H
#define PD_BENCH_DUMMY_MODEL_H

#include "base/log.h"
#include "bench/require.h"
#include "model/model.h"

static inline pd_model *bench_dummy_model(pd_model_options options) {
    pd_model_config config;
    pd_model *model;
    options.dummy_weights = true;
    pd_log_set_level(PD_LOG_WARNING);
    REQUIRE(pd_model_config_read(options.folder, &config, &bench_error));
    REQUIRE(pd_model_load(&config, &options, &model, &bench_error));
    return model;
}

#endif
