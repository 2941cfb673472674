#include "attention/cpu/engine.h"

#include <math.h>

static int32_t clamp(int32_t key, pd_flash_keys keys) { return PD_MAX(keys.first, PD_MIN(key, keys.end)); }

static float slope_of(const pd_flash_call *call, int32_t head) {
    if (!call->desc->alibi) return 0;
    return call->args->alibi_slopes ? call->args->alibi_slopes[head] : pd_sdpa_alibi_slope(head, call->desc->q_heads);
}

void pd_cpu_fill_tile(pd_flash_tile *tile, size_t first_query, size_t n_queries, pd_flash_keys keys) {
    const pd_flash_call *call = tile->call;
    const int32_t group = (int32_t)call->group, first_head = tile->kv_head * group;
    int32_t token = (int32_t)(first_query / group), member = (int32_t)(first_query % group);
    for (size_t i = 0; i < n_queries; token++, member = 0) {
        const pd_flash_keys bounds = pd_flash_keys_for(call, &tile->seq, token, token);
        const pd_flash_keys seen = {clamp(bounds.first, keys), clamp(bounds.end, keys)};
        for (; member < group && i < n_queries; member++, i++)
            tile->queries[i] =
                (pd_flash_query){first_head + member, token, seen, .slope = slope_of(call, first_head + member)};
    }
    tile->n_queries = n_queries;
    tile->keys = (pd_flash_keys){tile->queries[0].keys.first, tile->queries[n_queries - 1].keys.end};
}

void pd_cpu_store_row(const pd_cpu_engine *engine, const pd_flash_tensor *tensor, int64_t offset, const float *sums,
                      float gain) {
    engine->platform->kernel->write(tensor->data + offset, tensor->type, tensor->strides.dim, sums, tensor->dim,
                                    gain * tensor->factor);
    if (!tensor->amax) return;
    float largest = 0;
    for (size_t i = 0; i < tensor->dim; i++) largest = PD_MAX(fabsf(sums[i]), largest);
    pd_flash_raise_amax(tensor->amax, largest * fabsf(gain));
}

void pd_cpu_fill_rows(const pd_cpu_engine *engine, const pd_flash_tensor *tensor, int32_t batch, int32_t first_head,
                      uint32_t n_heads, int32_t first_token, int32_t end_token, float value) {
    enum { RUN = 64 };
    float values[RUN];
    for (size_t i = 0; i < RUN; i++) values[i] = value;
    for (int64_t head = first_head; head < first_head + n_heads; head++)
        for (int64_t token = first_token; token < end_token; token++)
            for (int64_t done = 0; done < tensor->dim; done += RUN)
                engine->platform->kernel->write(
                    tensor->data + pd_flash_offset(tensor, batch, head, token) + done * tensor->strides.dim,
                    tensor->type, tensor->strides.dim, values, PD_MIN(tensor->dim - done, RUN), 1);
}
