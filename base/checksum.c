#include "base/checksum.h"

#ifndef __clang_analyzer__ /* which would report on the library's code */
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

uint64_t pd_checksum(const void *data, size_t size) { return XXH3_64bits(data, size); }
