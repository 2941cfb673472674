#include "base/file.h"
#include "base/json_reader.h"
#include "base/math.h"
#include "base/utf8.h"
#include "text/tokenizer/config.h"
#include "text/tokenizer/parts.h"
#include "text/tokenizer/scanner.h"

#include <stdlib.h>

enum { MAX_FILE_BYTES = 512 << 20 };

/* On failure the message names the file. */
static pd_status read_file(const char *folder, const char *name, pd_buf *out, pd_error *err) {
    pd_buf path = {0};
    pd_buf_printf(&path, "%s/%s", folder, name);
    pd_status status = path.failed ? pd_fail_no_memory(err) : pd_file_read(path.data, MAX_FILE_BYTES, out, err);
    pd_buf_free(&path);
    return status;
}

static pd_status blame_file(const char *folder, const char *name, pd_status status, pd_error *err) {
    if (status != PD_OK) pd_error_prefix(err, "%s/%s", folder, name);
    return status;
}

static pd_status parse_object(pd_str text, size_t flags, json_t **out, pd_error *err) {
    json_error_t error;
    if (pd_json_read(text, flags | JSON_ALLOW_NUL, out, &error) == PD_NO_MEMORY) return pd_fail_no_memory(err);
    if (!*out) return pd_fail(err, PD_INVALID, "not valid JSON: %s", error.text);
    return json_is_object(*out) ? PD_OK : pd_fail(err, PD_INVALID, "not a JSON object");
}

/* tokenizer.json, with the two huge values taken out. */
typedef struct {
    pd_str vocabulary, merges;
    pd_buf rest;
    const char *copied; /* the file is in `rest` up to here */
} divided_file;

static bool key_is(pd_scanner *scanner, divided_file *file, const char *const *wanted, size_t n_wanted, size_t *which) {
    pd_buf key = {0};
    pd_scan_string(scanner, &key);
    pd_scan_expect(scanner, ':');
    for (*which = 0; *which < n_wanted && !pd_str_is(pd_buf_str(&key), wanted[*which]);) ++*which;
    file->rest.failed |= key.failed;
    pd_buf_free(&key);
    return *which < n_wanted;
}

static void divide_model(pd_scanner *scanner, divided_file *file) {
    static const char *const keys[] = {"vocab", "merges"};
    pd_str *values[] = {&file->vocabulary, &file->merges};
    for (size_t i = 0, which; pd_scan_has_item(scanner, i, '}'); i++) {
        bool huge = key_is(scanner, file, keys, PD_COUNT(keys), &which);
        pd_str value = pd_scan_skip(scanner);
        if (!huge) continue;
        *values[which] = value;
        pd_buf_append(&file->rest, file->copied, (size_t)(value.data - file->copied));
        pd_buf_puts(&file->rest, "null");
        file->copied = value.data + value.size;
    }
}

static pd_status divide(pd_str text, divided_file *file, pd_error *err) {
    static const char *const model_key = "model";
    size_t valid_size = pd_utf8_valid_prefix(text);
    if (valid_size < text.size) return pd_fail(err, PD_INVALID, "not valid UTF-8 at byte %zu", valid_size);

    *file = (divided_file){.vocabulary = {"", 0}, .merges = {"", 0}, .copied = text.data};
    pd_scanner scanner = pd_scanner_of(text);
    pd_scan_expect(&scanner, '{');
    for (size_t i = 0, which; pd_scan_has_item(&scanner, i, '}'); i++) {
        if (key_is(&scanner, file, &model_key, 1, &which) && pd_scan_accept(&scanner, '{'))
            divide_model(&scanner, file);
        else
            pd_scan_skip(&scanner);
    }
    if (scanner.failed && scanner.at == scanner.end) return pd_fail(err, PD_INVALID, "not valid JSON: it ends early");
    if (scanner.failed) return pd_fail(err, PD_INVALID, "not valid JSON at byte %td", scanner.at - text.data);
    pd_buf_append(&file->rest, file->copied, (size_t)(scanner.end - file->copied));
    return file->rest.failed ? pd_fail_no_memory(err) : PD_OK;
}

static pd_status load_added_tokens(pd_tokenizer *t, pd_error *err) {
    const json_t *list = json_object_get(t->description, "added_tokens");
    if (!pd_field_unset(list) && !json_is_array(list)) return pd_fail(err, PD_INVALID, "not a list");
    for (size_t i = 0; i < json_array_size(list); i++) {
        pd_added_token token;
        PD_TRY(pd_added_token_read(json_array_get(list, i), &token, err));
        PD_TRY(pd_added_put(&t->added, t->bpe, token, err));
    }
    return PD_OK;
}

static pd_status load_parts(pd_tokenizer *t, const divided_file *file, pd_error *err) {
    PD_TRY(parse_object(pd_buf_str(&file->rest), 0, &t->description, err));
    const json_t *model = json_object_get(t->description, "model");
    if (!json_is_object(model)) return pd_fail(err, PD_INVALID, "\"model\" must be an object");
    pd_status status = pd_bpe_load(model, file->vocabulary, file->merges, &t->bpe, err);
    if (status != PD_OK) {
        pd_error_prefix(err, "model");
        return status;
    }
    PD_TRY(pd_normalizer_load(t->description, &t->normalizer, err));
    PD_TRY(pd_pretokenizer_load(t->description, &t->pretokenizer, err));
    PD_TRY(pd_decoder_load(t->description, &t->decoder, err));
    status = load_added_tokens(t, err);
    if (status != PD_OK) pd_error_prefix(err, "added_tokens");
    return status;
}

static pd_status load_description(pd_tokenizer *t, const char *folder, pd_error *err) {
    pd_buf text = {0};
    divided_file file = {0};
    pd_status status = read_file(folder, "tokenizer.json", &text, err);
    if (status == PD_OK) {
        status = divide(pd_buf_str(&text), &file, err);
        if (status == PD_OK) status = load_parts(t, &file, err);
        blame_file(folder, "tokenizer.json", status, err);
    }
    pd_buf_free(&file.rest);
    pd_buf_free(&text);
    return status;
}

static pd_status load_optional(const char *folder, const char *name, json_t **out, pd_error *err) {
    pd_buf text = {0};
    pd_status status = read_file(folder, name, &text, err);
    /* The default model_max_length is beyond 64 bits. */
    if (status == PD_OK)
        status = blame_file(folder, name, parse_object(pd_buf_str(&text), JSON_DECODE_INT_AS_REAL, out, err), err);
    pd_buf_free(&text);
    return status == PD_NOT_FOUND ? PD_OK : status;
}

static pd_status load_config(pd_tokenizer *t, const char *folder, pd_error *err) {
    PD_TRY(load_optional(folder, "tokenizer_config.json", &t->config, err));
    if (!json_object_get(t->config, "added_tokens_decoder")) /* which replaced the older file */
        PD_TRY(load_optional(folder, "special_tokens_map.json", &t->special_tokens_map, err));
    return blame_file(folder, "tokenizer_config.json", pd_tokenizer_configure(t, err), err);
}

static pd_status list_entries(pd_tokenizer *t, pd_error *err) {
    const pd_string_map *vocabulary = &t->bpe->vocabulary;
    t->size = PD_MAX(t->bpe->id_bound, (uint32_t)t->added.id_bound);
    t->entries = calloc(t->size, sizeof *t->entries);
    if (!t->entries) return pd_fail_no_memory(err);
    for (size_t i = 0; i < vocabulary->n_slots; i++) {
        const pd_string_slot *slot = &vocabulary->slots[i];
        if (!slot->hash) continue;
        pd_token_entry *entry = &t->entries[slot->id];
        if (entry->spelling.data) return pd_fail(err, PD_INVALID, "model: vocab: two tokens have the id %d", slot->id);
        entry->spelling = pd_string_map_key(vocabulary, slot);
    }
    for (size_t i = 0; i < pd_added_count(&t->added); i++) {
        const pd_added_token *token = pd_added_at(&t->added, i);
        t->entries[token->id] = (pd_token_entry){.spelling = token->text, .special = token->special};
    }
    return PD_OK;
}

static pd_status decode_entries(pd_tokenizer *t, pd_error *err) {
    pd_rewrite_memory memory = {0};
    pd_status status = PD_OK;
    for (uint32_t id = 0; id < t->size && status == PD_OK; id++) {
        pd_token_entry *entry = &t->entries[id];
        if (!entry->spelling.data) continue;
        entry->bytes_offset = (uint32_t)t->token_bytes.size;
        status = pd_decoder_apply(&t->decoder, &memory, entry->spelling, &t->token_bytes, &entry->is_byte, err);
        entry->bytes_size = (uint32_t)t->token_bytes.size - entry->bytes_offset;
        if (t->token_bytes.size > MAX_FILE_BYTES) status = pd_fail(err, PD_INVALID, "the decoded tokens are too long");
    }
    pd_rewrite_memory_free(&memory);
    return status;
}

/* What has to wait until all the tokens are known. */
static pd_status finish(pd_tokenizer *t, pd_error *err) {
    PD_TRY(pd_added_finish(&t->added, t->normalizer, err));
    PD_TRY(list_entries(t, err));
    PD_TRY(decode_entries(t, err));
    return pd_post_processor_load(t->description, t->size, &t->post_processor, err);
}

pd_status pd_tokenizer_load(const char *folder, pd_tokenizer **out, pd_error *err) {
    pd_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    if (!tokenizer) return pd_fail_no_memory(err);
    pd_status status = load_description(tokenizer, folder, err);
    if (status == PD_OK) status = load_config(tokenizer, folder, err);
    if (status == PD_OK) status = blame_file(folder, "tokenizer.json", finish(tokenizer, err), err);
    if (status == PD_OK)
        *out = tokenizer;
    else
        pd_tokenizer_free(tokenizer);
    return status;
}

void pd_tokenizer_free(pd_tokenizer *tokenizer) {
    if (!tokenizer) return;
    pd_added_free(&tokenizer->added);
    pd_normalizer_free(tokenizer->normalizer);
    pd_pretokenizer_free(tokenizer->pretokenizer);
    pd_bpe_free(tokenizer->bpe);
    pd_post_processor_free(&tokenizer->post_processor);
    pd_decoder_free(&tokenizer->decoder);
    free(tokenizer->entries);
    pd_buf_free(&tokenizer->token_bytes);
    json_decref(tokenizer->description);
    json_decref(tokenizer->config);
    json_decref(tokenizer->special_tokens_map);
    free(tokenizer);
}
