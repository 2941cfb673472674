#include "model/sizing.h"

#include "base/log.h"
#include "base/math.h"

#include <inttypes.h>

#define GIB ((double)(1 << 30))
#define DEFAULT_MEMORY_FRACTION 0.9
#define GPU_RESERVE_BYTES (0.5 * GIB) /* for graphs, and for kernels that libraries load later */
#define CPU_POOL_BYTES (4 * GIB)

enum {
    DEFAULT_SEQS = 256,
    GPU_STEP_TOKENS = 8192,
    CPU_STEP_TOKENS = 512,
    SCORED_ROWS = 256,             /* logit rows in a step, however few the sequences: prompt logprobs use them */
    MAX_DEFAULT_TOKENS = 16 << 20, /* a tiny model would otherwise get more pages than are worth accounting for */
};

pd_status pd_size_steps(const pd_model_config *config, const pd_model_options *options, pd_device_kind device,
                        pd_step_limits *out, pd_error *err) {
    if (options->max_seq_tokens > config->max_positions)
        return pd_fail(err, PD_INVALID, "--max-model-len %u is more than the model's context of %u tokens",
                       options->max_seq_tokens, config->max_positions);
    uint32_t max_tokens = options->max_step_tokens, max_seqs = options->max_seqs;
    if (!max_tokens) max_tokens = PD_MAX(max_seqs, device == PD_DEVICE_CPU ? CPU_STEP_TOKENS : GPU_STEP_TOKENS);
    if (max_seqs > max_tokens)
        return pd_fail(err, PD_INVALID, "--max-num-seqs %u is more than --max-num-batched-tokens %u", max_seqs,
                       max_tokens);
    if (!max_seqs && max_tokens < DEFAULT_SEQS)
        pd_log_info("--max-num-seqs shrank from %d to %u to fit --max-num-batched-tokens", DEFAULT_SEQS, max_tokens);
    if (!max_seqs) max_seqs = PD_MIN(DEFAULT_SEQS, max_tokens);
    *out = (pd_step_limits){
        .max_seqs = max_seqs,
        .max_tokens = max_tokens,
        .max_logit_rows = PD_MAX(max_seqs, PD_MIN(SCORED_ROWS, max_tokens)),
        .max_seq_tokens = options->max_seq_tokens ? options->max_seq_tokens : config->max_positions,
        .vocab_size = config->vocab_size,
    };
    return PD_OK;
}

pd_status pd_size_pool(const pd_kv_layout *layout, const pd_model_options *options, pd_device_kind device,
                       pd_memory_use memory, uint64_t *n_pages, pd_error *err) {
    if (options->pool_tokens) {
        *n_pages = PD_DIV_UP(options->pool_tokens, layout->page_tokens) * layout->n_groups + 1;
        return PD_OK;
    }
    double total = (double)memory.total_bytes, available = (double)memory.free_bytes, used = (double)memory.used_bytes;
    double fraction = options->memory_fraction > 0 ? options->memory_fraction : DEFAULT_MEMORY_FRACTION;
    double bytes = device == PD_DEVICE_CPU ? PD_MIN(CPU_POOL_BYTES, available / 2)
                                           : PD_MIN(total * fraction - used, available) - GPU_RESERVE_BYTES;
    uint64_t most = (uint64_t)MAX_DEFAULT_TOKENS / layout->page_tokens * layout->n_groups + 1;
    *n_pages = bytes > 0 ? PD_MIN((uint64_t)bytes / layout->page_bytes, most) : 0;
    if (*n_pages > layout->n_groups) return PD_OK;
    if (device == PD_DEVICE_CPU)
        return pd_fail(err, PD_NO_MEMORY,
                       "%.1f GiB of free memory leave no room for the KV pool; set --kv-cache-tokens", available / GIB);
    return pd_fail(err, PD_NO_MEMORY,
                   "no room for the KV pool: the model takes %.1f GiB, --gpu-memory-utilization %.2f allows %.1f GiB, "
                   "and %.1f GiB are free",
                   used / GIB, fraction, total * fraction / GIB, available / GIB);
}
