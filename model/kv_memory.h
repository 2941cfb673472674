/* The pool's memory: one allocation, laid out [layer in group][K or V][page][head][token][dim].
 *
 * Groups share it: the third layer of every group lives in the third slab, and a page serves whichever group's table
 * names it. A page is thus a run of bytes at one stride, and a single strided copy moves it. */
#ifndef PD_MODEL_KV_MEMORY_H
#define PD_MODEL_KV_MEMORY_H

#include "model/config.h"
#include "model/step.h"

typedef struct {
    pd_kv_format format;
    pd_kv_layout layout;
    uint32_t group_size; /* the last group of each kind may have fewer layers, and leaves the rest unused */
    struct {
        uint32_t group, slab;
    } places[PD_MAX_LAYERS];
    char *bytes;
} pd_kv_memory;

/* Deals the layers into groups. Fills all but the layout's n_pages and fingerprint, and `bytes`. */
void pd_kv_memory_plan(pd_kv_memory *kv, const pd_model_config *config, pd_dtype type, uint32_t page_tokens,
                       uint32_t max_seq_tokens);
/* `n_pages` counts the dummy page. */
pd_status pd_kv_memory_allocate(pd_kv_memory *kv, pd_device *device, uint64_t n_pages, pd_error *err);

/* With scales of 1. */
pd_kv_layer pd_kv_memory_layer(const pd_kv_memory *kv, uint32_t layer);
pd_strided_copy pd_kv_memory_page_copy(const pd_kv_memory *kv, pd_page_copy pages);
/* On the host a page is page_bytes in one run. */
pd_strided_copy pd_kv_memory_transfer(const pd_kv_memory *kv, pd_transfer_direction direction, int32_t page,
                                      void *host);

#endif
