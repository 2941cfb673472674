/* Brings one file of the hub into the cache. */
#ifndef PD_MODEL_HUB_DOWNLOAD_H
#define PD_MODEL_HUB_DOWNLOAD_H

#include "model/hub/cache.h"
#include "model/hub/http.h"
#include "model/hub/hub.h"

enum { PD_HUB_TRIES = 6 };

typedef struct {
    const char *name, *url;
    const char *tag; /* checked by the caller */
    uint64_t size;
    void (*on_progress)(const pd_hub_progress *progress);
} pd_hub_file;

/* Takes up what an earlier download left. The file appears in the snapshot only when it is whole and verified. */
pd_status pd_hub_download(pd_hub_http *http, const pd_hub_cache *cache, const pd_hub_file *file, pd_error *err);

#endif
