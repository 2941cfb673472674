#include "server/openai/unhonoured.h"

#include "base/json_reader.h"
#include "base/log.h"
#include "base/math.h"
#include "base/random.h"

#include <stdatomic.h>
#include <string.h>

enum { MAX_LOGGED_NAMES = 256, MAX_NAME_LIST_BYTES = 400 };

/* They describe the request, or hint at how to serve it. No reply depends on them. */
static const char *const harmless[] = {
    "guided_decoding_backend",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "session_id",
    "spaces_between_special_tokens",
    "store",
    "stream_interval",
    "user",
};

/* Clients often send every field with its default, so the value that asks for nothing passes. */
static const struct refusal {
    const char *name;
    const char *neutral; /* JSON; NULL if only null is */
} refused[] = {
    {"allowed_token_ids", NULL},
    {"audio", NULL},
    {"bad_words", "[]"},
    {"best_of", "1"},
    {"chat_template", "\"\""},
    {"early_stopping", "false"},
    {"function_call", "\"none\""},
    {"functions", "[]"},
    {"guided_grammar", NULL},
    {"guided_whitespace_pattern", NULL},
    {"kv_transfer_params", "{}"},
    {"length_penalty", "1"},
    {"logits_processors", "[]"},
    {"logprob_token_ids", "[]"},
    {"mm_processor_kwargs", "{}"},
    {"modalities", "[\"text\"]"},
    {"prompt_embeds", NULL},
    {"repetition_detection", NULL},
    {"return_prompt_text", "false"},
    {"structural_tag", NULL},
    {"suffix", "\"\""},
    {"thinking_token_budget", "-1"},
    {"truncation_side", "\"left\""},
    {"use_beam_search", "false"},
    {"verbosity", "\"medium\""},
    {"vllm_xargs", "{}"},
    {"web_search_options", NULL},
};

static const struct refusal *find_refusal(const char *name) {
    for (size_t i = 0; i < PD_COUNT(refused); i++)
        if (strcmp(name, refused[i].name) == 0) return &refused[i];
    return NULL;
}

bool pd_oai_is_refused_field(const char *name) { return find_refusal(name) != NULL; }

static pd_status check_neutral(const char *name, const json_t *value, const char *neutral_text, pd_error *err) {
    if (!neutral_text) return pd_fail(err, PD_UNSUPPORTED, "%s is not supported", name);
    json_t *neutral;
    if (pd_json_read(pd_str_of(neutral_text), JSON_DECODE_ANY, &neutral, NULL) != PD_OK) return pd_fail_no_memory(err);
    bool is_neutral = json_is_number(value) && json_is_number(neutral)
                          ? json_number_value(value) == json_number_value(neutral)
                          : json_equal(value, neutral);
    json_decref(neutral);
    return is_neutral ? PD_OK : pd_fail(err, PD_UNSUPPORTED, "%s is not supported, except as %s", name, neutral_text);
}

/* A client repeats its fields in every request, and must not be able to fill the log. The set belongs to the process,
 * as the log does. */
static bool is_first_sight(const char *name) {
    static _Atomic uint64_t seen[MAX_LOGGED_NAMES];
    uint64_t hash = 0;
    for (; *name; name++) hash = pd_random_at(hash, (uint8_t)*name);
    hash |= 1;
    if (atomic_load(&seen[MAX_LOGGED_NAMES - 1])) return false;
    for (size_t i = 0; i < MAX_LOGGED_NAMES; i++) {
        uint64_t found = atomic_load(&seen[i]);
        if (!found && atomic_compare_exchange_strong(&seen[i], &found, hash)) return true;
        if (found == hash) return false;
    }
    return false;
}

pd_status pd_oai_check_unhonoured(const char *name, const json_t *value, pd_buf *unknown, pd_error *err) {
    for (size_t i = 0; i < PD_COUNT(harmless); i++)
        if (strcmp(name, harmless[i]) == 0) return PD_OK;
    const struct refusal *refusal = find_refusal(name);
    if (refusal) return check_neutral(name, value, refusal->neutral, err);
    if (unknown->size < MAX_NAME_LIST_BYTES && is_first_sight(name))
        pd_buf_printf(unknown, "%s\"%.*s\"", unknown->size ? ", " : "", PD_QUOTED(pd_str_of(name)));
    return PD_OK;
}

void pd_oai_log_unknown(pd_buf *unknown) {
    if (unknown->size) pd_log_warning("ignoring unknown request fields, now and from here on: %s", unknown->data);
    pd_buf_free(unknown);
}
