#include "server/grpc/tensor.h"

#include "base/math.h"

#include <stdio.h>

static const struct {
    const char *name;
    size_t size;
} types_by_number[] = {
    [PD_DTYPE(F32)] = {"F32", 4},           [PD_DTYPE(F16)] = {"F16", 2},           [PD_DTYPE(BF16)] = {"BF16", 2},
    [PD_DTYPE(FP8_E4M3)] = {"FP8_E4M3", 1}, [PD_DTYPE(FP8_E5M2)] = {"FP8_E5M2", 1}, [PD_DTYPE(BOOL)] = {"BOOL", 1},
    [PD_DTYPE(I32)] = {"I32", 4},
};

size_t pd_wire_type_size(paged_v1_DType type) {
    return (uint32_t)type < PD_COUNT(types_by_number) ? types_by_number[type].size : 0;
}

paged_v1_DType pd_wire_type_of(pd_dtype type) {
    return type == PD_F32    ? PD_DTYPE(F32)
           : type == PD_F16  ? PD_DTYPE(F16)
           : type == PD_BF16 ? PD_DTYPE(BF16)
                             : PD_DTYPE(FP8_E4M3);
}

pd_dtype pd_dtype_of_wire(paged_v1_DType type) {
    return type == PD_DTYPE(F32) ? PD_F32 : type == PD_DTYPE(F16) ? PD_F16 : PD_BF16;
}

static pd_status fail_type(const char *name, uint32_t types, pd_error *err) {
    char list[128] = "";
    for (size_t type = 0, size = 0; type < PD_COUNT(types_by_number); type++) {
        if (!(types >> type & 1)) continue;
        const char *separator = !size ? "" : types >> type == 1 ? " or " : ", ";
        size += (size_t)snprintf(list + size, sizeof list - size, "%sDTYPE_%s", separator, types_by_number[type].name);
    }
    return pd_fail(err, PD_INVALID, "the dtype of %s must be %s", name, list);
}

pd_status pd_tensor_check(const char *name, const paged_v1_Tensor *tensor, uint32_t types, pd_error *err) {
    if (!tensor->dtype && !tensor->shape.count) return pd_fail(err, PD_INVALID, "%s is missing", name);
    double bytes = (double)pd_wire_type_size(tensor->dtype); /* exact wherever it could equal a message's size */
    if (bytes == 0 || !(types >> tensor->dtype & 1)) return fail_type(name, types, err);
    for (size_t axis = 0; axis < tensor->shape.count; axis++) bytes *= tensor->shape.items[axis];
    if (bytes == (double)tensor->data.size) return PD_OK;
    return pd_fail(err, PD_INVALID, "%s has %zu bytes of data, and its shape and dtype need %.0f", name,
                   tensor->data.size, bytes);
}
