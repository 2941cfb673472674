#include "model/hub/settings.h"

#include "base/file.h"
#include "base/math.h"

#include <ctype.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { DEFAULT_TIMEOUT_SECONDS = 10, MAX_TIMEOUT_SECONDS = 3600, MAX_TOKEN_SIZE = 1 << 14 };

/* The first of two variables that is set and not empty, or NULL. */
static const char *variable(const char *name, const char *older_name) {
    const char *value = getenv(name);
    if (older_name && !(value && *value)) value = getenv(older_name);
    return value && *value ? value : NULL;
}

static bool is_true(const char *value) {
    static const char *const spellings[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; value && i < PD_COUNT(spellings); i++)
        if (strcasecmp(value, spellings[i]) == 0) return true;
    return false;
}

static long timeout_of(const char *name) {
    const char *value = variable(name, NULL);
    long seconds = value ? strtol(value, NULL, 10) : 0;
    return seconds > 0 ? PD_MIN(seconds, MAX_TIMEOUT_SECONDS) : DEFAULT_TIMEOUT_SECONDS;
}

/* Container files and service units pass a leading ~ on unexpanded. */
static void append_path(pd_buf *out, const char *path) {
    if (path[0] == '~' && (path[1] == '/' || !path[1])) {
        const char *home = variable("HOME", NULL);
        const struct passwd *user = home ? NULL : getpwuid(getuid());
        if (user) home = user->pw_dir;
        pd_buf_puts(out, home ? home : "");
        path++;
    }
    pd_buf_puts(out, path);
}

/* Appends `path`, or if that is NULL, the entry `name` of HF_HOME. */
static void append_place(pd_buf *out, const char *path, const char *name) {
    const char *home = variable("HF_HOME", NULL), *cache = variable("XDG_CACHE_HOME", NULL);
    append_path(out, path ? path : home ? home : cache ? cache : "~/.cache");
    if (!path) pd_buf_printf(out, "%s/%s", home ? "" : "/huggingface", name);
}

static pd_status read_token(pd_buf *token, pd_error *err) {
    if (is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN", NULL))) return PD_OK;
    const char *given = variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    pd_buf path = {0};
    append_place(&path, variable("HF_TOKEN_PATH", NULL), "token");
    if (given)
        pd_buf_puts(token, given);
    else if (pd_file_read(pd_buf_str(&path).data, MAX_TOKEN_SIZE, token, NULL) != PD_OK)
        pd_buf_free(token);
    pd_buf_free(&path);

    while (token->size && isspace((unsigned char)token->data[token->size - 1])) pd_buf_truncate(token, token->size - 1);
    pd_buf_consume(token, strspn(pd_buf_str(token).data, " \t\r\n"));
    for (size_t i = 0; i < token->size; i++)
        if (!isgraph((unsigned char)token->data[i]))
            return pd_fail(err, PD_INVALID, "the Hugging Face token has a space or a control character");
    return PD_OK;
}

pd_status pd_hub_settings_read(const char *cache_dir, pd_hub_settings *settings, pd_error *err) {
    *settings = (pd_hub_settings){
        .offline = is_true(variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")),
        .hide_progress = is_true(variable("HF_HUB_DISABLE_PROGRESS_BARS", NULL)),
        .lookup_timeout_seconds = timeout_of("HF_HUB_ETAG_TIMEOUT"),
        .download_timeout_seconds = timeout_of("HF_HUB_DOWNLOAD_TIMEOUT"),
    };
    const char *endpoint = variable("HF_ENDPOINT", NULL);
    if (!endpoint) endpoint = "https://huggingface.co";
    size_t length = strlen(endpoint);
    while (length && endpoint[length - 1] == '/') length--;
    pd_buf_append(&settings->endpoint, endpoint, length);
    append_place(&settings->cache_dir, cache_dir ? cache_dir : variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
                 "hub");
    PD_TRY(read_token(&settings->token, err));
    bool failed = settings->endpoint.failed || settings->cache_dir.failed || settings->token.failed;
    return failed ? pd_fail_no_memory(err) : PD_OK;
}

void pd_hub_settings_free(pd_hub_settings *settings) {
    pd_buf_free(&settings->endpoint);
    pd_buf_free(&settings->cache_dir);
    pd_buf_free(&settings->token);
}
