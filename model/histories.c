#include "model/histories.h"

#include "base/math.h"

#include <string.h>

/* A step's new histories hold so many whole vocabularies. Any beyond are written at once, which may stall a GPU. */
enum { PINNED_VOCABULARIES = 2 };

typedef pd_status allocator(pd_device *device, size_t bytes, void **out, pd_error *err);

static pd_status allocate_changes(const pd_histories *histories, allocator *alloc, uint32_t max_seqs,
                                  pd_history_changes *changes, pd_error *err) {
    PD_TRY(alloc(histories->device, max_seqs * sizeof *changes->histories, (void **)&changes->histories, err));
    return alloc(histories->device, histories->max_seen * sizeof *changes->seen, (void **)&changes->seen, err);
}

pd_status pd_histories_init(pd_histories *histories, pd_device *device, const pd_step_limits *limits, bool deferred,
                            pd_error *err) {
    size_t vocab_size = limits->vocab_size, bytes = vocab_size * sizeof(uint16_t);
    size_t max_seen = limits->max_seqs * PD_MIN(vocab_size, limits->max_seq_tokens);
    /* A deferred step may not write at once: the step before it may yet count a token in the same slot. */
    if (!deferred) max_seen = PD_MIN(max_seen, PINNED_VOCABULARIES * vocab_size);
    *histories = (pd_histories){.device = device, .vocab_size = limits->vocab_size, .max_seen = max_seen};
    PD_TRY(device->ops->alloc(device, limits->max_seqs * bytes, (void **)&histories->entries, err));
    PD_TRY(device->ops->alloc_host(device, bytes, (void **)&histories->tally, err));
    for (size_t i = 0; i < PD_MAX_STEPS_IN_FLIGHT; i++)
        PD_TRY(allocate_changes(histories, device->ops->alloc_host, limits->max_seqs, &histories->staged[i], err));
    return allocate_changes(histories, device->ops->alloc, limits->max_seqs, &histories->uploaded, err);
}

/* Returns how many of the tokens differ. */
static uint32_t count_tokens(uint16_t *tally, const pd_step_seq *seq) {
    uint32_t n_distinct = 0;
    for (uint32_t i = 0; i < seq->n_history; i++) {
        uint16_t *entry = &tally[seq->history[i]];
        n_distinct += !*entry;
        *entry = i < seq->n_history_prompt ? PD_HISTORY_IN_PROMPT : pd_history_count(*entry);
    }
    return n_distinct;
}

static void stage(pd_histories *histories, pd_history_changes *changes, const pd_step_seq *seq) {
    uint16_t *tally = histories->tally;
    uint32_t n_distinct = count_tokens(tally, seq);
    if (n_distinct > histories->max_seen - changes->n_seen) {
        size_t size = histories->vocab_size;
        histories->device->ops->write(histories->device, histories->entries + seq->slot * size, tally,
                                      size * sizeof *tally);
        memset(tally, 0, size * sizeof *tally);
        return;
    }
    changes->histories[changes->n_histories++] = (pd_new_history){seq->slot, changes->n_seen, n_distinct};
    for (const int32_t *token = seq->history; token < seq->history + seq->n_history; token++) {
        if (tally[*token]) changes->seen[changes->n_seen++] = (pd_seen_token){*token, tally[*token]};
        tally[*token] = 0;
    }
}

void pd_histories_stage(pd_histories *histories, uint64_t number, const pd_step *step) {
    pd_history_changes *changes = &histories->staged[number % PD_MAX_STEPS_IN_FLIGHT];
    changes->n_histories = changes->n_seen = 0;
    for (const pd_step_seq *seq = step->seqs; seq < step->seqs + step->n_seqs; seq++)
        if (seq->history) stage(histories, changes, seq);
}

void pd_histories_upload(const pd_histories *histories, uint64_t number, pd_sample_op *op) {
    const pd_history_changes *from = &histories->staged[number % PD_MAX_STEPS_IN_FLIGHT], *to = &histories->uploaded;
    pd_device *device = histories->device;
    op->histories = histories->entries;
    op->new_histories = to->histories;
    op->n_new_histories = from->n_histories;
    op->seen = to->seen;
    if (!from->n_histories) return;
    device->ops->upload(device, to->histories, from->histories, from->n_histories * sizeof *from->histories);
    device->ops->upload(device, to->seen, from->seen, from->n_seen * sizeof *from->seen);
}
