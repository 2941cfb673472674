/* The Tensor message. */
#ifndef PD_SERVER_GRPC_TENSOR_H
#define PD_SERVER_GRPC_TENSOR_H

#include "base/dtype.h"
#include "paged/v1/attention.pb.h"

#define PD_DTYPE(name) paged_v1_DType_DTYPE_##name

/* Sets of types. */
#define PD_DTYPE_BIT(name) (1U << PD_DTYPE(name))
#define PD_FLOAT_DTYPES (PD_DTYPE_BIT(F32) | PD_DTYPE_BIT(F16) | PD_DTYPE_BIT(BF16))
#define PD_FP8_DTYPES (PD_DTYPE_BIT(FP8_E4M3) | PD_DTYPE_BIT(FP8_E5M2))

/* 0 for a type that does not exist. */
size_t pd_wire_type_size(paged_v1_DType type);
paged_v1_DType pd_wire_type_of(pd_dtype type);
/* Of a type in PD_FLOAT_DTYPES. */
pd_dtype pd_dtype_of_wire(paged_v1_DType type);

/* That it was sent, has one of the `types`, and has as many bytes as its shape says. */
pd_status pd_tensor_check(const char *name, const paged_v1_Tensor *tensor, uint32_t types, pd_error *err);

#endif
