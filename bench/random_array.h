/* Inputs for a benchmark of kernels. A GPU draws less power on zeros, and so runs faster. */
#ifndef PD_BENCH_RANDOM_ARRAY_H
#define PD_BENCH_RANDOM_ARRAY_H

#include "base/math.h"
#include "bench/require.h"
#include "device/device.h"

#include <math.h>

static inline void *bench_random_array(pd_device *device, pd_dtype type, size_t count) {
    enum { PERIOD = 1000003 };
    static float wide[PERIOD], narrow[PERIOD];
    static pd_rng rng;
    for (size_t i = 0; i < PERIOD; i++) wide[i] = (pd_rng_unit(&rng) * 2 - 1) * sqrtf(3);
    pd_from_f32(narrow, type, wide, PERIOD);
    void *array;
    size_t size = pd_dtype_size(type);
    REQUIRE(device->ops->alloc(device, count * size, &array, &bench_error));
    for (size_t at = 0; at < count; at += PERIOD)
        device->ops->write(device, (char *)array + at * size, narrow, PD_MIN(count - at, PERIOD) * size);
    return array;
}

#endif
