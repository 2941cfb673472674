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
    /* There is a flag per sequence and guess, and no more of those than rows. */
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
        .places = calloc(limits->max_seqs, sizeof *staging->places),
        .order = calloc(limits->max_seqs, sizeof *staging->order),
        .attn_seqs = calloc(limits->max_seqs, sizeof *staging->attn_seqs),
        .page_tables = calloc(limits->max_seqs * max_pages, sizeof *staging->page_tables),
    };
    if (!staging->results || !staging->places || !staging->order || !staging->attn_seqs || !staging->page_tables)
        return pd_fail_no_memory(err);
    return pd_block_allocate(device, true, limits, layout->n_groups, &staging->origin, err);
}

void pd_staging_free(pd_staging *staging) {
    free(staging->results);
    free(staging->places);
    free(staging->order);
    free(staging->attn_seqs);
    free(staging->page_tables);
}

static void measure(pd_staging *staging, const pd_step *step, bool pad) {
    const pd_step_limits *limits = &staging->limits;
    pd_block_shape shape = {0};
    uint32_t n_faults = 0;
    staging->only_decodes = true;
    staging->n_masks = 0;
    PD_ASSERT(step->n_seqs <= limits->max_seqs);
    for (const pd_step_seq *seq = step->seqs; seq < step->seqs + step->n_seqs; seq++) {
        PD_ASSERT(seq->n_tokens > 0 && seq->n_computed + seq->n_tokens <= limits->max_seq_tokens);
        PD_ASSERT(seq->n_targets + pd_step_seq_samples(seq) <= seq->n_tokens && seq->slot < limits->max_seqs);
        PD_ASSERT(seq->n_drafts <= (seq->samples ? PD_MAX_DRAFT_TOKENS : 0));
        PD_ASSERT(!seq->samples || seq->sampling.n_biases <= PD_MAX_BIASES_PER_ROW);
        staging->places[seq - step->seqs] =
            (pd_seq_place){.first_mask = staging->n_masks, .first_fault = n_faults, .n_drafts = seq->n_drafts};
        staging->n_masks += seq->masked ? pd_step_seq_samples(seq) : 0;
        n_faults += 1 + seq->n_drafts;
        shape.n_rows += seq->n_tokens;
        shape.n_results += seq->n_targets + pd_step_seq_samples(seq);
        shape.n_biases += seq->samples ? seq->sampling.n_biases : 0;
        staging->only_decodes &= seq->n_tokens == 1 && seq->samples;
    }
    PD_ASSERT(shape.n_rows <= limits->max_tokens && shape.n_results <= limits->max_logit_rows);
    shape.n_logit_rows = shape.n_results;
    if (pad && staging->only_decodes) shape.n_rows = shape.n_logit_rows = pd_attn_decode_bucket(step->n_seqs);
    staging->shape = shape;
    staging->has_drafts = n_faults > step->n_seqs;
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

static void add_rows(const pd_staging *staging, cursor *at, const pd_step_seq *seq, uint32_t first_fault) {
    const pd_rows *rows = &at->block.rows;
    uint32_t last_known = seq->n_tokens - seq->n_drafts - 1;
    for (uint32_t i = 0; i < seq->n_tokens; i++) {
        uint32_t row = at->n_rows++, position = seq->n_computed + i;
        rows->tokens[row] = seq->tokens ? seq->tokens[i] : -1 - (int32_t)seq->slot;
        rows->positions[row] = (int32_t)position;
        rows->owners[row] = (int32_t)(first_fault + i - PD_MIN(i, last_known));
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

/* What all the rows that a sequence samples from have in common. */
static pd_sample_row sampling_rules(cursor *at, const pd_step_seq *seq) {
    const pd_sampling *sampling = &seq->sampling;
    uint32_t first_bias = at->n_biases;
    for (uint32_t i = 0; i < sampling->n_biases; i++) at->block.biases[at->n_biases++] = sampling->biases[i];
    return (pd_sample_row){
        .masked = seq->masked,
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
        .target = -1,
        .n_top = sampling->n_top,
        .slot = seq->slot,
    };
}

/* These follow the sequence's rows. `n_after` of those come after the one that gets logits. */
static void add_logit_row(cursor *at, pd_sample_row row, uint32_t n_after) {
    at->block.rows.logit_rows[at->n_results] = (int32_t)(at->n_rows - 1 - n_after);
    at->block.sample_rows[at->n_results++] = row;
}

static void add_scored_rows(cursor *at, const pd_step_seq *seq) {
    pd_sample_row row = {.repetition_penalty = 1, .top_p = 1, .n_top = seq->n_target_top, .slot = seq->slot};
    for (uint32_t i = 0; i < seq->n_targets; i++) {
        row.target = seq->targets[i];
        add_logit_row(at, row, seq->n_targets - 1 - i + pd_step_seq_samples(seq));
    }
}

static void add_sampled_rows(cursor *at, const pd_step_seq *seq, uint32_t first_mask) {
    pd_sample_row row = sampling_rules(at, seq);
    for (uint32_t i = 0; i <= seq->n_drafts; i++) {
        uint32_t n_after = seq->n_drafts - i, next = seq->n_tokens - n_after;
        row.mask = first_mask + i;
        row.noise_seed = pd_random_at(seq->sampling.seed, seq->n_computed + next);
        row.has_guess = n_after;
        row.guess = n_after ? seq->tokens[next] : 0;
        row.n_guesses_before = i;
        add_logit_row(at, row, n_after);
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
        pd_seq_place *place = &staging->places[index];
        add_rows(staging, &at, seq, place->first_fault);
        add_scored_rows(&at, seq);
        place->first_sample = at.n_results;
        if (seq->samples) add_sampled_rows(&at, seq, place->first_mask);
    }
    add_padding(staging, &at);
    staging->batch = (pd_attn_batch){staging->attn_seqs, step->n_seqs, staging->shape.n_rows};
}

const pd_seq_result *pd_staging_results(pd_staging *staging) {
    pd_block block = pd_block_at(staging->origin, staging->shape, staging->n_groups);
    for (uint32_t i = 0; i < staging->batch.n_seqs; i++) {
        const pd_seq_place *place = &staging->places[i];
        const int32_t *faults = block.rows.faults + place->first_fault;
        pd_seq_result *result = &staging->results[i];
        result->n_accepted = 0;
        result->faulted = faults[0];
        for (uint32_t row = place->first_sample;
             result->n_accepted < place->n_drafts && block.results[row].token == block.sample_rows[row].guess; row++)
            result->faulted |= faults[++result->n_accepted] != 0;
    }
    return staging->results;
}
