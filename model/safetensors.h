/* One safetensors file, mapped into memory. Nothing in it is trusted, and every error names it. */
#ifndef PD_MODEL_SAFETENSORS_H
#define PD_MODEL_SAFETENSORS_H

#include "base/buffer.h"
#include "base/dtype.h"

typedef struct pd_safetensors pd_safetensors;

/* A vector has one row, and a scalar one row of one column. */
typedef struct {
    uint32_t n_rows, n_columns;
    uint32_t n_matrices; /* in a tensor of three dimensions, and otherwise 0 */
} pd_shape;

static inline uint64_t pd_shape_size(pd_shape shape) {
    return (uint64_t)shape.n_rows * shape.n_columns * (shape.n_matrices ? shape.n_matrices : 1);
}

/* Valid until its file is closed. */
typedef struct {
    const void *data; /* maybe unaligned */
    int fd;
    uint64_t offset; /* of `data` in `fd` */
    pd_dtype type;
} pd_tensor;

/* Checks that the tensors tile the file exactly. PD_NOT_FOUND if there is no such file. */
pd_status pd_safetensors_open(const char *path, pd_safetensors **out, pd_error *err);
void pd_safetensors_close(pd_safetensors *file);

bool pd_safetensors_has(const pd_safetensors *file, const char *name);
/* Fails unless the tensor is there, in one of pd_dtype's types, with this shape. */
pd_status pd_safetensors_get(const pd_safetensors *file, const char *name, pd_shape shape, pd_tensor *out,
                             pd_error *err);
/* Reads the whole file, and appends bytes that stand for its content. Fails if it was written since it was opened. */
pd_status pd_safetensors_identify(const pd_safetensors *file, pd_buf *identity, pd_error *err);

#endif
