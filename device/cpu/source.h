/* Reading the weights that a pd_matrix_source describes. Rows are outputs, numbered through all the parts. */
#ifndef PD_DEVICE_CPU_SOURCE_H
#define PD_DEVICE_CPU_SOURCE_H

#include "device/device.h"

#include <stdatomic.h>
#include <string.h>

/* Threads may share one. */
typedef struct {
    const pd_matrix_source *source;
    atomic_int failure; /* what pd_read_at returned */
} pd_cpu_reader;

/* Gives [row][input]. `type` is that of the parts, or float. */
void pd_cpu_read_rows(pd_cpu_reader *reader, uint32_t first, uint32_t n_rows, pd_dtype type, void *to);
pd_status pd_cpu_reader_status(pd_cpu_reader *reader, pd_error *err);

/* Of a source that is stored in FP8: one scale, or one for each block of inputs. */
const float *pd_cpu_row_scales(const pd_matrix_source *source, uint32_t row);
/* Makes a source that is stored in FP8, in `memory`, which the caller frees even after a failure. */
pd_status pd_cpu_round_to_fp8(pd_device *device, const pd_matrix_source *source, pd_matrix_source *out, void **memory,
                              pd_error *err);

/* Steps count elements, of 1, 2 or 4 bytes. */
static inline void pd_copy_strided(void *to, size_t to_step, const void *from, size_t from_step, size_t size,
                                   size_t count) {
    char *out = to;
    const char *in = from;
    if (size == 1)
        for (size_t i = 0; i < count; i++) out[i * to_step] = in[i * from_step];
    else if (size == 2)
        for (size_t i = 0; i < count; i++) memcpy(out + i * to_step * 2, in + i * from_step * 2, 2);
    else
        for (size_t i = 0; i < count; i++) memcpy(out + i * to_step * 4, in + i * from_step * 4, 4);
}

#endif
