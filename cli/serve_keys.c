#include "cli/serve_keys.h"

#include "base/file.h"
#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_BYTES = 1 << 20 };

static void add(pd_serve_keys *keys, const char *key) { pd_buf_append(&keys->pointers, &key, sizeof key); }

static char *trim(char *line) {
    for (size_t size = strlen(line); size && strchr(" \t", line[size - 1]);) line[--size] = '\0';
    return line + strspn(line, " \t");
}

static pd_status add_from_file(pd_serve_keys *keys, const char *path, pd_error *err) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    PD_TRY(pd_file_read(path, MAX_FILE_BYTES, &keys->file_text, err));
    pd_buf_putc(&keys->file_text, '\n');
    if (keys->file_text.failed) return pd_fail_no_memory(err);
    char *text = keys->file_text.data, *rest;
    if (strlen(text) != keys->file_text.size || !pd_utf8_valid(pd_buf_str(&keys->file_text)))
        return pd_fail(err, PD_INVALID, "%s is not UTF-8 text", path);
    if (strncmp(text, byte_order_mark, strlen(byte_order_mark)) == 0) text += strlen(byte_order_mark);

    bool found = false;
    for (char *line = strtok_r(text, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest)) {
        const char *key = trim(line);
        if (!*key || *key == '#') continue;
        add(keys, key);
        found = true;
    }
    /* A secret that failed to mount must not leave the port unlocked. */
    return found ? PD_OK : pd_fail(err, PD_INVALID, "%s holds no API key", path);
}

pd_status pd_serve_keys_gather(pd_text_list given, const char *file, pd_serve_keys *keys, pd_error *err) {
    for (size_t i = 0; i < given.count; i++) add(keys, given.items[i]);
    if (file) PD_TRY(add_from_file(keys, file, err));
    /* Nor must a deployment that comes from vLLM. */
    const char *vllm_key = getenv("VLLM_API_KEY");
    if (!keys->pointers.size && vllm_key && *vllm_key) add(keys, vllm_key);
    if (keys->pointers.failed) return pd_fail_no_memory(err);
    keys->list = (pd_text_list){(const char **)keys->pointers.data, keys->pointers.size / sizeof(const char *)};
    return PD_OK;
}

void pd_serve_keys_free(pd_serve_keys *keys) {
    pd_buf_free(&keys->pointers);
    pd_buf_free(&keys->file_text);
}
