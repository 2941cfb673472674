#include "model/hub/http.h"

#include "base/log.h"
#include "base/math.h"

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <dlfcn.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

enum { MAX_REDIRECTS = 10, FIRST_DELAY_MS = 250, MAX_DELAY_SECONDS = 60, RECEIVE_BUFFER_SIZE = 512 << 10 };

struct pd_hub_http {
    __typeof__(curl_easy_init) *init;
    __typeof__(curl_easy_setopt) *set;
    __typeof__(curl_easy_perform) *perform;
    __typeof__(curl_easy_getinfo) *get;
    __typeof__(curl_easy_cleanup) *cleanup;
    CURL *curl;
    char curl_error[CURL_ERROR_SIZE];
    const pd_hub_settings *settings;
    pd_buf authorization; /* the header line, or empty */
};

typedef struct {
    const pd_hub_request *request;
    pd_hub_reply *reply;
    pd_status body_status;
    pd_error *err;
} transfer;

static bool is_success(long code) { return code == 200 || code == 206; }

/* If `line` is the header `name`, copies its value without blanks and quotes. */
static bool read_header(pd_str line, const char *name, char *value, size_t capacity) {
    size_t start = strlen(name), end = line.size;
    if (line.size <= start || strncasecmp(line.data, name, start) != 0 || line.data[start++] != ':') return false;
    while (start < end && strchr(" \t", line.data[start])) start++;
    if (end - start >= 3 && memcmp(line.data + start, "W/\"", 3) == 0) start += 2;
    if (start < end && line.data[start] == '"') start++;
    while (start < end && strchr(" \t\r\n\"", line.data[end - 1])) end--;
    snprintf(value, capacity, "%.*s", (int)(end - start), line.data + start);
    return true;
}

/* The hub describes a large file in the X-Linked headers of its redirect. The store's own ETag means something else. */
static size_t on_header(char *data, size_t unit, size_t count, void *context) {
    pd_hub_reply *reply = ((transfer *)context)->reply;
    pd_str line = {data, unit * count};
    char text[64];
    snprintf(text, sizeof text, "%.*s", (int)line.size, line.data); /* the line need not end in a NUL */
    if (strncmp(text, "HTTP/", 5) == 0) reply->code = strtol(text + strcspn(text, " "), NULL, 10);
    bool is_final = is_success(reply->code);
    if (!reply->commit[0]) read_header(line, "x-repo-commit", reply->commit, sizeof reply->commit);
    if (is_final && !reply->tag[0]) read_header(line, "etag", reply->tag, sizeof reply->tag);
    read_header(line, "x-linked-etag", reply->tag, sizeof reply->tag);
    if (read_header(line, "x-linked-size", text, sizeof text)) reply->size = strtoll(text, NULL, 10);
    if (reply->code == 206 && read_header(line, "content-range", text, sizeof text))
        reply->body_offset = strtoull(text + strcspn(text, "0123456789"), NULL, 10);
    if (read_header(line, "retry-after", text, sizeof text)) reply->retry_after_seconds = strtol(text, NULL, 10);
    read_header(line, "x-error-code", reply->error_code, sizeof reply->error_code);
    read_header(line, "x-error-message", reply->error_message, sizeof reply->error_message);
    return line.size;
}

static size_t on_body(char *data, size_t unit, size_t count, void *context) {
    transfer *t = context;
    pd_str bytes = {data, unit * count};
    if (is_success(t->reply->code)) t->body_status = t->request->on_body(t->request->context, t->reply, bytes, t->err);
    return t->body_status == PD_OK ? bytes.size : 0;
}

/* The library stays loaded: it and its TLS library register exit handlers. */
static pd_status load_curl(pd_hub_http *http, pd_error *err) {
    void *library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
    if (!library) library = dlopen("libcurl-gnutls.so.4", RTLD_NOW | RTLD_LOCAL);
    if (!library) return pd_fail(err, PD_UNSUPPORTED, "downloading needs libcurl.so.4: install the package libcurl4");
    http->init = dlsym(library, "curl_easy_init");
    http->set = dlsym(library, "curl_easy_setopt");
    http->perform = dlsym(library, "curl_easy_perform");
    http->get = dlsym(library, "curl_easy_getinfo");
    http->cleanup = dlsym(library, "curl_easy_cleanup");
    if (http->init && http->set && http->perform && http->get && http->cleanup) http->curl = http->init();
    return http->curl ? PD_OK : pd_fail(err, PD_UNSUPPORTED, "libcurl does not start");
}

/* The curl program and Python read these variables, but libcurl does not. */
static void trust_named_authorities(pd_hub_http *http) {
    static const struct {
        const char *variable;
        CURLoption option;
    } sources[] = {{"SSL_CERT_DIR", CURLOPT_CAPATH},
                   {"CURL_CA_BUNDLE", CURLOPT_CAINFO},
                   {"REQUESTS_CA_BUNDLE", CURLOPT_CAINFO},
                   {"SSL_CERT_FILE", CURLOPT_CAINFO}};
    for (size_t i = 0; i < PD_COUNT(sources); i++) {
        const char *path = getenv(sources[i].variable);
        if (path && *path) http->set(http->curl, sources[i].option, path);
    }
}

pd_status pd_hub_http_new(const pd_hub_settings *settings, pd_hub_http **out, pd_error *err) {
    pd_hub_http *http = calloc(1, sizeof *http);
    if (!http) return pd_fail_no_memory(err);
    http->settings = settings;
    if (settings->token.size) pd_buf_printf(&http->authorization, "Authorization: Bearer %s", settings->token.data);
    pd_status status = http->authorization.failed ? pd_fail_no_memory(err) : load_curl(http, err);
    if (status != PD_OK) {
        pd_hub_http_free(http);
        return status;
    }
    http->set(http->curl, CURLOPT_USERAGENT, "paged/" PD_VERSION);
    http->set(http->curl, CURLOPT_NOSIGNAL, 1L);
    http->set(http->curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    http->set(http->curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_SIZE);
    http->set(http->curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    http->set(http->curl, CURLOPT_ERRORBUFFER, http->curl_error);
    http->set(http->curl, CURLOPT_HEADERFUNCTION, on_header);
    http->set(http->curl, CURLOPT_WRITEFUNCTION, on_body);
    trust_named_authorities(http);
    *out = http;
    return PD_OK;
}

void pd_hub_http_free(pd_hub_http *http) {
    if (!http) return;
    if (http->curl) http->cleanup(http->curl);
    pd_buf_free(&http->authorization);
    free(http);
}

/* The length of scheme://host:port, or 0 if the URL is not HTTP's. */
static size_t origin_length(const char *url) {
    size_t scheme = strncasecmp(url, "https://", 8) == 0 ? 8 : strncasecmp(url, "http://", 7) == 0 ? 7 : 0;
    return scheme ? scheme + strcspn(url + scheme, "/") : 0;
}

static bool is_at_endpoint(const pd_hub_http *http, const char *url) {
    const char *endpoint = pd_buf_str(&http->settings->endpoint).data;
    return origin_length(url) == origin_length(endpoint) && strncasecmp(url, endpoint, origin_length(url)) == 0;
}

static pd_status request_once(pd_hub_http *http, const char *url, transfer *t) {
    bool is_head = !t->request->on_body;
    long timeout = is_head ? http->settings->lookup_timeout_seconds : http->settings->download_timeout_seconds;
    struct curl_slist headers = {.data = http->authorization.data};
    char range[32];
    snprintf(range, sizeof range, "%" PRIu64 "-", t->request->offset);
    http->set(http->curl, CURLOPT_URL, url);
    http->set(http->curl, is_head ? CURLOPT_NOBODY : CURLOPT_HTTPGET, 1L);
    http->set(http->curl, CURLOPT_HTTPHEADER, headers.data && is_at_endpoint(http, url) ? &headers : NULL);
    http->set(http->curl, CURLOPT_RANGE, t->request->offset ? range : NULL);
    http->set(http->curl, CURLOPT_CONNECTTIMEOUT, timeout);
    http->set(http->curl, CURLOPT_LOW_SPEED_TIME, timeout);
    http->set(http->curl, CURLOPT_HEADERDATA, t);
    http->set(http->curl, CURLOPT_WRITEDATA, t);
    CURLcode code = http->perform(http->curl);
    http->set(http->curl, CURLOPT_HTTPHEADER, NULL);
    if (t->body_status != PD_OK || code == CURLE_OK) return t->body_status;
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return pd_fail(t->err, PD_UNAUTHENTICATED, "%s (SSL_CERT_FILE names the authorities to trust)",
                       http->curl_error);
    return pd_fail(t->err, PD_UNAVAILABLE, "%s", http->curl_error[0] ? http->curl_error : "the transfer failed");
}

static pd_status judge(const pd_hub_http *http, const pd_hub_reply *reply, pd_error *err) {
    long code = reply->code;
    if (is_success(code)) return PD_OK;
    pd_status status = code == 404 ? PD_NOT_FOUND : PD_INVALID;
    if (code == 408 || code == 429 || code >= 500) status = PD_UNAVAILABLE;
    const char *advice = "";
    if (code == 401 || code == 403) {
        status = PD_UNAUTHENTICATED;
        advice = http->authorization.size ? "; check the name, and that your token gives access to this model"
                                          : "; check the name, and set HF_TOKEN if the model is gated or private";
    }
    return pd_fail(err, status, "the hub answered %ld%s%s%s%s", code, reply->error_message[0] ? " (" : "",
                   reply->error_message, reply->error_message[0] ? ")" : "", advice);
}

static pd_status follow(pd_hub_http *http, pd_buf *url, transfer *t) {
    for (int n_redirects = 0; n_redirects <= MAX_REDIRECTS; n_redirects++) {
        if (url->failed) return pd_fail_no_memory(t->err);
        if (!origin_length(url->data))
            return pd_fail(t->err, PD_INVALID, "%s must start with https:// or http://",
                           n_redirects ? "the hub's redirect" : "HF_ENDPOINT");
        PD_TRY(request_once(http, url->data, t));
        const char *next = NULL;
        http->get(http->curl, CURLINFO_REDIRECT_URL, &next);
        curl_off_t length = -1;
        if (t->reply->code == 200) http->get(http->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
        if (t->reply->size < 0) t->reply->size = length;
        if (!next) return judge(http, t->reply, t->err);
        /* A HEAD has its answer by now, and a store's signed URL may be good for GET alone. */
        if (!t->request->on_body && t->reply->tag[0] && t->reply->size >= 0) return PD_OK;
        pd_buf_truncate(url, 0);
        pd_buf_puts(url, next);
    }
    return pd_fail(t->err, PD_INVALID, "more than %d redirects", MAX_REDIRECTS);
}

pd_status pd_hub_http_fetch(pd_hub_http *http, const pd_hub_request *request, pd_hub_reply *reply, pd_error *err) {
    *reply = (pd_hub_reply){.size = -1};
    pd_buf url = {0};
    pd_buf_puts(&url, request->url);
    pd_status status = follow(http, &url, &(transfer){.request = request, .reply = reply, .err = err});
    pd_buf_free(&url);
    return status;
}

void pd_hub_back_off(const pd_hub_reply *reply, int n_failures, const pd_error *cause) {
    long asked_seconds = PD_MAX(0, PD_MIN(reply->retry_after_seconds, MAX_DELAY_SECONDS));
    long delay_ms = PD_MAX((long)FIRST_DELAY_MS << (n_failures - 1), asked_seconds * 1000);
    pd_log_warning("%s; trying again in %.3g s", cause->message, (double)delay_ms / 1000);
    nanosleep(&(struct timespec){delay_ms / 1000, delay_ms % 1000 * 1000000}, NULL);
}
