#include "tests/engine/fake_stepper.h"

#include "base/math.h"

#include <stdlib.h>

#define RULE(condition) \
    if (!(condition)) return pd_fail(err, PD_INTERNAL, "the engine broke a rule: %s", #condition)

enum { READS = 1, WRITES = 2, MAX_BLOCKS = 64 };

/* A deep copy, since the engine may change all that a step points to once it has been submitted. */
typedef struct {
    pd_step_seq *seqs;
    pd_page_copy *copies;
    uint32_t n_seqs, n_copies, n_tokens;
    uint32_t *masks; /* of one word each */
    bool sampled;
    uint8_t *uses; /* by page */
    char *arena;
    size_t arena_used;
} queued_step;

typedef struct {
    int32_t page;
    void *host;
} transfer;

typedef struct {
    uint64_t history;
    int32_t last_token;
} slot_state;

typedef struct {
    pd_stepper stepper;
    fake_config config;
    pd_rng rng;
    fake_counts counts;
    void *blocks[MAX_BLOCKS];
    uint32_t n_blocks;

    toy_cell *cells;
    slot_state *slots;
    queued_step steps[PD_MAX_STEPS_IN_FLIGHT];
    size_t arena_bytes;
    uint64_t n_submitted, n_collected;
    pd_seq_result *results;
    pd_sample_result *rows;
    transfer *transfers[2];
    uint64_t n_started[2], n_ended[2];
} fake;

static void *try_allocate(fake *f, size_t count, size_t size) {
    PD_ASSERT(f->n_blocks < MAX_BLOCKS);
    return f->blocks[f->n_blocks++] = calloc(count + 1, size);
}

static void *allocate(fake *f, size_t count, size_t size) {
    void *block = try_allocate(f, count, size);
    PD_ASSERT(block);
    return block;
}

static pd_status count_call(fake *f, pd_error *err) {
    return ++f->counts.n_calls == f->config.failing_call ? pd_fail(err, PD_DEVICE, "the device fell over") : PD_OK;
}

static toy_cell *page_cells(const fake *f, int32_t page) {
    return f->cells + (size_t)page * f->stepper.layout.page_tokens;
}

static toy_cell *cell_at(const fake *f, const pd_step_seq *seq, uint32_t group, uint32_t position) {
    uint32_t page_tokens = f->stepper.layout.page_tokens;
    return page_cells(f, seq->pages[group][position / page_tokens]) + position % page_tokens;
}

static void spoil(const fake *f, void *page) { memset(page, 0xee, f->stepper.layout.page_bytes); }

static const transfer *transfer_at(const fake *f, int direction, uint64_t number) {
    return &f->transfers[direction][number % f->stepper.layout.n_pages];
}

static uint8_t uses_in_flight(const fake *f, int32_t page) {
    uint8_t uses = 0;
    for (uint64_t i = f->n_collected; i < f->n_submitted; i++) uses |= f->steps[i % PD_MAX_STEPS_IN_FLIGHT].uses[page];
    return uses;
}

static pd_status check_transfers(const fake *f, pd_error *err) {
    for (int direction = 0; direction < 2; direction++) {
        for (uint64_t i = f->n_ended[direction]; i < f->n_started[direction]; i++) {
            uint8_t uses = uses_in_flight(f, transfer_at(f, direction, i)->page);
            RULE(!(uses & (direction == PD_TO_HOST ? WRITES : READS | WRITES)));
        }
    }
    return PD_OK;
}

/* ---------------------------------------------------------------- submitting */

static const void *keep(const fake *f, queued_step *step, const void *data, size_t count, size_t size) {
    if (!data) return NULL;
    void *copy = step->arena + step->arena_used;
    step->arena_used += count * size;
    PD_ASSERT(step->arena_used <= f->arena_bytes);
    return memcpy(copy, data, count * size);
}

static pd_status keep_seq(const fake *f, queued_step *step, pd_step_seq *seq, pd_error *err) {
    const pd_kv_layout *layout = &f->stepper.layout;
    uint32_t n_pages = PD_DIV_UP(seq->n_computed + seq->n_tokens, layout->page_tokens);
    seq->tokens = keep(f, step, seq->tokens, seq->n_tokens, sizeof(int32_t));
    seq->targets = keep(f, step, seq->targets, seq->n_targets, sizeof(int32_t));
    seq->history = keep(f, step, seq->history, seq->n_history, sizeof(int32_t));
    seq->sampling.biases = keep(f, step, seq->sampling.biases, seq->sampling.n_biases, sizeof(pd_logit_bias));
    for (uint32_t g = 0; g < layout->n_groups; g++) {
        seq->pages[g] = keep(f, step, seq->pages[g], n_pages, sizeof(int32_t));
        uint32_t first = toy_first_key(layout->windows[g], seq->n_computed) / layout->page_tokens;
        for (uint32_t i = 0; i < n_pages; i++) {
            int32_t page = seq->pages[g][i];
            RULE(i < first ? page == 0 : page > 0 && (uint32_t)page < layout->n_pages);
            if (i < first) continue;
            bool writes = i >= seq->n_computed / layout->page_tokens;
            RULE(!(step->uses[page] & (writes ? READS | WRITES : WRITES)));
            step->uses[page] |= writes ? WRITES : READS;
        }
    }
    return PD_OK;
}

static pd_status check_limits(const fake *f, const pd_step *step, uint32_t *n_tokens, pd_error *err) {
    const pd_step_limits *limits = &f->stepper.limits;
    uint32_t n_rows = 0;
    *n_tokens = 0;
    RULE(step->n_seqs > 0 && step->n_seqs <= limits->max_seqs);
    for (const pd_step_seq *seq = step->seqs; seq < step->seqs + step->n_seqs; seq++) {
        RULE(seq->slot < limits->max_seqs && seq->n_tokens > 0 && (seq->tokens || seq->n_tokens == 1));
        RULE(seq->n_computed + seq->n_tokens <= limits->max_seq_tokens);
        RULE(seq->n_targets + pd_step_seq_samples(seq) <= seq->n_tokens);
        RULE(seq->samples || (!seq->n_drafts && !seq->masked));
        for (const pd_step_seq *other = step->seqs; other < seq && !f->config.hollow; other++)
            RULE(other->slot != seq->slot);
        *n_tokens += seq->n_tokens;
        n_rows += seq->n_targets + pd_step_seq_samples(seq);
    }
    RULE(*n_tokens <= limits->max_tokens && n_rows <= limits->max_logit_rows);
    return PD_OK;
}

static queued_step *latest_step(fake *f) { return &f->steps[(f->n_submitted - 1) % PD_MAX_STEPS_IN_FLIGHT]; }

static pd_status forward(pd_stepper *stepper, const pd_step *step, pd_error *err) {
    fake *f = (fake *)stepper;
    PD_TRY(count_call(f, err));
    RULE(f->n_submitted - f->n_collected < PD_MAX_STEPS_IN_FLIGHT);
    RULE(!f->n_submitted || latest_step(f)->sampled);
    f->counts.n_overlapped_steps += f->n_submitted > f->n_collected;
    queued_step *queued = &f->steps[f->n_submitted++ % PD_MAX_STEPS_IN_FLIGHT];
    PD_TRY(check_limits(f, step, &queued->n_tokens, err));
    queued->n_seqs = step->n_seqs;
    queued->sampled = false;
    if (f->config.hollow) return PD_OK;

    queued->n_copies = step->n_copies;
    queued->arena_used = 0;
    memset(queued->masks, 0, stepper->limits.max_logit_rows * sizeof *queued->masks);
    memset(queued->uses, 0, stepper->layout.n_pages);
    for (uint32_t i = 0; i < step->n_seqs; i++) {
        queued->seqs[i] = step->seqs[i];
        PD_TRY(keep_seq(f, queued, &queued->seqs[i], err));
    }
    for (uint32_t i = 0; i < step->n_copies; i++) {
        queued->copies[i] = step->copies[i];
        queued->uses[step->copies[i].from] |= READS;
        RULE(queued->uses[step->copies[i].to] == WRITES);
    }
    return check_transfers(f, err);
}

static pd_status sample(pd_stepper *stepper, const pd_step *step, pd_error *err) {
    fake *f = (fake *)stepper;
    RULE(!latest_step(f)->sampled && step->n_seqs == latest_step(f)->n_seqs);
    latest_step(f)->sampled = true;
    return count_call(f, err);
}

static uint32_t *masks(pd_stepper *stepper) { return latest_step((fake *)stepper)->masks; }

/* ---------------------------------------------------------------- running */

static pd_status compute_token(const fake *f, const pd_step_seq *seq, int32_t token, uint32_t position, uint64_t *state,
                               pd_error *err) {
    const pd_kv_layout *layout = &f->stepper.layout;
    uint64_t context = 0;
    for (uint32_t g = 0; g < layout->n_groups; g++) {
        for (uint32_t key = toy_first_key(layout->windows[g], position); key < position; key++) {
            const toy_cell *cell = cell_at(f, seq, g, key);
            RULE(cell->position == key && cell->group == g);
            context += cell->state;
        }
    }
    *state = toy_state(context, token, position);
    for (uint32_t g = 0; g < layout->n_groups; g++) *cell_at(f, seq, g, position) = (toy_cell){*state, position, g};
    return PD_OK;
}

static pd_status run_seq(fake *f, const pd_step_seq *seq, const uint32_t *mask, pd_sample_result *rows,
                         pd_seq_result *result, pd_error *err) {
    slot_state *slot = &f->slots[seq->slot];
    if (seq->history) slot->history = 0;
    for (uint32_t i = 0; seq->history && i < seq->n_history; i++)
        slot->history += toy_history_term(seq->history[i], i < seq->n_history_prompt);
    uint32_t first_row = seq->n_tokens - seq->n_targets - pd_step_seq_samples(seq);
    bool rejected = false;
    for (uint32_t i = 0; i < seq->n_tokens; i++) {
        int32_t token = seq->tokens ? seq->tokens[i] : slot->last_token;
        uint64_t state;
        PD_TRY(compute_token(f, seq, token, seq->n_computed + i, &state, err));
        bool is_guess = i >= seq->n_tokens - seq->n_drafts;
        rejected |= is_guess && rows[i - first_row - 1].token != token;
        if (rejected) continue;
        result->n_accepted += is_guess;
        result->faulted |= token == TOY_BAD_KEYS;
        if (i < first_row) continue;
        uint32_t row = i - first_row;
        bool scores = row < seq->n_targets;
        rows[row] = scores ? toy_score(state, seq->targets[row])
                           : toy_sample(state, &seq->sampling, slot->history, seq->masked ? *mask++ : UINT32_MAX);
        if (token == TOY_BAD_LOGITS) rows[row].token = -1;
        if (scores) continue;
        slot->last_token = PD_MAX(rows[row].token, 0);
        slot->history += toy_history_term(slot->last_token, false);
    }
    return PD_OK;
}

static bool oldest_has_ended(const fake *f) {
    return f->n_ended[PD_TO_HOST] >= f->n_collected * f->config.saves_per_step;
}

static pd_status poll_oldest(pd_stepper *stepper, bool *ready, pd_error *err) {
    fake *f = (fake *)stepper;
    RULE(f->n_collected < f->n_submitted && f->steps[f->n_collected % PD_MAX_STEPS_IN_FLIGHT].sampled);
    *ready = oldest_has_ended(f);
    return count_call(f, err);
}

static pd_status collect(pd_stepper *stepper, const pd_seq_result **results, pd_error *err) {
    fake *f = (fake *)stepper;
    PD_TRY(count_call(f, err));
    RULE(f->n_collected < f->n_submitted && oldest_has_ended(f));
    const queued_step *step = &f->steps[f->n_collected++ % PD_MAX_STEPS_IN_FLIGHT];
    RULE(step->sampled);
    f->counts.n_tokens = step->n_tokens;
    f->counts.n_seqs = step->n_seqs;
    *results = f->results;
    if (f->config.hollow) return PD_OK;

    for (uint32_t i = 0; i < step->n_copies; i++, f->counts.n_copies++)
        memcpy(page_cells(f, step->copies[i].to), page_cells(f, step->copies[i].from), stepper->layout.page_bytes);
    pd_sample_result *rows = f->rows;
    const uint32_t *mask = step->masks;
    for (uint32_t i = 0; i < step->n_seqs; i++) {
        f->results[i] = (pd_seq_result){.rows = rows};
        const pd_step_seq *seq = &step->seqs[i];
        PD_TRY(run_seq(f, seq, mask, rows, &f->results[i], err));
        rows += seq->n_targets + pd_step_seq_samples(seq);
        mask += seq->masked ? pd_step_seq_samples(seq) : 0;
    }
    return PD_OK;
}

/* ---------------------------------------------------------------- transfers */

static pd_status alloc_host(pd_stepper *stepper, size_t bytes, void **out, pd_error *err) {
    *out = try_allocate((fake *)stepper, bytes, 1);
    return *out ? PD_OK : pd_fail_no_memory(err);
}

/* The target is rubbish from the start of a transfer, and the source is read only at its end. */
static pd_status start_transfer(pd_stepper *stepper, pd_transfer_direction direction, int32_t page, void *host,
                                pd_error *err) {
    fake *f = (fake *)stepper;
    PD_TRY(count_call(f, err));
    RULE(page > 0 && f->n_started[direction] - f->n_ended[direction] < stepper->layout.n_pages);
    f->transfers[direction][f->n_started[direction]++ % stepper->layout.n_pages] = (transfer){page, host};
    spoil(f, direction == PD_TO_HOST ? host : page_cells(f, page));
    return check_transfers(f, err);
}

static pd_status count_transferred(pd_stepper *stepper, pd_transfer_direction direction, uint64_t *count,
                                   pd_error *err) {
    fake *f = (fake *)stepper;
    PD_TRY(count_call(f, err));
    while (f->n_ended[direction] < f->n_started[direction] && pd_rng_below(&f->rng, 3)) {
        const transfer *t = transfer_at(f, direction, f->n_ended[direction]++);
        void *page = page_cells(f, t->page);
        bool to_host = direction == PD_TO_HOST;
        memcpy(to_host ? t->host : page, to_host ? page : t->host, stepper->layout.page_bytes);
    }
    *count = f->n_ended[direction];
    return PD_OK;
}

static pd_stepper_stats stats(const pd_stepper *stepper) {
    return (pd_stepper_stats){.plans.hits = ((const fake *)stepper)->n_submitted};
}

static pd_status price_drafts(pd_stepper *stepper, pd_draft_costs *costs, pd_error *err) {
    (void)err;
    *costs = ((const fake *)stepper)->config.draft_costs;
    return PD_OK;
}

static const pd_stepper_ops ops = {forward,    sample,         collect,           poll_oldest, masks,
                                   alloc_host, start_transfer, count_transferred, stats,       price_drafts};

/* ---------------------------------------------------------------- for tests */

pd_stepper *fake_stepper_new(const fake_config *config) {
    fake *f = malloc(sizeof *f);
    PD_ASSERT(f);
    *f = (fake){.stepper = {&ops, config->layout, config->limits}, .config = *config, .rng.seed = config->seed};
    pd_kv_layout *layout = &f->stepper.layout;
    size_t max_seqs = config->limits.max_seqs;
    layout->page_bytes = layout->page_tokens * sizeof(toy_cell);
    f->results = allocate(f, max_seqs, sizeof *f->results);
    f->rows = allocate(f, config->limits.max_logit_rows, sizeof *f->rows);
    for (size_t i = 0; i < max_seqs; i++) f->results[i].rows = f->rows;
    if (config->hollow) return &f->stepper;

    f->cells = allocate(f, layout->n_pages, layout->page_bytes);
    f->slots = allocate(f, max_seqs, sizeof *f->slots);
    f->arena_bytes = max_seqs * ((size_t)config->limits.max_seq_tokens * (3 + layout->n_groups) + 64) * sizeof(int32_t);
    for (size_t i = 0; i < PD_MAX_STEPS_IN_FLIGHT; i++) {
        f->steps[i].seqs = allocate(f, max_seqs, sizeof(pd_step_seq));
        f->steps[i].copies = allocate(f, max_seqs * layout->n_groups, sizeof(pd_page_copy));
        f->steps[i].masks = allocate(f, config->limits.max_logit_rows, sizeof(uint32_t));
        f->steps[i].uses = allocate(f, layout->n_pages, 1);
        f->steps[i].arena = allocate(f, f->arena_bytes, 1);
    }
    for (size_t i = 0; i < 2; i++) f->transfers[i] = allocate(f, layout->n_pages, sizeof(transfer));
    return &f->stepper;
}

void fake_stepper_free(pd_stepper *stepper) {
    fake *f = (fake *)stepper;
    for (uint32_t i = 0; i < f->n_blocks; i++) free(f->blocks[i]);
    free(f);
}

fake_counts fake_stepper_counts(const pd_stepper *stepper) { return ((const fake *)stepper)->counts; }

pd_status fake_stepper_audit(pd_stepper *stepper, const pd_kv_pool *pool, pd_error *err) {
    fake *f = (fake *)stepper;
    for (int32_t page = 1; (uint32_t)page < stepper->layout.n_pages; page++) {
        uint8_t uses = uses_in_flight(f, page);
        if (pd_kv_pool_state(pool, page) == PD_PAGE_PUBLISHED) RULE(!(uses & WRITES));
        if (!pd_kv_pool_is_evictable(pool, page)) continue;
        RULE(!uses);
        if (pd_kv_pool_state(pool, page) == PD_PAGE_ANONYMOUS) spoil(f, page_cells(f, page));
    }
    for (int direction = 0; direction < 2; direction++)
        for (uint64_t i = f->n_ended[direction]; i < f->n_started[direction]; i++)
            RULE(!pd_kv_pool_is_evictable(pool, transfer_at(f, direction, i)->page));
    return PD_OK;
}
