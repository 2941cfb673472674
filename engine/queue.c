#include "engine/queue.h"

#include <stdlib.h>

bool pd_queue_init(pd_queue *queue, uint32_t n_tenants, uint32_t credit_tokens) {
    *queue = (pd_queue){.tenants = calloc(n_tenants, sizeof(pd_tenant)), .credit_tokens = credit_tokens};
    return queue->tenants;
}

void pd_queue_free(pd_queue *queue) { free(queue->tenants); }

static bool ranks_before(const pd_link *a, const pd_link *b) {
    const pd_seq *first = PD_OWNER(a, pd_seq, link), *second = PD_OWNER(b, pd_seq, link);
    if (first->job->priority != second->job->priority) return first->job->priority < second->job->priority;
    return pd_seq_is_older(first, second);
}

static bool arrived_before(const pd_link *a, const pd_link *b) {
    return pd_seq_is_older(PD_OWNER(a, pd_seq, age_link), PD_OWNER(b, pd_seq, age_link));
}

/* New requests go to the end and preempted ones near the front, so this searches from both. */
static void insert_sorted(pd_list *list, pd_link *link, bool (*before)(const pd_link *, const pd_link *)) {
    pd_link *front = list->first, *back = list->last;
    while (front && !before(link, front)) {
        if (!before(link, back)) {
            front = back->next;
            break;
        }
        front = front->next;
        back = back->previous;
    }
    pd_list_insert(list, link, front);
}

static const pd_tenant *least_served_in_queue(const pd_queue *queue) {
    const pd_tenant *least = NULL;
    for (const pd_link *link = queue->active.first; link; link = link->next) {
        const pd_tenant *tenant = PD_OWNER(link, pd_tenant, link);
        if (tenant->waiting.first && (!least || tenant->served_tokens < least->served_tokens)) least = tenant;
    }
    return least;
}

void pd_queue_add(pd_queue *queue, pd_seq *seq) {
    pd_tenant *tenant = pd_tenant_of(queue, seq);
    if (!tenant->waiting.first) {
        const pd_tenant *least = least_served_in_queue(queue);
        uint64_t others = least ? least->served_tokens : queue->last_served;
        if (others > tenant->served_tokens + queue->credit_tokens)
            tenant->served_tokens = others - queue->credit_tokens;
    }
    if (tenant->n_seqs++ == 0) pd_list_append(&queue->active, &tenant->link);
    insert_sorted(&tenant->waiting, &seq->link, ranks_before);
    insert_sorted(&tenant->by_age, &seq->age_link, arrived_before);
    queue->n_waiting++;
}

static void unlink_waiting(pd_queue *queue, pd_seq *seq) {
    pd_tenant *tenant = pd_tenant_of(queue, seq);
    if (tenant->next_waiting == &seq->link) tenant->next_waiting = seq->link.next;
    if (tenant->by_age.first == &seq->age_link) tenant->n_bypasses = 0;
    pd_list_remove(&tenant->waiting, &seq->link);
    pd_list_remove(&tenant->by_age, &seq->age_link);
    queue->n_waiting--;
}

static void count_out(pd_queue *queue, pd_tenant *tenant) {
    if (--tenant->n_seqs == 0) pd_list_remove(&queue->active, &tenant->link);
}

void pd_queue_retire(pd_queue *queue, pd_seq *seq) {
    pd_tenant_of(queue, seq)->n_running--;
    count_out(queue, pd_tenant_of(queue, seq));
}

void pd_queue_remove(pd_queue *queue, pd_seq *seq) {
    unlink_waiting(queue, seq);
    count_out(queue, pd_tenant_of(queue, seq));
}

static bool oldest_is_due(const pd_tenant *tenant) { return tenant->n_bypasses >= PD_MAX_BYPASSES; }

void pd_queue_admit(pd_queue *queue, pd_seq *seq) {
    pd_tenant *tenant = pd_tenant_of(queue, seq);
    seq->shielded |= tenant->by_age.first == &seq->age_link && oldest_is_due(tenant);
    tenant->n_bypasses++;
    tenant->n_running++;
    queue->last_served = tenant->served_tokens;
    unlink_waiting(queue, seq);
}

const pd_seq *pd_queue_first(const pd_queue *queue) {
    const pd_tenant *tenant = least_served_in_queue(queue);
    if (!tenant) return NULL;
    return oldest_is_due(tenant) ? PD_OWNER(tenant->by_age.first, pd_seq, age_link)
                                 : PD_OWNER(tenant->waiting.first, pd_seq, link);
}

void pd_queue_begin_round(pd_queue *queue) {
    for (pd_link *link = queue->active.first; link; link = link->next) {
        pd_tenant *tenant = PD_OWNER(link, pd_tenant, link);
        tenant->prompts = (pd_list){0};
        tenant->next_waiting = tenant->waiting.first;
        tenant->offered_oldest = false;
    }
}

void pd_queue_note_prompt(pd_queue *queue, pd_seq *seq) {
    pd_list_append(&pd_tenant_of(queue, seq)->prompts, &seq->prompt_link);
}

void pd_queue_skip_tenant(pd_queue *queue, const pd_seq *seq) { pd_tenant_of(queue, seq)->next_waiting = NULL; }

pd_seq *pd_queue_next(pd_queue *queue, bool with_waiting) {
    pd_tenant *best = NULL;
    for (pd_link *link = queue->active.first; link; link = link->next) {
        pd_tenant *tenant = PD_OWNER(link, pd_tenant, link);
        bool has_work = tenant->prompts.first || (with_waiting && tenant->next_waiting);
        if (has_work && (!best || tenant->served_tokens < best->served_tokens)) best = tenant;
    }
    if (!best) return NULL;
    pd_link *link = pd_list_pop(&best->prompts);
    if (link) return PD_OWNER(link, pd_seq, prompt_link);
    if (oldest_is_due(best) && !best->offered_oldest) {
        best->offered_oldest = true;
        return PD_OWNER(best->by_age.first, pd_seq, age_link);
    }
    link = best->next_waiting;
    best->next_waiting = link->next;
    return PD_OWNER(link, pd_seq, link);
}
