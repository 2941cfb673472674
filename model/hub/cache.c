#include "model/hub/cache.h"

#include "base/file.h"
#include "base/log.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* How many names `text` has between its slashes, or 0 if one of them is unsafe. */
static size_t count_safe_names(const char *text) {
    if (strlen(text) > PD_HUB_MAX_NAME) return 0;
    size_t count = 1;
    for (const char *at = text;; at++) {
        bool starts_name = at == text || at[-1] == '/';
        if (starts_name && (!*at || strchr("./", *at))) return 0;
        if (!*at) return count;
        if ((unsigned char)*at > 0x7f || !(isalnum((unsigned char)*at) || strchr("/._-+=", *at))) return 0;
        count += *at == '/';
    }
}

bool pd_hub_is_model_id(const char *text) {
    size_t count = count_safe_names(text);
    return (count == 1 || count == 2) && !strstr(text, "--") && !strpbrk(text, "+=");
}

bool pd_hub_is_revision(const char *text) { return count_safe_names(text) >= 1; }
bool pd_hub_is_file_name(const char *text) { return count_safe_names(text) == 1; }

pd_status pd_hub_cache_init(pd_hub_cache *cache, const char *root, const char *model_id, pd_error *err) {
    *cache = (pd_hub_cache){0};
    if (!*root || snprintf(cache->root, sizeof cache->root, "%s", root) >= (int)sizeof cache->root)
        return pd_fail(err, PD_INVALID, "the cache's path is empty or too long");
    int length = (int)strcspn(model_id, "/");
    bool has_owner = model_id[length];
    snprintf(cache->folder, sizeof cache->folder, "models--%.*s%s%s", length, model_id, has_owner ? "--" : "",
             model_id + length + has_owner);
    return PD_OK;
}

static pd_hub_path path_of(const pd_hub_cache *cache, const char *area, const char *name, const char *rest) {
    pd_hub_path path;
    snprintf(path.text, sizeof path.text, "%s/%s/%s/%s%s", cache->root, cache->folder, area, name, rest);
    return path;
}

static pd_hub_path path_in_commit(const pd_hub_cache *cache, const char *area, const char *file) {
    char rest[PD_HUB_MAX_NAME + 2];
    snprintf(rest, sizeof rest, "%s%s", *file ? "/" : "", file);
    return path_of(cache, area, cache->commit, rest);
}

static pd_status make_parent(pd_hub_path path, pd_error *err) {
    *strrchr(path.text, '/') = '\0';
    return pd_make_dirs(path.text, 0777, err);
}

bool pd_hub_cache_select(pd_hub_cache *cache, const char *revision) {
    pd_buf ref = {0};
    if (pd_hub_is_hex(revision, PD_GIT_ID_DIGITS))
        pd_buf_puts(&ref, revision);
    else if (pd_file_read(path_of(cache, "refs", revision, "").text, PD_HUB_MAX_NAME, &ref, NULL) != PD_OK)
        pd_buf_free(&ref);
    pd_buf_truncate(&ref, strcspn(pd_buf_str(&ref).data, "\r\n"));
    bool is_known = pd_hub_is_hex(pd_buf_str(&ref).data, PD_GIT_ID_DIGITS);
    if (is_known) memcpy(cache->commit, pd_buf_str(&ref).data, sizeof cache->commit);
    pd_buf_free(&ref);
    return is_known;
}

pd_status pd_hub_cache_record(const pd_hub_cache *cache, const char *revision, pd_error *err) {
    pd_hub_cache recorded = *cache;
    if (pd_hub_cache_select(&recorded, revision) && strcmp(recorded.commit, cache->commit) == 0) return PD_OK;
    pd_hub_path path = path_of(cache, "refs", revision, "");
    PD_TRY(make_parent(path, err));
    PD_TRY(pd_file_replace(path.text, cache->commit, PD_GIT_ID_DIGITS, err));
    chmod(path.text, 0644); /* users share caches */
    return PD_OK;
}

pd_hub_path pd_hub_cache_file(const pd_hub_cache *cache, const char *file) {
    return path_in_commit(cache, "snapshots", file);
}

pd_hub_path pd_hub_cache_blob(const pd_hub_cache *cache, const char *tag, const char *suffix) {
    return path_of(cache, "blobs", tag, suffix);
}

bool pd_hub_cache_has(const pd_hub_cache *cache, const char *file) {
    return access(pd_hub_cache_file(cache, file).text, F_OK) == 0;
}

bool pd_hub_cache_knows_absent(const pd_hub_cache *cache, const char *file) {
    return access(path_in_commit(cache, ".no_exist", file).text, F_OK) == 0;
}

void pd_hub_cache_mark_absent(const pd_hub_cache *cache, const char *file) {
    pd_hub_path path = path_in_commit(cache, ".no_exist", file);
    int fd = make_parent(path, NULL) == PD_OK ? open(path.text, O_WRONLY | O_CREAT | O_CLOEXEC, 0666) : -1;
    if (fd >= 0) close(fd);
}

pd_status pd_hub_cache_lock(const pd_hub_cache *cache, const char *tag, int *fd, pd_error *err) {
    pd_hub_path path;
    snprintf(path.text, sizeof path.text, "%s/.locks/%s/%s.lock", cache->root, cache->folder, tag);
    PD_TRY(make_parent(path, err));
    PD_TRY(make_parent(pd_hub_cache_blob(cache, tag, ""), err));
    *fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (*fd < 0) return pd_fail(err, PD_IO, "%s: %s", path.text, strerror(errno));
    /* Where the file system has no locks, the hash still catches two writers. */
    if (flock(*fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return PD_OK;
    pd_log_info("waiting for the process that holds %s", path.text);
    while (flock(*fd, LOCK_EX) != 0 && errno == EINTR) continue;
    return PD_OK;
}

pd_status pd_hub_cache_link(const pd_hub_cache *cache, const char *file, const char *tag, pd_error *err) {
    if (pd_hub_cache_has(cache, file)) return PD_OK;
    pd_hub_path path = pd_hub_cache_file(cache, file), target;
    snprintf(target.text, sizeof target.text, "%s../../blobs/%s", strchr(file, '/') ? "../" : "", tag);
    PD_TRY(make_parent(path, err));
    unlink(path.text); /* a link whose blob was deleted */
    if (symlink(target.text, path.text) == 0) return PD_OK;
    /* On a file system without links, the snapshot holds the file itself. */
    bool lacks_links = errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS;
    if (lacks_links && rename(pd_hub_cache_blob(cache, tag, "").text, path.text) == 0) return PD_OK;
    return pd_fail(err, PD_IO, "%s: %s", path.text, strerror(errno));
}
