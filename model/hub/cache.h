/* One model's part of the Hugging Face cache:
 *
 *   models--ORG--NAME/refs/REVISION             holds a commit
 *                     snapshots/COMMIT/FILE     links to ../../blobs/TAG
 *                     blobs/TAG                 the content; TAG.incomplete while it arrives
 *                     .no_exist/COMMIT/FILE     says that the commit has no such file
 *   .locks/models--ORG--NAME/TAG.lock
 *
 * Every name that comes from a user or the hub passes one of the checks below before it becomes part of a path. */
#ifndef PD_MODEL_HUB_CACHE_H
#define PD_MODEL_HUB_CACHE_H

#include "base/status.h"
#include "model/hub/digest.h"

#include <limits.h>

/* Short enough that every path below fits. */
enum { PD_HUB_MAX_NAME = 200, PD_HUB_MAX_ROOT = PATH_MAX - 4 * PD_HUB_MAX_NAME };

typedef struct {
    char root[PD_HUB_MAX_ROOT];
    char folder[PD_HUB_MAX_NAME + 16];
    char commit[PD_GIT_ID_DIGITS + 1]; /* of the snapshot in use */
} pd_hub_cache;

typedef struct {
    char text[PATH_MAX];
} pd_hub_path;

bool pd_hub_is_model_id(const char *text);
bool pd_hub_is_revision(const char *text);
/* One part of a path, which also needs no escape in a URL. */
bool pd_hub_is_file_name(const char *text);

/* Touches no file. */
pd_status pd_hub_cache_init(pd_hub_cache *cache, const char *root, const char *model_id, pd_error *err);

/* Sets `commit` to what the revision last stood for, if that is known. */
bool pd_hub_cache_select(pd_hub_cache *cache, const char *revision);
/* Records that the revision stands for `commit`. */
pd_status pd_hub_cache_record(const pd_hub_cache *cache, const char *revision, pd_error *err);

/* With "" as `file`, the folder. */
pd_hub_path pd_hub_cache_file(const pd_hub_cache *cache, const char *file);
pd_hub_path pd_hub_cache_blob(const pd_hub_cache *cache, const char *tag, const char *suffix);
bool pd_hub_cache_has(const pd_hub_cache *cache, const char *file);
bool pd_hub_cache_knows_absent(const pd_hub_cache *cache, const char *file);
void pd_hub_cache_mark_absent(const pd_hub_cache *cache, const char *file);

/* Waits until no other process writes the blob, and makes its folder. Closing `*fd` unlocks. */
pd_status pd_hub_cache_lock(const pd_hub_cache *cache, const char *tag, int *fd, pd_error *err);
/* `file` may lie one folder deep. */
pd_status pd_hub_cache_link(const pd_hub_cache *cache, const char *file, const char *tag, pd_error *err);

#endif
