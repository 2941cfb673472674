#include "model/generation_defaults.h"

#include "base/math.h"
#include "model/settings.h"

#include <string.h>

void pd_generation_defaults_add_eos(pd_generation_defaults *defaults, int32_t token) {
    for (uint32_t i = 0; i < defaults->n_eos_tokens; i++)
        if (defaults->eos_tokens[i] == token) return;
    if (defaults->n_eos_tokens < PD_MAX_EOS_TOKENS) defaults->eos_tokens[defaults->n_eos_tokens++] = token;
}

static void read_eos(pd_settings file, uint32_t vocab_size, pd_generation_defaults *out) {
    const json_t *ids = pd_setting(file, "eos_token_id");
    if (!ids) ids = pd_setting(pd_setting_object(file, "text_config"), "eos_token_id");
    size_t n_ids = json_is_array(ids) ? json_array_size(ids) : ids != NULL;
    if (n_ids > PD_MAX_EOS_TOKENS)
        pd_settings_fail(file, PD_UNSUPPORTED, "eos_token_id lists more than %d tokens", PD_MAX_EOS_TOKENS);
    for (size_t i = 0; i < n_ids; i++) {
        const json_t *id = json_is_array(ids) ? json_array_get(ids, i) : ids;
        double token = json_number_value(id);
        if (!json_is_number(id))
            pd_settings_fail(file, PD_INVALID, "eos_token_id must be a token id or a list of them");
        else if (token >= 0 && token < vocab_size) /* any other can never be sampled */
            pd_generation_defaults_add_eos(out, (int32_t)token);
    }
}

static void read_sampling(pd_settings file, pd_generation_defaults *out) {
    out->temperature = (float)pd_setting_number(file, "temperature", out->temperature, 0, 1e6);
    out->top_p = (float)pd_setting_number(file, "top_p", out->top_p, 1e-9, 1);
    out->min_p = (float)pd_setting_number(file, "min_p", out->min_p, 0, 1);
    out->repetition_penalty = (float)pd_setting_number(file, "repetition_penalty", out->repetition_penalty, 1e-6, 1e6);
    double top_k = pd_setting_number(file, "top_k", out->top_k, -1, INT32_MAX);
    out->top_k = top_k < 0 ? 0 : (uint32_t)top_k;
    out->max_new_tokens = pd_setting_count(file, "max_new_tokens", out->max_new_tokens, 0, INT32_MAX);
}

static pd_status read_file(const char *folder, const char *name, uint32_t vocab_size, bool only_eos,
                           pd_generation_defaults *out, pd_error *err) {
    json_t *root = NULL;
    pd_status status = pd_settings_load(folder, name, &root, err);
    if (status != PD_OK) return status == PD_NOT_FOUND ? PD_OK : status;
    pd_error cause = {0};
    read_eos((pd_settings){root, &cause}, vocab_size, out);
    if (!only_eos) read_sampling((pd_settings){root, &cause}, out);
    json_decref(root);
    return cause.status == PD_OK ? PD_OK : pd_fail(err, cause.status, "%s/%s: %s", folder, name, cause.message);
}

pd_status pd_generation_defaults_read(const char *folder, uint32_t vocab_size, bool only_eos,
                                      pd_generation_defaults *out, pd_error *err) {
    *out = (pd_generation_defaults){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    PD_TRY(read_file(folder, "generation_config.json", vocab_size, only_eos, out, err));
    return out->n_eos_tokens ? PD_OK : read_file(folder, "config.json", vocab_size, true, out, err);
}

pd_status pd_generation_defaults_override(pd_generation_defaults *defaults, json_t *values, pd_error *err) {
    static const char *const keys[] = {"temperature",        "top_p", "min_p",
                                       "repetition_penalty", "top_k", "max_new_tokens"};
    for (void *at = json_object_iter(values); at; at = json_object_iter_next(values, at)) {
        size_t i = 0;
        while (i < PD_COUNT(keys) && strcmp(keys[i], json_object_iter_key(at)) != 0) i++;
        if (i == PD_COUNT(keys)) return pd_fail(err, PD_UNSUPPORTED, "%s is not supported", json_object_iter_key(at));
    }
    pd_error cause = {0};
    read_sampling((pd_settings){values, &cause}, defaults);
    return cause.status == PD_OK ? PD_OK : pd_fail(err, cause.status, "%s", cause.message);
}
