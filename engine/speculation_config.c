#include "engine/speculation_config.h"

#include "base/json_reader.h"
#include "base/math.h"
#include "model/step.h"

#include <string.h>

enum { DEFAULT_MIN_MATCH = 2, DEFAULT_MAX_MATCH = 8, LONGEST_MATCH = 64, DEFAULT_MAX_SEQS = 32 };

static pd_status check_method(const json_t *method, pd_error *err) {
    if (!json_is_string(method)) return pd_fail(err, PD_INVALID, "'method' is needed, and must be \"ngram\"");
    if (strcmp(json_string_value(method), "ngram") == 0) return PD_OK;
    return pd_fail(err, PD_UNSUPPORTED, "the method '%s' is not supported, only 'ngram'", json_string_value(method));
}

static pd_status read_count(const char *key, const json_t *value, pd_speculation_config *config, pd_error *err) {
    const struct {
        const char *key;
        uint32_t *field, most;
    } counts[] = {
        {"num_speculative_tokens", &config->n_tokens, PD_MAX_DRAFT_TOKENS},
        {"prompt_lookup_min", &config->min_match, LONGEST_MATCH},
        {"prompt_lookup_max", &config->max_match, LONGEST_MATCH},
        {"disable_by_batch_size", &config->max_seqs, INT32_MAX},
    };
    for (size_t i = 0; i < PD_COUNT(counts); i++) {
        if (strcmp(key, counts[i].key) != 0) continue;
        if (json_is_null(value)) return PD_OK;
        if (json_integer_value(value) < 1 || json_integer_value(value) > counts[i].most)
            return pd_fail(err, PD_INVALID, "'%s' must be a whole number from 1 to %u", key, counts[i].most);
        *counts[i].field = (uint32_t)json_integer_value(value);
        return PD_OK;
    }
    return pd_fail(err, PD_UNSUPPORTED, "the key '%s' is not supported", key);
}

static pd_status read_object(json_t *object, pd_speculation_config *out, pd_error *err) {
    if (!json_is_object(object)) return pd_fail(err, PD_INVALID, "it must be a JSON object");
    PD_TRY(check_method(json_object_get(object, "method"), err));
    pd_speculation_config config = {.max_seqs = DEFAULT_MAX_SEQS};
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        if (strcmp(key, "method") != 0) PD_TRY(read_count(key, value, &config, err));
    }
    if (!config.n_tokens) return pd_fail(err, PD_INVALID, "'num_speculative_tokens' is needed");
    if (!config.max_match) config.max_match = PD_MAX(config.min_match, DEFAULT_MAX_MATCH);
    if (!config.min_match) config.min_match = PD_MIN(config.max_match, DEFAULT_MIN_MATCH);
    if (config.min_match > config.max_match)
        return pd_fail(err, PD_INVALID, "'prompt_lookup_min' (%u) is more than 'prompt_lookup_max' (%u)",
                       config.min_match, config.max_match);
    *out = config;
    return PD_OK;
}

pd_status pd_speculation_config_parse(const char *json, pd_speculation_config *out, pd_error *err) {
    json_t *root;
    json_error_t cause;
    pd_status status = pd_json_read(pd_str_of(json), JSON_REJECT_DUPLICATES | JSON_DECODE_ANY, &root, &cause);
    if (status != PD_OK) return pd_fail(err, status, "cannot read it as JSON: %s", cause.text);
    status = read_object(root, out, err);
    json_decref(root);
    return status;
}
