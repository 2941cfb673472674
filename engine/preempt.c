#include "engine/scheduler_state.h"

#include "base/math.h"

enum { PREEMPTIONS_UNTIL_SHIELDED = 4 };

static bool is_staying(const pd_seq *seq) { return seq->state == PD_SEQ_RUNNING && !pd_seq_is_spent(seq); }

static uint32_t pages_of(const pd_scheduler *s, const pd_seq *seq) {
    return pd_kv_table_pages(&seq->table, &s->cache.shape);
}

/* Counts what each tenant will still hold after the steps in flight, and returns the room that there will be then. */
static pd_room survey(pd_scheduler *s) {
    for (pd_link *link = s->queue.active.first; link; link = link->next) {
        pd_tenant *tenant = PD_OWNER(link, pd_tenant, link);
        tenant->n_slots = tenant->n_pages = 0;
    }
    pd_room room = {s->n_free_slots, pd_available_pages(s) + pd_kv_pool_usage(s->cache.pool).n_lingering};
    for (const pd_seq *seq = pd_seq_of(s->running.first); seq; seq = pd_seq_of(seq->link.next)) {
        if (is_staying(seq)) {
            pd_tenant *tenant = pd_tenant_of(&s->queue, seq);
            tenant->n_slots++;
            tenant->n_pages += pages_of(s, seq);
            room.n_pages += pd_kv_freed_by_settling(&s->cache, &seq->table, seq->n_scheduled);
        } else {
            room.n_slots++;
            room.n_pages += pd_kv_freed_by_detaching(&s->cache, &seq->table);
        }
    }
    return room;
}

static uint32_t holding(const pd_scheduler *s, const pd_seq *seq, bool in_slots) {
    const pd_tenant *tenant = pd_tenant_of(&s->queue, seq);
    return in_slots ? tenant->n_slots : tenant->n_pages;
}

/* Stalled readers go first; then those of the tenant that holds the most, the lowest priority and the newest. */
static bool goes_before(const pd_scheduler *s, const pd_seq *a, const pd_seq *b, bool in_slots) {
    if (a->job->orders.paused != b->job->orders.paused) return a->job->orders.paused;
    if (a->shielded != b->shielded) return b->shielded;
    if (!a->shielded) {
        uint32_t held_by_a = holding(s, a, in_slots), held_by_b = holding(s, b, in_slots);
        if (held_by_a != held_by_b) return held_by_a > held_by_b;
        if (a->job->priority != b->job->priority) return a->job->priority > b->job->priority;
    }
    return pd_seq_is_older(b, a);
}

static pd_seq *choose_victim(const pd_scheduler *s, bool in_slots) {
    pd_seq *victim = NULL;
    for (pd_seq *seq = pd_seq_of(s->running.first); seq; seq = pd_seq_of(seq->link.next))
        if (is_staying(seq) && (!victim || goes_before(s, seq, victim, in_slots))) victim = seq;
    return victim;
}

static void preempt(pd_scheduler *s, pd_seq *victim, pd_room *room) {
    pd_tenant *tenant = pd_tenant_of(&s->queue, victim);
    tenant->n_slots--;
    tenant->n_pages -= pages_of(s, victim);
    room->n_slots++;
    room->n_pages += pd_kv_freed_by_detaching(&s->cache, &victim->table) -
                     pd_kv_freed_by_settling(&s->cache, &victim->table, victim->n_scheduled);
    if (!victim->job->orders.paused) victim->shielded |= ++victim->n_preemptions >= PREEMPTIONS_UNTIL_SHIELDED;
    s->counters.preemptions++;
    pd_seq_requeue(s, victim);
}

void pd_preempt_for_running(pd_scheduler *s, uint32_t n_pages) {
    pd_room room = survey(s);
    for (pd_seq *victim; room.n_pages < n_pages && (victim = choose_victim(s, false));) {
        if (pd_seq_is_runnable(victim))
            n_pages -= pd_kv_pages_to_grow(&s->cache, &victim->table, victim->n_scheduled + 1);
        preempt(s, victim, &room);
    }
}

/* The exchange must leave the victim's tenant no worse off than the other, or the two would take turns for ever. */
static bool must_yield(const pd_scheduler *s, const pd_seq *victim, const pd_seq *seq, pd_room needed, bool in_slots) {
    if (victim->job->orders.paused) return true;
    if (victim->shielded) return false;
    uint32_t gained = in_slots ? needed.n_slots : needed.n_pages, lost = in_slots ? 1 : pages_of(s, victim);
    return holding(s, seq, in_slots) + gained <= holding(s, victim, in_slots) - lost;
}

void pd_preempt_for_waiting(pd_scheduler *s, const pd_seq *seq, pd_room needed) {
    if (!pd_queue_is_contended(&s->queue) && !s->n_paused_running) return;
    pd_room room = survey(s);
    while (room.n_slots < needed.n_slots || room.n_pages < needed.n_pages) {
        bool in_slots = room.n_slots < needed.n_slots;
        pd_seq *victim = choose_victim(s, in_slots);
        if (!victim || !must_yield(s, victim, seq, needed, in_slots)) return;
        preempt(s, victim, &room);
    }
}
