#include "model/hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    const pd_hub_file *file;
    pd_hub_path path; /* of the incomplete blob */
    int fd;
    uint64_t size; /* written and hashed */
    pd_hub_digest digest;
    bool is_receiving; /* the present reply's body has begun */
} download;

static pd_status fail_errno(const download *d, pd_error *err) {
    return pd_fail(err, PD_IO, "%s: %s", d->path.text, strerror(errno));
}

static void report(const download *d, bool finished) {
    if (d->file->on_progress) d->file->on_progress(&(pd_hub_progress){d->file->name, d->size, d->file->size, finished});
}

static pd_status start_over(download *d, pd_error *err) {
    d->size = 0;
    pd_hub_digest_start(&d->digest, d->file->tag, d->file->size);
    return ftruncate(d->fd, 0) == 0 ? PD_OK : fail_errno(d, err);
}

static pd_status take_up_leftover(download *d, pd_error *err) {
    pd_hub_digest_start(&d->digest, d->file->tag, d->file->size);
    char chunk[1 << 16];
    for (ssize_t got; (got = read(d->fd, chunk, sizeof chunk)) != 0;) {
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return fail_errno(d, err);
        pd_hub_digest_add(&d->digest, chunk, (size_t)got);
        d->size += (uint64_t)got;
    }
    return d->size > d->file->size ? start_over(d, err) : PD_OK;
}

static pd_status on_body(void *context, const pd_hub_reply *reply, pd_str bytes, pd_error *err) {
    download *d = context;
    if (!d->is_receiving && reply->body_offset != d->size) {
        PD_TRY(start_over(d, err)); /* the server ignores ranges */
        if (reply->body_offset) return pd_fail(err, PD_UNAVAILABLE, "the hub sent the wrong part of the file");
    }
    d->is_receiving = true;
    if (bytes.size > d->file->size - d->size)
        return pd_fail(err, PD_INVALID, "the hub sent more than the %" PRIu64 " bytes that it announced",
                       d->file->size);
    for (size_t done = 0; done < bytes.size;) {
        ssize_t written = pwrite(d->fd, bytes.data + done, bytes.size - done, (off_t)(d->size + done));
        if (written < 0 && errno != EINTR) return fail_errno(d, err);
        if (written > 0) done += (size_t)written;
    }
    pd_hub_digest_add(&d->digest, bytes.data, bytes.size);
    d->size += bytes.size;
    report(d, false);
    return PD_OK;
}

/* Only failures in a row that bring nothing new count, so that a poor line gets there in the end. */
static pd_status receive_the_rest(pd_hub_http *http, download *d, pd_error *err) {
    uint64_t furthest = d->size;
    for (int n_failures = 0; d->size < d->file->size;) {
        pd_hub_reply reply;
        d->is_receiving = false;
        report(d, false);
        pd_status status = pd_hub_http_fetch(http, &(pd_hub_request){d->file->url, d->size, on_body, d}, &reply, err);
        report(d, true);
        if (status != PD_OK && status != PD_UNAVAILABLE) return status;
        if (d->size == d->file->size) break;
        if (status == PD_OK) status = pd_fail(err, PD_UNAVAILABLE, "the download ended early");
        n_failures = d->size > furthest ? 1 : n_failures + 1;
        if (d->size > furthest) furthest = d->size;
        if (n_failures == PD_HUB_TRIES) return status;
        pd_hub_back_off(&reply, n_failures, err);
    }
    return PD_OK;
}

/* A wrong hash gets one more try from the start: what was left over may have been damaged. */
static pd_status fill(pd_hub_http *http, download *d, pd_error *err) {
    PD_TRY(take_up_leftover(d, err));
    for (int tries = 0; tries < 2; tries++) {
        PD_TRY(receive_the_rest(http, d, err));
        /* Without the sync, a crash could leave a blob's name on missing data, and nothing would check it again. */
        if (pd_hub_digest_matches(&d->digest)) return fdatasync(d->fd) == 0 ? PD_OK : fail_errno(d, err);
        PD_TRY(start_over(d, err));
    }
    return pd_fail(err, PD_INVALID, "the download does not have the hash %s that the hub announced", d->file->tag);
}

static pd_status write_blob(pd_hub_http *http, const pd_hub_cache *cache, const pd_hub_file *file, pd_error *err) {
    pd_hub_path blob = pd_hub_cache_blob(cache, file->tag, "");
    if (access(blob.text, F_OK) == 0) return PD_OK;
    download d = {.file = file, .path = pd_hub_cache_blob(cache, file->tag, ".incomplete")};
    d.fd = open(d.path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (d.fd < 0) return fail_errno(&d, err);
    pd_status status = fill(http, &d, err);
    close(d.fd);
    if (status == PD_OK && rename(d.path.text, blob.text) != 0) status = fail_errno(&d, err);
    if (status == PD_INVALID) unlink(d.path.text);
    return status;
}

pd_status pd_hub_download(pd_hub_http *http, const pd_hub_cache *cache, const pd_hub_file *file, pd_error *err) {
    int lock = -1;
    PD_TRY(pd_hub_cache_lock(cache, file->tag, &lock, err));
    pd_status status = pd_hub_cache_has(cache, file->name) ? PD_OK : write_blob(http, cache, file, err);
    if (status == PD_OK) status = pd_hub_cache_link(cache, file->name, file->tag, err);
    close(lock);
    return status;
}
