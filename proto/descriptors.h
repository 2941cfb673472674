#ifndef PD_PROTO_DESCRIPTORS_H
#define PD_PROTO_DESCRIPTORS_H

#include "base/buffer.h"

/* Every .proto file of the build, as an encoded google.protobuf.FileDescriptorSet. */
extern const pd_str pd_proto_descriptors;

#endif
