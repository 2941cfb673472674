#include "server/metrics/metrics.h"

#include "base/math.h"

#include <stdio.h>

/* vLLM's buckets, so that both servers' series can be summed. */
static const double first_token_bounds[] = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
                                            1,     2.5,   5,    7.5,  10,   20,   40,   80,  160,  640, 2560};
static const double token_gap_bounds[] = {0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
                                          0.75, 1,     2.5,  5,     7.5, 10,   20,  40,  80};
static const double request_bounds[] = {0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,  20,
                                        30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680};
static const double length_bounds[] = {1,   2,   5,   10,  20,  50,  100, 200, 500, 1e3, 2e3,
                                       5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6, 2e6, 5e6, 1e7};

#define HISTOGRAM(array) ((pd_histogram){.bounds = (array), .n_bounds = PD_COUNT(array)})

pd_status pd_metrics_init(pd_metrics *metrics, const pd_metrics_config *config, pd_error *err) {
    *metrics = (pd_metrics){.config = *config, .first_token = HISTOGRAM(first_token_bounds)};
    metrics->inter_token = metrics->per_token = HISTOGRAM(token_gap_bounds);
    metrics->end_to_end = metrics->queue = metrics->prefill = metrics->decode = metrics->inference =
        HISTOGRAM(request_bounds);
    pd_histogram lengths = HISTOGRAM(length_bounds);
    while (lengths.n_bounds && length_bounds[lengths.n_bounds - 1] > config->max_model_len) lengths.n_bounds--;
    metrics->prompt_length = metrics->reply_length = lengths;
    pd_labels_add(&metrics->labels, "engine", "0");
    pd_labels_add(&metrics->labels, "model_name", config->model_name);
    return metrics->labels.failed ? pd_fail_no_memory(err) : PD_OK;
}

void pd_metrics_free(pd_metrics *metrics) { pd_buf_free(&metrics->labels); }

static double seconds(uint64_t from_ns, uint64_t to_ns) {
    return to_ns > from_ns ? (double)(to_ns - from_ns) / 1e9 : 0;
}

void pd_metrics_count_token(pd_metrics *metrics, pd_choice_progress *choice, uint64_t now_ns) {
    if (choice->n_tokens++) {
        pd_histogram_observe(&metrics->inter_token, seconds(choice->last_token_ns, now_ns));
    } else {
        pd_histogram_observe(&metrics->first_token, seconds(choice->arrival_ns, now_ns));
        choice->first_token_ns = now_ns;
    }
    choice->last_token_ns = now_ns;
    metrics->generation_tokens++;
}

void pd_metrics_count_finish(pd_metrics *metrics, const pd_choice_progress *choice, pd_outcome outcome,
                             uint64_t now_ns) {
    uint64_t prefilled_ns = choice->n_tokens ? choice->first_token_ns : now_ns;
    double decode = seconds(prefilled_ns, now_ns);
    metrics->outcomes[outcome]++;
    pd_histogram_observe(&metrics->end_to_end, seconds(choice->arrival_ns, now_ns));
    pd_histogram_observe(&metrics->queue, seconds(choice->arrival_ns, choice->started_ns));
    pd_histogram_observe(&metrics->prefill, seconds(choice->started_ns, prefilled_ns));
    pd_histogram_observe(&metrics->decode, decode);
    pd_histogram_observe(&metrics->inference, seconds(choice->started_ns, now_ns));
    if (choice->n_tokens > 1) pd_histogram_observe(&metrics->per_token, decode / (double)(choice->n_tokens - 1));
    pd_histogram_observe(&metrics->prompt_length, (double)choice->n_prompt_tokens);
    pd_histogram_observe(&metrics->reply_length, (double)choice->n_tokens);
}

static void expose_count(pd_exposition *page, const char *name, const char *help, uint64_t count) {
    pd_expose_value(page, name, help, (double)count);
}

static void write_speculation(pd_exposition *page, const pd_engine_stats *engine) {
    expose_count(page, "vllm:spec_decode_num_drafts_total", "Drafts that speculation verified.", engine->drafts);
    expose_count(page, "vllm:spec_decode_num_draft_tokens_total", "Tokens in those drafts.", engine->draft_tokens);
    expose_count(page, "vllm:spec_decode_num_accepted_tokens_total", "Drafted tokens that were accepted.",
                 engine->accepted_tokens);
    if (!engine->max_draft_tokens) return;
    pd_expose_family(page, "vllm:spec_decode_num_accepted_tokens_per_pos_total", "The same by place in the draft.");
    for (uint32_t i = 0; i < engine->max_draft_tokens; i++) {
        char label[32];
        snprintf(label, sizeof label, "position=\"%u\"", i);
        pd_expose_sample(page, label, (double)engine->accepted_at[i]);
    }
}

static void write_requests(pd_exposition *page, const pd_metrics *metrics, const pd_engine_stats *engine) {
    static const char *const outcomes[PD_N_OUTCOMES] = {"finished_reason=\"stop\"", "finished_reason=\"length\"",
                                                        "finished_reason=\"abort\"", "finished_reason=\"error\""};
    static const char *const refusals[PD_N_REFUSALS] = {"reason=\"invalid\"", "reason=\"key\"", "reason=\"overload\""};
    expose_count(page, "vllm:num_requests_running", "Requests that hold a slot in the batch.", engine->n_running);
    expose_count(page, "vllm:num_requests_waiting", "Requests that wait for a slot or for pages.", engine->n_waiting);
    expose_count(page, "vllm:num_preemptions_total", "Times that a request lost its pages.", engine->preemptions);
    expose_count(page, "vllm:prompt_tokens_total", "Prompt tokens, cached ones included.", metrics->prompt_tokens);
    expose_count(page, "vllm:generation_tokens_total", "Generated tokens.", metrics->generation_tokens);
    write_speculation(page, engine);
    pd_expose_family(page, "vllm:request_success_total", "Requests that have ended, by reason.");
    for (int i = 0; i < PD_N_OUTCOMES; i++) pd_expose_sample(page, outcomes[i], (double)metrics->outcomes[i]);
    pd_expose_family(page, "paged:refused_requests_total", "Requests and calls that were turned away, by reason.");
    for (int i = 0; i < PD_N_REFUSALS; i++) pd_expose_sample(page, refusals[i], (double)metrics->refusals[i]);
    expose_count(page, "paged:steps_total", "Steps run.", engine->steps);
    expose_count(page, "paged:computed_tokens_total", "Tokens that went through the model, recomputed ones included.",
                 engine->computed_tokens);
}

static void write_histograms(pd_exposition *page, const pd_metrics *metrics) {
    const struct {
        const char *name, *help;
        const pd_histogram *histogram;
    } all[] = {
        {"vllm:time_to_first_token_seconds", "From arrival to the first token.", &metrics->first_token},
        {"vllm:inter_token_latency_seconds", "From one token to the next.", &metrics->inter_token},
        {"vllm:request_time_per_output_token_seconds", "A request's mean gap between tokens.", &metrics->per_token},
        {"vllm:e2e_request_latency_seconds", "From arrival to the last token.", &metrics->end_to_end},
        {"vllm:request_queue_time_seconds", "From arrival to leaving the queue.", &metrics->queue},
        {"vllm:request_prefill_time_seconds", "From leaving the queue to the first token.", &metrics->prefill},
        {"vllm:request_decode_time_seconds", "From the first token to the last.", &metrics->decode},
        {"vllm:request_inference_time_seconds", "From leaving the queue to the last token.", &metrics->inference},
        {"vllm:request_prompt_tokens", "Prompt tokens of a request.", &metrics->prompt_length},
        {"vllm:request_generation_tokens", "Generated tokens of a request.", &metrics->reply_length},
    };
    for (size_t i = 0; i < PD_COUNT(all); i++) pd_expose_histogram(page, all[i].name, all[i].help, all[i].histogram);
}

static void write_pool(pd_exposition *page, const pd_metrics_config *config, const pd_engine_stats *engine) {
    char labels[160];
    snprintf(labels, sizeof labels,
             "block_size=\"%u\",num_gpu_blocks=\"%u\",enable_prefix_caching=\"%s\",cache_dtype=\"%.32s\"",
             engine->page_tokens, engine->n_pages, config->prefix_caching ? "True" : "False",
             config->kv_type_name ? config->kv_type_name : "auto");
    pd_expose_family(page, "vllm:cache_config_info", "The KV pool's layout, in the labels.");
    pd_expose_sample(page, labels, 1);
    pd_expose_value(page, "vllm:kv_cache_usage_perc", "The share of the pool's pages that requests hold, from 0 to 1.",
                    (double)engine->n_held_pages / PD_MAX(engine->n_pages, 1));
    expose_count(page, "vllm:prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache.",
                 engine->prefix_queries);
    expose_count(page, "vllm:prefix_cache_hits_total", "Prompt tokens found in any tier of the prefix cache.",
                 engine->prefix_hits);
    pd_expose_family(page, "paged:kv_pages", "Pages of the pool, by state.");
    pd_expose_sample(page, "state=\"free\"", engine->n_free_pages);
    pd_expose_sample(page, "state=\"held\"", engine->n_held_pages);
    pd_expose_sample(page, "state=\"cached\"", engine->n_cached_pages);
}

static void expose_tiers(pd_exposition *page, const char *name, const char *help, uint64_t host, uint64_t disk) {
    pd_expose_family(page, name, help);
    pd_expose_sample(page, "tier=\"host\"", (double)host);
    pd_expose_sample(page, "tier=\"disk\"", (double)disk);
}

static void write_tiers(pd_exposition *page, const pd_tier_stats *host, const pd_tier_stats *disk) {
    expose_tiers(page, "paged:kv_tier_enabled", "1 while the tier is in use.", host->enabled, disk->enabled);
    expose_tiers(page, "paged:kv_tier_capacity_bytes", "The most that the tier may hold.", host->capacity_bytes,
                 disk->capacity_bytes);
    expose_tiers(page, "paged:kv_tier_used_bytes", "What the tier holds.", host->used_bytes, disk->used_bytes);
    expose_tiers(page, "paged:kv_tier_saved_pages_total", "Pages written to the tier.", host->saved_pages,
                 disk->saved_pages);
    expose_tiers(page, "paged:kv_tier_restored_pages_total", "Pages brought back from the tier.", host->restored_pages,
                 disk->restored_pages);
    expose_tiers(page, "paged:kv_tier_skipped_pages_total", "Pages that were evicted before their turn to be written.",
                 host->skipped_pages, disk->skipped_pages);
    expose_tiers(page, "paged:kv_tier_failed_pages_total", "Entries that were damaged or gone when read.",
                 host->failed_pages, disk->failed_pages);
}

static void write_device(pd_exposition *page, const pd_stepper_stats *device) {
    const pd_attn_stats *plans = &device->plans;
    pd_expose_value(page, "paged:device_busy_seconds_total", "Time that the GPU spent in steps.",
                    seconds(0, device->busy_ns));
    pd_expose_value(page, "paged:device_idle_seconds_total", "Time that the GPU waited between consecutive steps.",
                    seconds(0, device->idle_ns));
    expose_count(page, "paged:plan_cache_plans", "Attention plans in memory.", plans->n_plans);
    expose_count(page, "paged:plan_cache_hits_total", "Attention plans found in memory.", plans->hits);
    expose_count(page, "paged:plan_cache_misses_total", "Attention plans that were built or loaded.", plans->misses);
    expose_count(page, "paged:plan_cache_loads_total", "Misses that a saved plan served.", plans->loads);
    pd_expose_value(page, "paged:plan_cache_build_seconds_total", "Time spent building attention plans.",
                    seconds(0, plans->build_ns));
}

static void write_sessions(pd_exposition *page, const pd_session_stats *s) {
    expose_count(page, "paged:attention_sessions", "Open attention sessions.", s->n_sessions);
    expose_count(page, "paged:attention_pages", "Pages that sessions hold.", s->n_pages);
    expose_count(page, "paged:attention_max_pages", "The most pages that sessions may hold.", s->max_pages);
    expose_count(page, "paged:attention_expired_sessions_total", "Sessions closed for being idle.",
                 s->expired_sessions);
    expose_count(page, "paged:attention_calls_total", "Attend requests that were answered.", s->calls);
    expose_count(page, "paged:attention_rounds_total", "Batches that those requests ran in.", s->rounds);
    expose_count(page, "paged:attention_keys_total", "Tokens appended to a session's layer.", s->keys);
    expose_count(page, "paged:attention_queries_total", "Tokens that attended to a session's layer.", s->queries);
    expose_count(page, "paged:attention_copied_pages_total", "Shared pages copied on write.", s->copied_pages);
    expose_count(page, "paged:attention_refused_calls_total", "Attend requests that found the pool full.",
                 s->refused_calls);
    expose_count(page, "paged:attention_stateless_calls_total", "Sdpa calls that were answered.", s->stateless_calls);
}

void pd_metrics_write(const pd_metrics *metrics, const pd_engine_stats *engine, pd_buf *out) {
    pd_exposition page = {.out = out, .labels = metrics->labels.data};
    write_requests(&page, metrics, engine);
    write_pool(&page, &metrics->config, engine);
    write_tiers(&page, &engine->host, &engine->disk);
    write_device(&page, &engine->device);
    write_sessions(&page, &engine->sessions);
    write_histograms(&page, metrics);
    /* The Gateway API's model-server protocol asks for it. */
    pd_expose_family(&page, "vllm:lora_requests_info", "LoRA adapters, in the labels: there are none.");
    pd_expose_sample(&page, "max_lora=\"0\",running_lora_adapters=\"\",waiting_lora_adapters=\"\"", 1);
    pd_expose_family(&page, "paged:build_info", "The server's version, in a label.");
    pd_expose_sample(&page, "version=\"" PD_VERSION "\"", 1);
}
