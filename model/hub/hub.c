/* Chooses the files of a model. Each is asked for by name, as transformers does, since mirrors serve little else. */
#include "model/hub/hub.h"

#include "base/file.h"
#include "base/json_reader.h"
#include "base/log.h"
#include "base/math.h"
#include "model/hub/download.h"

#include <jansson.h>
#include <string.h>
#include <sys/stat.h>

#define CONFIG "config.json"
#define WEIGHTS "model.safetensors"
#define WEIGHTS_INDEX "model.safetensors.index.json"

static const char *const optional_files[] = {
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
};

typedef struct {
    const char *model, *revision;
    const pd_hub_options *options;
    pd_hub_settings settings;
    pd_hub_cache cache;
    pd_hub_http *http; /* NULL while only the cache may be used */
    pd_buf url;
} pull;

/* Asks the hub about a file, and leaves its address in p->url. */
static pd_status look_up(pull *p, const char *revision, const char *file, int tries, pd_hub_reply *reply,
                         pd_error *err) {
    pd_buf_truncate(&p->url, 0);
    pd_buf_printf(&p->url, "%s/%s/resolve/", p->settings.endpoint.data, p->model);
    for (const char *at = revision; *at; at++) pd_buf_printf(&p->url, *at == '/' ? "%%%02X" : "%c", *at);
    pd_buf_printf(&p->url, "/%s", file);
    *reply = (pd_hub_reply){0};
    if (p->url.failed) return pd_fail_no_memory(err);
    for (int n_failures = 1;; n_failures++) {
        pd_status status = pd_hub_http_fetch(p->http, &(pd_hub_request){.url = p->url.data}, reply, err);
        if (status != PD_UNAVAILABLE || n_failures == tries) return status;
        pd_hub_back_off(reply, n_failures, err);
    }
}

static pd_status fetch(pull *p, const char *name, pd_error *err) {
    pd_hub_reply reply;
    pd_status status = look_up(p, p->cache.commit, name, PD_HUB_TRIES, &reply, err);
    /* A 404 that names no commit may be a proxy's, and is not worth remembering for ever. */
    if (status == PD_NOT_FOUND && reply.commit[0]) pd_hub_cache_mark_absent(&p->cache, name);
    if (status != PD_OK) return status;
    if (!pd_hub_is_file_name(reply.tag) || reply.size < 0)
        return pd_fail(err, PD_INVALID, "the hub gave no usable ETag and size");
    pd_hub_file file = {name, p->url.data, reply.tag, (uint64_t)reply.size,
                        p->settings.hide_progress ? NULL : p->options->on_progress};
    status = pd_hub_download(p->http, &p->cache, &file, err);
    return status == PD_NOT_FOUND ? pd_fail(err, PD_IO, "%s", err->message) : status; /* it does exist */
}

/* PD_NOT_FOUND if the snapshot has no such file. */
static pd_status obtain(pull *p, const char *name, pd_error *err) {
    if (pd_hub_cache_has(&p->cache, name)) return PD_OK;
    if (!p->http || pd_hub_cache_knows_absent(&p->cache, name))
        return pd_fail(err, PD_NOT_FOUND, "%s is missing", name);
    pd_status status = fetch(p, name, err);
    if (status != PD_OK) pd_error_prefix(err, "%s", name);
    return status;
}

static pd_status obtain_shards(pull *p, json_t *weight_map, pd_error *err) {
    if (!json_object_size(weight_map)) return pd_fail(err, PD_INVALID, WEIGHTS_INDEX " has no weight_map");
    const char *tensor = NULL, *previous = "";
    json_t *shard = NULL;
    json_object_foreach(weight_map, tensor, shard) {
        const char *name = json_string_value(shard);
        if (!name || !pd_hub_is_file_name(name))
            return pd_fail(err, PD_INVALID, WEIGHTS_INDEX ": the file for %s is not a plain name", tensor);
        if (strcmp(name, previous) != 0) PD_TRY(obtain(p, name, err));
        previous = name;
    }
    return PD_OK;
}

static pd_status obtain_weights(pull *p, pd_error *err) {
    pd_status status = obtain(p, WEIGHTS, err);
    if (status != PD_NOT_FOUND) return status;
    status = obtain(p, WEIGHTS_INDEX, err);
    if (status == PD_NOT_FOUND) return pd_fail(err, status, "there is neither " WEIGHTS " nor " WEIGHTS_INDEX);
    if (status != PD_OK) return status;
    json_error_t fault;
    json_t *index = NULL;
    pd_buf text = {0};
    status = pd_file_read(pd_hub_cache_file(&p->cache, WEIGHTS_INDEX).text, SIZE_MAX, &text, err);
    if (status == PD_OK && (status = pd_json_read(pd_buf_str(&text), 0, &index, &fault)) != PD_OK)
        pd_error_set(err, status, WEIGHTS_INDEX ": %s", fault.text);
    pd_buf_free(&text);
    PD_TRY(status);
    status = obtain_shards(p, json_object_get(index, "weight_map"), err);
    json_decref(index);
    return status;
}

/* The weights come last, so that a snapshot which has them has the rest too. */
static pd_status obtain_snapshot(pull *p, pd_error *err) {
    PD_TRY(obtain(p, CONFIG, err));
    for (size_t i = 0; i < PD_COUNT(optional_files); i++) {
        pd_status status = obtain(p, optional_files[i], err);
        if (status != PD_OK && status != PD_NOT_FOUND) return status;
    }
    return p->options->skip_weights ? PD_OK : obtain_weights(p, err);
}

static pd_status use_cache(pull *p, pd_error *err) {
    if (pd_hub_cache_select(&p->cache, p->revision)) return obtain_snapshot(p, err);
    return pd_fail(err, PD_NOT_FOUND, "the revision %s is not in %s", p->revision, p->cache.root);
}

static pd_status find_commit(pull *p, int tries, pd_error *err) {
    if (pd_hub_is_hex(p->revision, PD_GIT_ID_DIGITS) && pd_hub_cache_select(&p->cache, p->revision)) return PD_OK;
    pd_hub_reply reply;
    pd_status status = look_up(p, p->revision, CONFIG, tries, &reply, err);
    if (status == PD_NOT_FOUND && strcmp(reply.error_code, "RevisionNotFound") == 0)
        return pd_fail(err, status, "the hub has no revision %s", p->revision);
    if (status == PD_NOT_FOUND)
        return pd_fail(err, status, "neither a folder, nor a model on the hub with a " CONFIG " at %s", p->revision);
    if (status != PD_OK) return status;
    if (!pd_hub_is_hex(reply.commit, PD_GIT_ID_DIGITS))
        return pd_fail(err, PD_UNAVAILABLE, "the reply names no commit: is HF_ENDPOINT a Hugging Face hub?");
    memcpy(p->cache.commit, reply.commit, sizeof p->cache.commit);
    return PD_OK;
}

/* The revision moves only once its snapshot is whole, so an update that breaks off leaves the older one in use. */
static pd_status use_hub(pull *p, int first_tries, pd_error *err) {
    PD_TRY(pd_hub_http_new(&p->settings, &p->http, err));
    pd_status status = find_commit(p, first_tries, err);
    if (status == PD_OK) status = obtain_snapshot(p, err);
    if (status == PD_OK) status = pd_hub_cache_record(&p->cache, p->revision, err);
    pd_hub_http_free(p->http);
    p->http = NULL;
    return status;
}

static pd_status find_snapshot(pull *p, pd_error *err) {
    pd_status cached = use_cache(p, err);
    if (p->settings.offline && cached != PD_OK) pd_error_prefix(err, "offline, and not in the cache");
    if (p->settings.offline) return cached;
    pd_status status = use_hub(p, cached == PD_OK ? 1 : PD_HUB_TRIES - 2, err);
    if (status == PD_OK || cached != PD_OK) return status;
    pd_log_warning("%s: %s; using the cached copy", p->model, err->message);
    return use_cache(p, err);
}

static pd_status resolve_id(pull *p, pd_buf *folder, pd_error *err) {
    if (!pd_hub_is_revision(p->revision)) return pd_fail(err, PD_INVALID, "'%s' cannot be a revision", p->revision);
    PD_TRY(pd_hub_settings_read(p->options->cache_dir, &p->settings, err));
    PD_TRY(pd_hub_cache_init(&p->cache, p->settings.cache_dir.data, p->model, err));
    PD_TRY(find_snapshot(p, err));
    pd_buf_puts(folder, pd_hub_cache_file(&p->cache, "").text);
    return folder->failed ? pd_fail_no_memory(err) : PD_OK;
}

pd_status pd_hub_resolve(const char *model, const pd_hub_options *options, pd_buf *folder, pd_error *err) {
    struct stat info;
    if (stat(model, &info) == 0) {
        if (!S_ISDIR(info.st_mode)) return pd_fail(err, PD_INVALID, "%s is a file: give the model's folder", model);
        pd_buf_puts(folder, model);
        return folder->failed ? pd_fail_no_memory(err) : PD_OK;
    }
    if (!pd_hub_is_model_id(model))
        return pd_fail(err, PD_NOT_FOUND, "%s: no such folder, and not a hub id of the form OWNER/NAME", model);
    pull p = {.model = model, .revision = options->revision ? options->revision : "main", .options = options};
    pd_error cause;
    pd_status status = resolve_id(&p, folder, &cause);
    pd_hub_settings_free(&p.settings);
    pd_buf_free(&p.url);
    return status == PD_OK ? PD_OK : pd_fail(err, status, "%s: %s", model, cause.message);
}
