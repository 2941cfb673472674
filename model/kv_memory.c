#include "model/kv_memory.h"

#include "base/math.h"

#include <inttypes.h>

/* The size that leaves the fewest places unused, and the largest among equals. A full group's places count double,
 * since a long sequence has more pages there. */
static uint32_t choose_group_size(const uint32_t n_layers[PD_N_LAYER_KINDS]) {
    uint32_t n_full = n_layers[PD_LAYER_FULL], n_windowed = n_layers[PD_LAYER_WINDOWED];
    uint32_t best_size = 1, best_cost = UINT32_MAX;
    for (uint32_t size = PD_MAX(n_full, n_windowed); size > 0; size--) {
        uint32_t n_full_groups = PD_DIV_UP(n_full, size), n_groups = n_full_groups + PD_DIV_UP(n_windowed, size);
        uint32_t cost = (n_groups + n_full_groups) * size;
        if (n_groups <= PD_MAX_KV_GROUPS && cost < best_cost) {
            best_size = size;
            best_cost = cost;
        }
    }
    return best_size;
}

static size_t run_bytes(const pd_kv_memory *kv) {
    const pd_kv_format *format = &kv->format;
    return pd_dtype_size(format->type) * format->n_heads * format->page_tokens * format->head_dim;
}

static size_t run_stride(const pd_kv_memory *kv) { return run_bytes(kv) * kv->layout.n_pages; }

static char *first_run(const pd_kv_memory *kv, int32_t page) {
    PD_ASSERT(page >= 0 && (uint32_t)page < kv->layout.n_pages);
    return kv->bytes + run_bytes(kv) * (size_t)page;
}

void pd_kv_memory_plan(pd_kv_memory *kv, const pd_model_config *config, pd_dtype type, uint32_t page_tokens,
                       uint32_t max_seq_tokens) {
    *kv = (pd_kv_memory){
        .format = {.type = type,
                   .n_heads = config->n_kv_heads,
                   .head_dim = config->head_dim,
                   .page_tokens = page_tokens},
        .layout = {.page_tokens = page_tokens},
    };
    uint8_t kinds[PD_MAX_LAYERS];
    uint32_t n_layers[PD_N_LAYER_KINDS] = {0};
    for (uint32_t i = 0; i < config->n_layers; i++) {
        kinds[i] = config->window < max_seq_tokens ? config->layer_kinds[i] : PD_LAYER_FULL;
        n_layers[kinds[i]]++;
    }
    kv->group_size = choose_group_size(n_layers);
    kv->layout.page_bytes = run_bytes(kv) * 2 * kv->group_size;

    for (int kind = 0; kind < PD_N_LAYER_KINDS; kind++) {
        uint32_t slab = 0;
        for (uint32_t i = 0; i < config->n_layers; i++) {
            if (kinds[i] != kind) continue;
            if (slab == 0) kv->layout.windows[kv->layout.n_groups++] = kind == PD_LAYER_WINDOWED ? config->window : 0;
            kv->places[i].group = kv->layout.n_groups - 1;
            kv->places[i].slab = slab;
            slab = slab + 1 < kv->group_size ? slab + 1 : 0;
        }
    }
}

pd_status pd_kv_memory_allocate(pd_kv_memory *kv, pd_device *device, uint64_t n_pages, pd_error *err) {
    size_t size;
    if (n_pages > INT32_MAX || __builtin_mul_overflow(n_pages, kv->layout.page_bytes, &size))
        return pd_fail(err, PD_INVALID, "%" PRIu64 " pages are too many", n_pages);
    void *bytes = NULL;
    PD_TRY(device->ops->alloc(device, size, &bytes, err));
    kv->bytes = bytes;
    kv->layout.n_pages = (uint32_t)n_pages;
    return PD_OK;
}

pd_kv_layer pd_kv_memory_layer(const pd_kv_memory *kv, uint32_t layer) {
    char *keys = kv->bytes + run_stride(kv) * 2 * kv->places[layer].slab;
    return (pd_kv_layer){.keys = keys, .values = keys + run_stride(kv), .key_scale = 1, .value_scale = 1};
}

pd_strided_copy pd_kv_memory_page_copy(const pd_kv_memory *kv, pd_page_copy pages) {
    return (pd_strided_copy){.to = first_run(kv, pages.to),
                             .from = first_run(kv, pages.from),
                             .run_bytes = run_bytes(kv),
                             .n_runs = (size_t)2 * kv->group_size,
                             .to_stride = run_stride(kv),
                             .from_stride = run_stride(kv)};
}

pd_strided_copy pd_kv_memory_transfer(const pd_kv_memory *kv, pd_transfer_direction direction, int32_t page,
                                      void *host) {
    pd_strided_copy copy = pd_kv_memory_page_copy(kv, (pd_page_copy){page, page});
    if (direction == PD_TO_HOST) {
        copy.to = host;
        copy.to_stride = copy.run_bytes;
    } else {
        copy.from = host;
        copy.from_stride = copy.run_bytes;
    }
    return copy;
}
