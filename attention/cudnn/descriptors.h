/* cuDNN's back-end API with a sticky failure, so that a graph reads as the formula that it is. After a failure, every
 * call does nothing and descriptors are NULL. */
#ifndef PD_ATTENTION_CUDNN_DESCRIPTORS_H
#define PD_ATTENTION_CUDNN_DESCRIPTORS_H

#include "base/buffer.h"

#include <cudnn.h>

typedef cudnnBackendDescriptor_t pd_desc;

/* Owns the descriptors that it makes. Zero-initialise it. */
typedef struct {
    pd_buf made;
    pd_error failure;
} pd_desc_set;

/* A failure is PD_UNSUPPORTED, unless the device or its memory is the cause. Returns whether all is still well. */
bool pd_desc_check(pd_desc_set *set, cudnnStatus_t result);
pd_desc pd_desc_new(pd_desc_set *set, cudnnBackendDescriptorType_t kind);
void pd_desc_put(pd_desc_set *set, pd_desc desc, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                 int64_t count, const void *values);
/* Returns how many values there are. */
int64_t pd_desc_get(pd_desc_set *set, pd_desc desc, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                    int64_t capacity, void *values);
/* Does nothing if `other` is NULL. */
void pd_desc_link(pd_desc_set *set, pd_desc desc, cudnnBackendAttributeName_t name, pd_desc other);
pd_desc pd_desc_finish(pd_desc_set *set, pd_desc desc);
pd_status pd_desc_status(const pd_desc_set *set, pd_error *err);
void pd_desc_set_free(pd_desc_set *set);

#endif
