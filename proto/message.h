/* Encoding and decoding of the generated structs, such as paged_v1_GenerateRequest in "paged/v1/inference.pb.h". Start
 * a struct from {0}. A message's `type` is its generated NAME_fields. proto/fields.h has the strings and lists. */
#ifndef PD_PROTO_MESSAGE_H
#define PD_PROTO_MESSAGE_H

#include "base/buffer.h"

#include <pb.h>

/* Appends the message to `out`, or sets out->failed. A string whose `data` is NULL is left out. */
void pd_proto_encode(pd_buf *out, const pb_msgdesc_t *type, const void *message);

/* Fills a zeroed `message`. Its strings point into `bytes` and are not checked for UTF-8; its lists are allocated.
 * On failure there is nothing to release. */
pd_status pd_proto_decode(pd_str bytes, const pb_msgdesc_t *type, void *message, pd_error *err);
/* Frees the lists of a decoded message. */
void pd_proto_release(const pb_msgdesc_t *type, void *message);

#endif
