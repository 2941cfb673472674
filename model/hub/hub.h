/* Turns what a user gave as MODEL into a folder. A hub id is downloaded into the cache that huggingface_hub uses, under
 * that library's environment variables, and comes from the cache alone when the hub is switched off or out of reach. */
#ifndef PD_MODEL_HUB_HUB_H
#define PD_MODEL_HUB_HUB_H

#include "base/buffer.h"

#include <stdint.h>

typedef struct {
    const char *file;
    uint64_t done_bytes, total_bytes;
    bool finished; /* the last report for this file, whether or not it arrived */
} pd_hub_progress;

typedef struct {
    const char *revision;  /* a branch, tag or commit; NULL means "main" */
    const char *cache_dir; /* NULL: as the environment says */
    bool skip_weights;     /* fetch only the configuration and the tokenizer */
    /* Called often during a download. May be NULL; cli/progress.h has the one that commands use. */
    void (*on_progress)(const pd_hub_progress *progress);
} pd_hub_options;

/* Appends the folder's path to `folder`. An existing folder wins over a hub id of the same spelling. The files in a
 * downloaded folder are symbolic links. Blocks until the download ends. */
pd_status pd_hub_resolve(const char *model, const pd_hub_options *options, pd_buf *folder, pd_error *err);

#endif
