#ifndef PD_BASE_CHECKSUM_H
#define PD_BASE_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* XXH3-64. It finds damage, not forgery. Stored files hold these, so the function never changes. */
uint64_t pd_checksum(const void *data, size_t size);

#endif
