/* What /metrics reports: the request figures gathered here, on the loop's thread, and a snapshot of the engine. As in
 * vLLM, each choice of a request counts as a request. */
#ifndef PD_SERVER_METRICS_METRICS_H
#define PD_SERVER_METRICS_METRICS_H

#include "engine/stats.h"
#include "server/metrics/exposition.h"

typedef enum { PD_OUTCOME_STOP, PD_OUTCOME_LENGTH, PD_OUTCOME_ABORT, PD_OUTCOME_ERROR, PD_N_OUTCOMES } pd_outcome;
typedef enum { PD_REFUSAL_INVALID, PD_REFUSAL_KEY, PD_REFUSAL_OVERLOAD, PD_N_REFUSALS } pd_refusal;

/* The strings are borrowed. */
typedef struct {
    const char *model_name;
    uint32_t max_model_len;
    bool prefix_caching;
    const char *kv_type_name; /* NULL for "auto" */
} pd_metrics_config;

typedef struct pd_metrics {
    pd_metrics_config config;
    pd_buf labels;
    uint64_t prompt_tokens, generation_tokens;
    uint64_t outcomes[PD_N_OUTCOMES], refusals[PD_N_REFUSALS];
    pd_histogram first_token, inter_token, per_token, end_to_end, queue, prefill, decode, inference;
    pd_histogram prompt_length, reply_length;
} pd_metrics;

/* Times are by pd_now_ns. The caller fills in the first line, pd_metrics_count_token the second. */
typedef struct {
    uint64_t arrival_ns, started_ns, n_prompt_tokens;
    uint64_t first_token_ns, last_token_ns, n_tokens;
} pd_choice_progress;

/* Free it also after a failure. */
pd_status pd_metrics_init(pd_metrics *metrics, const pd_metrics_config *config, pd_error *err);
void pd_metrics_free(pd_metrics *metrics);

void pd_metrics_count_token(pd_metrics *metrics, pd_choice_progress *choice, uint64_t now_ns);
/* For a choice that ran to its end. Others are only added to `outcomes`. */
void pd_metrics_count_finish(pd_metrics *metrics, const pd_choice_progress *choice, pd_outcome outcome,
                             uint64_t now_ns);

void pd_metrics_write(const pd_metrics *metrics, const pd_engine_stats *engine, pd_buf *out);

#endif
