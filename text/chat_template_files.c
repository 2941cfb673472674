#include "text/chat_template_files.h"

#include "base/file.h"
#include "base/json_reader.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TEMPLATE_SIZE = 4 << 20, MAX_CONFIG_SIZE = 64 << 20 };

typedef struct {
    char text[PATH_MAX + NAME_MAX];
} file_path;

static file_path path_in(const char *dir, const char *name) {
    file_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", dir, name);
    return path;
}

static void found_in(pd_template_file *file, const char *origin) {
    file->is_present = true;
    snprintf(file->origin, sizeof file->origin, "%.*s", (int)sizeof file->origin - 1, origin);
}

static pd_status set_text(pd_template_file *file, pd_str text, const char *origin, pd_error *err) {
    pd_buf_truncate(&file->text, 0);
    pd_buf_append(&file->text, text.data, text.size);
    found_in(file, origin);
    return file->text.failed ? pd_fail_no_memory(err) : PD_OK;
}

/* Neither this nor read_json takes a missing file for a failure. */
static pd_status read_template(const char *path, pd_template_file *file, pd_error *err) {
    pd_status status = pd_file_read(path, MAX_TEMPLATE_SIZE, &file->text, err);
    if (status == PD_OK) found_in(file, path);
    return status == PD_NOT_FOUND ? PD_OK : status;
}

static pd_status read_json(const char *path, json_t **out, pd_error *err) {
    pd_buf text = {0};
    json_error_t problem;
    pd_status status = pd_file_read(path, MAX_CONFIG_SIZE, &text, err);
    /* The usual model_max_length does not fit an integer. */
    if (status == PD_OK &&
        (status = pd_json_read(pd_buf_str(&text), JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, out, &problem)) != PD_OK)
        pd_error_set(err, status, "%s: line %d: %s", path, problem.line, problem.text);
    pd_buf_free(&text);
    return status == PD_NOT_FOUND ? PD_OK : status;
}

static pd_status take_templates(const json_t *config, const char *path, pd_template_files *files, pd_error *err) {
    const json_t *entry = json_object_get(config, "chat_template");
    if (!entry || json_is_null(entry)) return PD_OK;
    if (json_is_string(entry)) return set_text(&files->standard, pd_json_text(entry), path, err);
    for (size_t i = 0; i < json_array_size(entry); i++) {
        const json_t *named = json_array_get(entry, i), *text = json_object_get(named, "template");
        pd_str name = pd_json_text(json_object_get(named, "name"));
        if (!json_is_string(text)) continue;
        if (pd_str_is(name, "default")) PD_TRY(set_text(&files->standard, pd_json_text(text), path, err));
        if (pd_str_is(name, "tool_use")) PD_TRY(set_text(&files->for_tools, pd_json_text(text), path, err));
    }
    if (files->standard.is_present) return PD_OK;
    return pd_fail(err, PD_INVALID, "%s: chat_template is neither a string nor a list with a template named default",
                   path);
}

static bool ends_with(const char *text, const char *suffix) {
    size_t size = strlen(text), suffix_size = strlen(suffix);
    return size >= suffix_size && strcmp(text + size - suffix_size, suffix) == 0;
}

/* A token is a string, or an object that has it as its content. */
static pd_status take_tokens(json_t *config, json_t *tokens, pd_error *err) {
    const char *name;
    json_t *token;
    json_object_foreach(config, name, token) {
        json_t *text = json_is_object(token) ? json_object_get(token, "content") : token;
        if (ends_with(name, "_token") && json_is_string(text) && json_object_set(tokens, name, text))
            return pd_fail_no_memory(err);
    }
    return PD_OK;
}

/* As in transformers, special_tokens_map.json has the last word only beside a config of the older kind, which has no
 * added_tokens_decoder. */
static pd_status read_tokens(const char *dir, json_t *config, pd_template_files *files, pd_error *err) {
    if (!(files->special_tokens = json_object())) return pd_fail_no_memory(err);
    PD_TRY(take_tokens(config, files->special_tokens, err));
    PD_TRY(take_tokens(json_object_get(config, "extra_special_tokens"), files->special_tokens, err));
    PD_TRY(take_tokens(json_object_get(config, "model_specific_special_tokens"), files->special_tokens, err));
    if (json_object_get(config, "added_tokens_decoder")) return PD_OK;
    json_t *map = NULL;
    pd_status status = read_json(path_in(dir, "special_tokens_map.json").text, &map, err);
    if (status == PD_OK) status = take_tokens(map, files->special_tokens, err);
    json_decref(map);
    return status;
}

static pd_status read_model_templates(const char *dir, const json_t *config, pd_template_files *files, pd_error *err) {
    PD_TRY(read_template(path_in(dir, "chat_template.jinja").text, &files->standard, err));
    if (files->standard.is_present)
        return read_template(path_in(dir, "additional_chat_templates/tool_use.jinja").text, &files->for_tools, err);
    PD_TRY(take_templates(config, path_in(dir, "tokenizer_config.json").text, files, err));
    if (files->standard.is_present) return PD_OK;
    file_path path = path_in(dir, "chat_template.json");
    json_t *json = NULL;
    pd_status status = read_json(path.text, &json, err);
    if (status == PD_OK) status = take_templates(json, path.text, files, err);
    json_decref(json);
    return status;
}

static pd_status read_override(const char *override, pd_template_file *file, pd_error *err) {
    if (access(override, F_OK) == 0) return read_template(override, file, err);
    if (strpbrk(override, "{}\n")) return set_text(file, pd_str_of(override), "the given chat template", err);
    return pd_fail(err, PD_INVALID, "%s: no such chat template file", override);
}

pd_status pd_template_files_read(const char *model_dir, const char *override, pd_template_files *files, pd_error *err) {
    if (override) PD_TRY(read_override(override, &files->standard, err));
    if (model_dir) {
        json_t *config = NULL;
        pd_status status = read_json(path_in(model_dir, "tokenizer_config.json").text, &config, err);
        if (status == PD_OK) status = read_tokens(model_dir, config, files, err);
        if (status == PD_OK && !override) status = read_model_templates(model_dir, config, files, err);
        json_decref(config);
        PD_TRY(status);
    }
    return files->standard.is_present ? PD_OK : pd_fail(err, PD_NOT_FOUND, "the model has no chat template");
}

void pd_template_files_free(pd_template_files *files) {
    pd_buf_free(&files->standard.text);
    pd_buf_free(&files->for_tools.text);
    json_decref(files->special_tokens);
}
