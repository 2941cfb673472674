/* Takes tensors from a checkpoint, or makes them up, and hands matrices to a device.
 *
 * After the first failure every function does nothing, so the failure is checked once. */
#ifndef PD_MODEL_LOADER_H
#define PD_MODEL_LOADER_H

#include "device/device.h"
#include "model/checkpoint.h"
#include "model/config.h"

enum { PD_MAX_TENSOR_NAME = 160 };

typedef struct {
    pd_device *device;
    const pd_model_config *config;
    const pd_checkpoint *checkpoint; /* NULL for random weights */
    pd_rng dummy_seeds;
    char scope[PD_MAX_TENSOR_NAME / 2]; /* goes before module names */
    pd_buf scales;                      /* of float *: those of the matrices that have not been submitted */
    bool has_met_fp8;
    pd_error err;
} pd_loader;

typedef struct {
    char text[PD_MAX_TENSOR_NAME];
} pd_tensor_name;

static inline bool pd_loader_failed(const pd_loader *load) { return load->err.status != PD_OK; }

#define pd_loader_fail(load, ...) (pd_loader_failed(load) ? (void)0 : pd_error_set(&(load)->err, __VA_ARGS__))

/* Within the scope. */
pd_tensor_name pd_loader_name(const pd_loader *load, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool pd_loader_has(const pd_loader *load, pd_tensor_name name);

/* Refuses FP8. Without a checkpoint, or after a failure, the tensor has no data. */
pd_tensor pd_loader_get(pd_loader *load, pd_tensor_name name, pd_shape shape);
void pd_loader_read_floats(pd_loader *load, pd_tensor_name name, uint32_t count, float dummy_value, float *out);

/* Makes a matrix of the tensor as it is stored. */
pd_matrix *pd_loader_table(pd_loader *load, pd_tensor tensor, pd_shape shape);

/* The weights of a product within a layer, with their scales if they are stored in FP8. `shape` is [output][input]
 * however they are stored. Valid until the next pd_loader_submit. */
pd_matrix_part pd_loader_get_part(pd_loader *load, pd_tensor_name name, pd_shape shape);
/* Adds a part, which `name` stands for in errors, and settles whether the source is kept in FP8. */
void pd_loader_add_part(pd_loader *load, pd_matrix_source *source, pd_matrix_part part, pd_tensor_name name);
/* A matrix, or with `stacked` a stack of them. */
pd_matrix *pd_loader_submit(pd_loader *load, const pd_matrix_source *sources, uint32_t n_sources, bool stacked);

#endif
