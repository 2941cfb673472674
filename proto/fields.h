/* The C types that the generated message structs use for fields of unbounded size. nanopb's own count in 16 bits and
 * cut a string at its first NUL.
 *
 *   string, bytes   pd_str; `data` is NULL if the field was absent. Not NUL-terminated.
 *   repeated T      PD_REPEATED(T) */
#ifndef PD_PROTO_FIELDS_H
#define PD_PROTO_FIELDS_H

#include "base/buffer.h"

#include <stdint.h>

#define PD_REPEATED(type)  \
    struct {               \
        type const *items; \
        size_t count;      \
    }

#endif
