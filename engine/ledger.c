#include "engine/ledger.h"

#include "base/math.h"

#include <stdlib.h>

bool pd_ledger_init(pd_ledger *ledger, const pd_engine_config *config, uint32_t max_seqs) {
    *ledger = (pd_ledger){
        .limit = {config->max_queued_requests, config->max_queued_tokens},
        .queued_by_tenant = calloc(config->n_tenants, sizeof(pd_backlog)),
        .n_tenants = config->n_tenants,
        .max_seqs = max_seqs,
    };
    return ledger->queued_by_tenant;
}

void pd_ledger_free(pd_ledger *ledger) {
    free(ledger->entries);
    free(ledger->queued_by_tenant);
}

/* A queue is full when it has reached a limit, so the size of one request never keeps it out of an empty one. */
pd_status pd_ledger_check_room(const pd_ledger *ledger, const pd_request *request, pd_error *err) {
    const pd_backlog *own = &ledger->queued_by_tenant[request->tenant], *all = &ledger->queued, *limit = &ledger->limit;
    uint64_t n_free_slots = ledger->max_seqs - PD_MIN(ledger->max_seqs, ledger->n_started_choices);
    if (all->n_requests >= limit->n_requests + n_free_slots &&
        (uint64_t)own->n_requests * ledger->n_tenants >= limit->n_requests)
        return pd_fail(err, PD_BUSY, "the queue is full: %u requests are waiting", all->n_requests);
    if (own->n_requests && all->n_tokens >= limit->n_tokens && own->n_tokens >= limit->n_tokens / ledger->n_tenants)
        return pd_fail(err, PD_BUSY, "the queue is full: %llu prompt tokens are waiting",
                       (unsigned long long)all->n_tokens);
    return PD_OK;
}

static void enter_queue(pd_backlog *backlog, const pd_job *job) {
    backlog->n_requests++;
    backlog->n_tokens += job->n_prompt;
}

static void leave_queue(pd_ledger *ledger, const pd_job *job) {
    pd_backlog *both[] = {&ledger->queued, &ledger->queued_by_tenant[job->tenant]};
    for (size_t i = 0; i < PD_COUNT(both); i++) {
        both[i]->n_requests--;
        both[i]->n_tokens -= job->n_prompt;
    }
}

static bool add_unused_entry(pd_ledger *ledger) {
    if (ledger->n_entries == ledger->capacity) {
        uint32_t capacity = PD_MAX(64, 2 * ledger->capacity);
        pd_ledger_entry *entries = realloc(ledger->entries, capacity * sizeof *entries);
        if (!entries) return false;
        ledger->entries = entries;
        ledger->capacity = capacity;
    }
    ledger->entries[ledger->n_entries] = (pd_ledger_entry){.next_unused = ledger->n_entries + 1};
    ledger->n_entries++;
    return true;
}

pd_ledger_entry *pd_ledger_open(pd_ledger *ledger, pd_job *job, void *user) {
    uint32_t index = ledger->first_unused;
    if (index == ledger->n_entries && !add_unused_entry(ledger)) return NULL;
    pd_ledger_entry *entry = &ledger->entries[index];
    ledger->first_unused = entry->next_unused;
    uint32_t generation = entry->generation == UINT32_MAX ? 1 : entry->generation + 1;
    *entry = (pd_ledger_entry){.job = job, .user = user, .generation = generation, .n_open = job->n_choices};
    job->id = (uint64_t)generation << 32 | index;
    enter_queue(&ledger->queued, job);
    enter_queue(&ledger->queued_by_tenant[job->tenant], job);
    return entry;
}

pd_ledger_entry *pd_ledger_find(const pd_ledger *ledger, pd_request_id id) {
    if ((uint32_t)id >= ledger->n_entries) return NULL;
    pd_ledger_entry *entry = &ledger->entries[(uint32_t)id];
    return entry->job && entry->generation == id >> 32 ? entry : NULL;
}

bool pd_ledger_close_choice(pd_ledger *ledger, pd_ledger_entry *entry, uint32_t choice) {
    if (choice >= entry->job->n_choices || pd_choice_set_has(&entry->orders.cancelled, choice)) return false;
    pd_choice_set_add(&entry->orders.cancelled, choice);
    ledger->n_started_choices -= entry->started;
    entry->orders.dropped = --entry->n_open == 0;
    return true;
}

void pd_ledger_close(pd_ledger *ledger, pd_ledger_entry *entry) {
    if (entry->started)
        ledger->n_started_choices -= entry->n_open;
    else
        leave_queue(ledger, entry->job);
    entry->job = NULL;
    entry->next_unused = ledger->first_unused;
    ledger->first_unused = (uint32_t)(entry - ledger->entries);
}

pd_ledger_entry *pd_ledger_translate(pd_ledger *ledger, const pd_record *record, pd_engine_event *event) {
    pd_ledger_entry *entry = pd_ledger_find(ledger, record->id);
    if (!entry) return NULL;
    if (record->kind == PD_EVENT_TOKEN && pd_choice_set_has(&entry->orders.cancelled, record->choice)) return NULL;
    if (record->kind == PD_EVENT_FINISH && !pd_ledger_close_choice(ledger, entry, record->choice)) return NULL;
    if (record->kind == PD_EVENT_ERROR) entry->orders.dropped = true;
    if (record->kind == PD_EVENT_STARTED) {
        entry->started = true;
        entry->n_cached_tokens = record->index;
        ledger->n_started_choices += entry->n_open;
        leave_queue(ledger, entry->job);
    }
    *event = (pd_engine_event){
        .kind = record->kind,
        .id = record->id,
        .user = entry->user,
        .choice = record->choice,
        .ends_request = entry->orders.dropped,
        .n_cached_tokens = entry->n_cached_tokens,
        .token = record->result.token,
        .index = record->index,
        .logprobs = record->has_logprobs ? &record->result : NULL,
        .reason = record->reason,
        .error = record->error,
    };
    return entry;
}
