/* What the files of the library's core share. */
#ifndef PD_ATTENTION_SDPA_CONTEXT_H
#define PD_ATTENTION_SDPA_CONTEXT_H

#include "attention/sdpa/backend.h"
#include "attention/sdpa/sdpa.h"

typedef struct pd_sdpa_cache pd_sdpa_cache;

struct pd_sdpa_context {
    pd_sdpa_platform *platform;
    pd_sdpa_cache *cache;
    pd_device *own_device; /* NULL if it is borrowed */
};

pd_status pd_sdpa_open_device(const pd_sdpa_config *config, pd_dtype dtype, bool deterministic, pd_device **out,
                              pd_error *err);
/* Takes the platform over, also on failure. */
pd_status pd_sdpa_context_with(pd_sdpa_platform *platform, const pd_sdpa_config *config, pd_sdpa_context **out,
                               pd_error *err);

/* A public function gives this thread's error to its internal twin, and returns pd_sdpa_result of that. */
pd_error *pd_sdpa_error(void);
pd_sdpa_status pd_sdpa_result(pd_status status);

#define PD_SDPA_NEED(pointer)                                                                \
    do {                                                                                     \
        if (!(pointer)) {                                                                    \
            pd_error_set(pd_sdpa_error(), PD_INVALID, "%s: %s is NULL", __func__, #pointer); \
            return PD_SDPA_INVALID;                                                          \
        }                                                                                    \
    } while (0)

/* A program that sets a reserved field was written for a later version, whose option we cannot honour. */
pd_status pd_sdpa_check_reserved(const void *reserved, size_t bytes, const char *of, pd_error *err);

#endif
