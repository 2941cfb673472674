/* What --speculative-config says. */
#ifndef PD_ENGINE_SPECULATION_CONFIG_H
#define PD_ENGINE_SPECULATION_CONFIG_H

#include "base/status.h"
#include "engine/drafter.h"

typedef struct {
    uint32_t n_tokens;             /* the most in a draft, up to PD_MAX_DRAFT_TOKENS; 0 for no speculation */
    uint32_t max_seqs;             /* a step with more has no drafts */
    pd_drafter *drafter;           /* borrowed; NULL for n-grams */
    uint32_t min_match, max_match; /* of n-grams */
} pd_speculation_config;

/* From a JSON object with vLLM's keys. Any other key is refused by name. */
pd_status pd_speculation_config_parse(const char *json, pd_speculation_config *out, pd_error *err);

#endif
