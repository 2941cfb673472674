/* A download. The input is the hub's replies in turn: each has header lines, an empty line and a body, and ends with a
 * line of four dashes. After the last, nothing is found.
 *
 * No socket is opened. The linker sends dlopen here, so the product finds this file's stand-in for libcurl. */
#include "base/file.h"
#include "base/math.h"
#include "model/hub/hub.h"
#include "tests/fuzz/fuzz.h"

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <dlfcn.h>
#include <ftw.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define ENDPOINT "https://hub.invalid"
#define CACHE "/far/from/the/top"
#define EXPORTED __attribute__((visibility("default")))

static pd_str replies;
static struct {
    const char *url;
    const struct curl_slist *headers;
    curl_write_callback on_header, on_body;
    void *context;
    bool is_head;
    char location[256];
    curl_off_t length;
} transfer;

/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */
void *__real_dlopen(const char *file, int flags);
void *__wrap_dlopen(const char *file, int flags);
int __wrap_nanosleep(const struct timespec *time, struct timespec *left);

void *__wrap_dlopen(const char *file, int flags) { return (void)file, __real_dlopen(NULL, flags); }
int __wrap_nanosleep(const struct timespec *time, struct timespec *left) {
    (void)left;
    PD_ASSERT(time->tv_sec >= 0 && time->tv_sec <= 60);
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */

EXPORTED CURL *curl_easy_init(void) { return &transfer; }
EXPORTED void curl_easy_cleanup(CURL *curl) { (void)curl; }

EXPORTED CURLcode(curl_easy_setopt)(CURL *curl, CURLoption option, ...) {
    va_list value;
    va_start(value, option);
    if (option == CURLOPT_URL) transfer.url = va_arg(value, const char *);
    if (option == CURLOPT_HTTPHEADER) transfer.headers = va_arg(value, struct curl_slist *);
    if (option == CURLOPT_HEADERFUNCTION) transfer.on_header = va_arg(value, curl_write_callback);
    if (option == CURLOPT_WRITEFUNCTION) transfer.on_body = va_arg(value, curl_write_callback);
    if (option == CURLOPT_WRITEDATA) transfer.context = va_arg(value, void *);
    if (option == CURLOPT_NOBODY || option == CURLOPT_HTTPGET) transfer.is_head = option == CURLOPT_NOBODY;
    va_end(value);
    return curl ? CURLE_OK : CURLE_FAILED_INIT;
}

EXPORTED CURLcode(curl_easy_getinfo)(CURL *curl, CURLINFO info, ...) {
    va_list out;
    va_start(out, info);
    if (info == CURLINFO_REDIRECT_URL) *va_arg(out, const char **) = *transfer.location ? transfer.location : NULL;
    if (info == CURLINFO_CONTENT_LENGTH_DOWNLOAD_T) *va_arg(out, curl_off_t *) = transfer.length;
    va_end(out);
    return curl ? CURLE_OK : CURLE_FAILED_INIT;
}

static pd_str take_until(pd_str *text, const char *divider) {
    const char *found = memmem(text->data, text->size, divider, strlen(divider));
    const pd_str part = {text->data, found ? (size_t)(found - text->data) : text->size};
    const size_t taken = found ? part.size + strlen(divider) : part.size;
    *text = (pd_str){text->data + taken, text->size - taken};
    return part;
}

/* libcurl ends a line with CRLF, and promises nothing of the bytes beyond. */
static void pass_header(pd_str line) {
    char *copy = malloc(line.size + 2);
    PD_ASSERT(copy);
    memcpy(copy, line.data, line.size);
    copy[line.size] = '\r';
    copy[line.size + 1] = '\n';
    transfer.on_header(copy, 1, line.size + 2, transfer.context);
    free(copy);
    if (line.size > 10 && memcmp(line.data, "Location: ", 10) == 0)
        snprintf(transfer.location, sizeof transfer.location, "%.*s", (int)line.size - 10, line.data + 10);
}

EXPORTED CURLcode curl_easy_perform(CURL *curl) {
    (void)curl;
    const char *after_endpoint = transfer.url + PD_MIN(strlen(transfer.url), strlen(ENDPOINT));
    if (transfer.headers)
        PD_ASSERT(strncasecmp(transfer.url, ENDPOINT, strlen(ENDPOINT)) == 0 && strchr("/", *after_endpoint));
    pd_str body = replies.size ? take_until(&replies, "\n----\n") : pd_str_of("HTTP/1.1 404 Not Found");
    pd_str headers = take_until(&body, "\n\n");
    if (!headers.size) return CURLE_RECV_ERROR;
    *transfer.location = 0;
    transfer.length = (curl_off_t)body.size;
    while (headers.size) pass_header(take_until(&headers, "\n"));
    if (transfer.is_head || !body.size) return CURLE_OK;
    return transfer.on_body((char *)body.data, 1, body.size, transfer.context) == body.size ? CURLE_OK
                                                                                            : CURLE_WRITE_ERROR;
}

static int check_and_remove(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status;
    const char *inner = path + strlen(fuzz_folder());
    PD_ASSERT(type == FTW_DP || strstr(inner, CACHE "/models--a--b/") == inner ||
              strstr(inner, CACHE "/.locks/models--a--b/") == inner);
    return walk->level ? remove(path) : 0;
}

void fuzz_one(pd_str input) {
    setenv("HF_ENDPOINT", ENDPOINT, 1);
    setenv("HF_TOKEN", "secret", 1);
    setenv("HF_HUB_OFFLINE", "0", 1);
    char cache[PATH_MAX];
    snprintf(cache, sizeof cache, "%s" CACHE, fuzz_folder());
    replies = input;
    /* The second pull meets what the first has left. */
    for (int i = 0; i < 2; i++) {
        pd_buf folder = {0};
        pd_error err = {0};
        if (fuzz_accepted(pd_hub_resolve("a/b", &(pd_hub_options){.cache_dir = cache}, &folder, &err), &err)) {
            struct stat config;
            pd_buf_puts(&folder, "/config.json");
            PD_ASSERT(strstr(folder.data, cache) == folder.data && stat(folder.data, &config) == 0 &&
                      S_ISREG(config.st_mode));
        }
        pd_buf_free(&folder);
    }
    PD_ASSERT(nftw(fuzz_folder(), check_and_remove, 16, FTW_DEPTH | FTW_PHYS) == 0);
}
