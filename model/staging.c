#include "model/staging.h"

#include "base/math.h"

#include <stdlib.h>
#include <string.h>

enum { ARRAY_ALIGNMENT = 16, ORIGIN_ALIGNMENT = 256 };

uint32_t pd_max_step_rows(const pd_step_limits *limits) {
    return PD_MAX(limits->max_tokens, pd_attn_decode_bucket(limits->max_seqs));
}

static size_t array_bytes(size_t count, size_t size) { return PD_ROUND_UP(count * size, ARRAY_ALIGNMENT); }

static size_t upload_bytes(pd_block_shape shape, uint32_t n_groups) {
    return (4 + n_groups) * array_bytes(shape.n_rows, sizeof(int32_t)) + array_bytes(shape.n_results, sizeof(int32_t)) +
           array_bytes(shape.n_results, sizeof(pd_sample_row)) + array_bytes(shape.n_biases, sizeof(pd_logit_bias));
}

static void *take(char **next, size_t count, size_t size) {
    char *array = *next;
    *next += array_bytes(count, size);
    return array;
}

pd_block pd_block_at(char *origin, pd_block_shape shape, uint32_t n_groups) {
    pd_block block = {.rows = {.n_rows = shape.n_rows, .n_logit_rows = shape.n_logit_rows}};
    char *next = origin - array_bytes(shape.n_results, sizeof *block.results);
    block.results = take(&next, shape.n_results, sizeof *block.results);
    block.rows.faults = take(&next, shape.n_rows, sizeof(int32_t));
    /* There is a flag per sequence, and no more sequences than rows. */
    block.download_bytes = (size_t)(next - (char *)block.results);
    block.rows.tokens = take(&next, shape.n_rows, sizeof(int32_t));
    block.rows.positions = take(&next, shape.n_rows, sizeof(int32_t));
    block.rows.owners = take(&next, shape.n_rows, sizeof(int32_t));
    for (uint32_t group = 0; group < n_groups; group++)
        block.rows.pages[group] = take(&next, shape.n_rows, sizeof(int32_t));
    block.rows.logit_rows = take(&next, shape.n_results, sizeof(int32_t));
    block.sample_rows = take(&next, shape.n_results, sizeof *block.sample_rows);
    block.biases = take(&next, shape.n_biases, sizeof *block.biases);
    block.upload_bytes = upload_bytes(shape, n_groups);
    PD_ASSERT(next == origin + block.upload_bytes);
    return block;
}

pd_status pd_block_allocate(pd_device *device, bool on_host, const pd_step_limits *limits, uint32_t n_groups,
                            char **origin, pd_error *err) {
    pd_block_shape largest = {.n_rows = pd_max_step_rows(limits),
                              .n_results = limits->max_logit_rows,
                              .n_biases = limits->max_seqs * PD_MAX_BIASES_PER_ROW};
    size_t before = PD_ROUND_UP(largest.n_results * sizeof(pd_sample_result), ORIGIN_ALIGNMENT);
    size_t bytes = before + upload_bytes(largest, n_groups);
    void *memory = NULL;
    PD_TRY((on_host ? device->ops->alloc_host : device->ops->alloc)(device, bytes, &memory, err));
    *origin = (char *)memory + before;
    return PD_OK;
}

pd_status pd_staging_init(pd_staging *staging, pd_device *device, const pd_step_limits *limits,
                          const pd_kv_layout *layout, pd_error *err) {
    size_t max_pages = (size_t)PD_DIV_UP(limits->max_seq_tokens, layout->page_tokens) * layout->n_groups;
    *staging = (pd_staging){
        .limits = *limits,
        .page_tokens = layout->page_tokens,
        .n_groups = layout->n_groups,
        .results = calloc(limits->max_seqs, sizeof *staging->results),
        .order = calloc(limits->max_seqs, sizeof *staging->order),
        .attn_seqs = calloc(limits->max_seqs, sizeof *staging->attn_seqs),
        .page_tables = calloc(limits->max_seqs * max_pages, sizeof *staging->page_tables),
    };
    if (!staging->results || !staging->order || !staging->attn_seqs || !staging->page_tables)
        return pd_fail_no_memory(err);
    return pd_block_allocate(device, true, limits, layout->n_groups, &staging->origin, err);
}

void pd_staging_free(pd_staging *staging) {
    free(staging->results);
    free(staging->order);
    free(staging->attn_seqs);
    free(staging->page_tables);
}

static void measure(pd_staging *staging, const pd_step *step, bool pad) {
    const pd_step_limits *limits = &staging->limits;
    pd_block_shape shape = {0};
    staging->only_decodes = true;
    PD_ASSERT(step->n_seqs <= limits->max_seqs);
    for (const pd_step_seq *seq = step->seqs; seq < step->seqs + step->n_seqs; seq++) {
        PD_ASSERT(seq->n_tokens > 0 && seq->n_computed + seq->n_tokens <= limits->max_seq_tokens);
        PD_ASSERT(seq->n_targets + seq->samples <= seq->n_tokens && seq->slot < limits->max_seqs);
        PD_ASSERT(!seq->samples || seq->sampling.n_biases <= PD_MAX_BIASES_PER_ROW);
        shape.n_rows += seq->n_tokens;
        shape.n_results += seq->n_targets + seq->samples;
        shape.n_biases += seq->samples ? seq->sampling.n_biases : 0;
        staging->only_decodes &= seq->n_tokens == 1 && seq->samples;
    }
    PD_ASSERT(shape.n_rows <= limits->max_tokens && shape.n_results <= limits->max_logit_rows);
    shape.n_logit_rows = shape.n_results;
    if (pad && staging->only_decodes) shape.n_rows = shape.n_logit_rows = pd_attn_decode_bucket(step->n_seqs);
    staging->shape = shape;
}

static int compare_order(const void *left, const void *right) {
    const pd_seq_order *a = left, *b = right;
    if (a->n_tokens != b->n_tokens) return a->n_tokens < b->n_tokens ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

/* How much of each array is filled. */
typedef struct {
    pd_block block;
    uint32_t n_rows, n_results, n_biases;
    int32_t *next_table;
} cursor;

static pd_attn_seq add_tables(const pd_staging *staging, cursor *at, const pd_step_seq *seq) {
    pd_attn_seq attn_seq = {.n_queries = seq->n_tokens, .n_keys = seq->n_computed + seq->n_tokens};
    uint32_t n_pages = PD_DIV_UP(attn_seq.n_keys, staging->page_tokens);
    for (uint32_t group = 0; group < staging->n_groups; group++) {
        attn_seq.pages[group] = memcpy(at->next_table, seq->pages[group], n_pages * sizeof(int32_t));
        at->next_table += n_pages;
    }
    return attn_seq;
}

static void add_rows(const pd_staging *staging, cursor *at, const pd_step_seq *seq, uint32_t owner) {
    const pd_rows *rows = &at->block.rows;
    for (uint32_t i = 0; i < seq->n_tokens; i++) {
        uint32_t row = at->n_rows++, position = seq->n_computed + i;
        rows->tokens[row] = seq->tokens ? seq->tokens[i] : -1 - (int32_t)seq->slot;
        rows->positions[row] = (int32_t)position;
        rows->owners[row] = (int32_t)owner;
        for (uint32_t group = 0; group < staging->n_groups; group++)
            rows->pages[group][row] = seq->pages[group][position / staging->page_tokens];
    }
}

static void add_padding(const pd_staging *staging, cursor *at) {
    const pd_rows *rows = &at->block.rows;
    for (uint32_t row = at->n_rows; row < rows->n_rows; row++) {
        rows->tokens[row] = rows->positions[row] = rows->owners[row] = 0;
        for (uint32_t group = 0; group < staging->n_groups; group++) rows->pages[group][row] = -1;
    }
}

static pd_sample_row sampled_row(cursor *at, const pd_step_seq *seq) {
    const pd_sampling *sampling = &seq->sampling;
    uint32_t first_bias = at->n_biases;
    for (uint32_t i = 0; i < sampling->n_biases; i++) at->block.biases[at->n_biases++] = sampling->biases[i];
    return (pd_sample_row){
        .first_bias = first_bias,
        .n_biases = sampling->n_biases,
        .penalised = pd_sampling_is_penalised(sampling),
        .repetition_penalty = sampling->repetition_penalty,
        .frequency_penalty = sampling->frequency_penalty,
        .presence_penalty = sampling->presence_penalty,
        .temperature = sampling->temperature,
        .min_p = sampling->min_p,
        .top_k = sampling->top_k,
        .top_p = sampling->top_p,
        .noise_seed = pd_random_at(sampling->seed, seq->n_computed + seq->n_tokens),
        .target = -1,
        .n_top = sampling->n_top,
        .slot = seq->slot,
    };
}

/* After the sequence's rows. */
static void add_logit_rows(cursor *at, const pd_step_seq *seq) {
    pd_sample_row scored = {.repetition_penalty = 1, .top_p = 1, .n_top = seq->n_target_top, .slot = seq->slot};
    uint32_t count = seq->n_targets + seq->samples;
    for (uint32_t i = 0; i < count; i++, at->n_results++) {
        at->block.rows.logit_rows[at->n_results] = (int32_t)(at->n_rows - count + i);
        if (i < seq->n_targets) scored.target = seq->targets[i];
        at->block.sample_rows[at->n_results] = i < seq->n_targets ? scored : sampled_row(at, seq);
    }
}

void pd_staging_fill(pd_staging *staging, const pd_step *step, bool pad) {
    measure(staging, step, pad);
    for (uint32_t i = 0; i < step->n_seqs; i++) staging->order[i] = (pd_seq_order){step->seqs[i].n_tokens, i};
    if (!staging->only_decodes) qsort(staging->order, step->n_seqs, sizeof *staging->order, compare_order);

    cursor at = {.block = pd_block_at(staging->origin, staging->shape, staging->n_groups),
                 .next_table = staging->page_tables};
    memset(at.block.rows.faults, 0, staging->shape.n_rows * sizeof(int32_t));
    for (uint32_t i = 0; i < step->n_seqs; i++) {
        uint32_t index = staging->order[i].index;
        const pd_step_seq *seq = &step->seqs[index];
        staging->results[index].rows = at.block.results + at.n_results;
        staging->attn_seqs[i] = add_tables(staging, &at, seq);
        add_rows(staging, &at, seq, index);
        add_logit_rows(&at, seq);
    }
    add_padding(staging, &at);
    staging->batch = (pd_attn_batch){staging->attn_seqs, step->n_seqs, staging->shape.n_rows};
}
