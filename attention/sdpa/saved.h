/* A saved plan, format version 2. Numbers are little-endian.
 *
 *     8 bytes   "PDPLAN\0\0"
 *     uint32    the format's version
 *     uint32    the back end that was asked for
 *     uint64    the XXH3-64 of all that follows
 *     672       the complete pd_sdpa_desc
 *     192       the library's version and the context's identity, as text filled up with NULs
 *     96        the engine's name, likewise
 *     uint32    its back end
 *     uint32    its notes
 *     the rest  its kernel, as the back end saves it
 *
 * Version 1 held only the daemon's cuDNN kernels, under other file names. They are built anew. */
#ifndef PD_ATTENTION_SDPA_SAVED_H
#define PD_ATTENTION_SDPA_SAVED_H

#include "attention/sdpa/plan.h"

/* Of a complete description. */
pd_sdpa_key pd_sdpa_make_key(const pd_sdpa_platform *platform, const pd_sdpa_desc *desc, pd_sdpa_backend backend);

/* In a folder, a plan is a file named after its key. A failure to write costs only the next start some time. */
void pd_sdpa_write_to(const char *dir, const pd_sdpa_plan *plan);
/* NULL if the file is absent, damaged, foreign, or refused by the back end. */
pd_sdpa_plan *pd_sdpa_read_from(const char *dir, pd_sdpa_platform *platform, const pd_sdpa_desc *desc,
                                pd_sdpa_backend backend);

#endif
