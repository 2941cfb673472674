#include "text/grammar/nfa.h"

#include <string.h>

void pd_nfa_init(pd_nfa *nfa, pd_work *work) {
    *nfa = (pd_nfa){.work = work};
    pd_languages_init(&nfa->languages, work);
    PD_PUSH(work, nfa->edges, {0});
    pd_nfa_new_rule(nfa);
    pd_nfa_new_state(nfa, 0); /* so that no state in use is mistaken for PD_ACCEPTED */
}

void pd_nfa_free(pd_nfa *nfa) {
    pd_work_free(nfa->work, nfa->languages.states.at);
    pd_work_free(nfa->work, nfa->languages.arcs.at);
    pd_work_free(nfa->work, nfa->states.at);
    pd_work_free(nfa->work, nfa->edges.at);
    pd_interner_free(nfa->work, &nfa->spellings);
}

static uint32_t new_state(pd_nfa *nfa, uint32_t rule) {
    pd_work_spend(nfa->work, 8);
    PD_PUSH(nfa->work, nfa->states, {.rule = rule, .limit = PD_NO_LIMIT, .is_text = rule == 0});
    return nfa->states.n - 1;
}

uint32_t pd_nfa_new_rule(pd_nfa *nfa) { return new_state(nfa, nfa->n_rules++); }
uint32_t pd_nfa_new_state(pd_nfa *nfa, uint32_t sibling) { return new_state(nfa, nfa->states.at[sibling].rule); }

void pd_nfa_add_edge(pd_nfa *nfa, uint32_t from, pd_edge edge) {
    pd_work_spend(nfa->work, 4);
    edge.next = nfa->states.at[from].first_edge;
    nfa->states.at[from].first_edge = nfa->edges.n;
    PD_PUSH(nfa->work, nfa->edges, edge);
}

void pd_nfa_add_bytes(pd_nfa *nfa, uint32_t from, const char *bytes, pd_move_kind kind, uint32_t target) {
    for (const uint8_t *byte = (const uint8_t *)bytes; *byte; byte++)
        pd_nfa_add_edge(nfa, from, (pd_edge){.low = *byte, .high = *byte, .kind = kind, .target = target});
}

void pd_nfa_add_free(pd_nfa *nfa, uint32_t from, uint32_t target) {
    pd_nfa_add_edge(nfa, from, (pd_edge){.kind = PD_EDGE_FREE, .target = target});
}

uint32_t pd_nfa_text(pd_nfa *nfa, const char *text, uint32_t next) {
    for (size_t i = strlen(text); i--;) {
        uint32_t state = pd_nfa_new_state(nfa, next);
        pd_nfa_add_bytes(nfa, state, (char[]){text[i], 0}, PD_MOVE_PLAIN, next);
        next = state;
    }
    return next;
}

uint32_t pd_nfa_call(pd_nfa *nfa, uint32_t value, uint32_t next) {
    uint32_t state = pd_nfa_new_state(nfa, next);
    for (uint32_t i = nfa->states.at[value].first_edge; i; i = nfa->edges.at[i].next) {
        pd_edge call = nfa->edges.at[i];
        call.after_call = next;
        pd_nfa_add_edge(nfa, state, call);
    }
    return state;
}

uint32_t pd_nfa_spaced(pd_nfa *nfa, uint32_t state) {
    pd_nfa_add_edge(nfa, state, (pd_edge){.low = '\t', .high = '\n', .kind = PD_MOVE_SPACE, .target = state});
    pd_nfa_add_bytes(nfa, state, "\r ", PD_MOVE_SPACE, state);
    return state;
}

/* Pruning. A state is live if its rule can be finished from it. */

typedef struct {
    uint32_t edge, source, next;
} waiter;

typedef struct {
    bool *is_live;
    uint32_t *first_waiter; /* by state: the edges that need it to be live */
    PD_VECTOR(waiter) waiters;
    pd_ids fresh;
} liveness;

static bool leads_on(const liveness *l, const pd_edge *edge) {
    if (edge->kind == PD_MOVE_RETURN || edge->kind == PD_MOVE_RETURN_BEFORE) return true;
    return l->is_live[edge->target] && (edge->kind != PD_MOVE_CALL || l->is_live[edge->after_call]);
}

static bool can_be_written(const pd_edge *edge, const bool writable[256]) {
    for (uint32_t byte = edge->low; byte <= edge->high; byte++)
        if (writable[byte]) return true;
    return edge->kind == PD_EDGE_FREE || edge->low == PD_END_OF_REPLY;
}

static void consider(pd_nfa *nfa, liveness *l, uint32_t source, const pd_edge *edge) {
    if (l->is_live[source] || !leads_on(l, edge)) return;
    l->is_live[source] = true;
    PD_PUSH(nfa->work, l->fresh, source);
}

static void wait_for(pd_nfa *nfa, liveness *l, uint32_t state, uint32_t source, const pd_edge *edge) {
    PD_PUSH(nfa->work, l->waiters, {(uint32_t)(edge - nfa->edges.at), source, l->first_waiter[state]});
    l->first_waiter[state] = l->waiters.n - 1;
}

static void find_live(pd_nfa *nfa, liveness *l, const bool writable[256]) {
    PD_PUSH(nfa->work, l->waiters, {0});
    for (uint32_t state = 0; state < nfa->states.n; state++) PD_FOR_EDGES(edge, nfa, state) {
            if (!can_be_written(edge, writable)) continue;
            consider(nfa, l, state, edge);
            if (l->is_live[state]) break;
            wait_for(nfa, l, edge->target, state, edge);
            if (edge->kind == PD_MOVE_CALL) wait_for(nfa, l, edge->after_call, state, edge);
        }
    while (l->fresh.n)
        for (uint32_t i = l->first_waiter[l->fresh.at[--l->fresh.n]]; i; i = l->waiters.at[i].next)
            consider(nfa, l, l->waiters.at[i].source, &nfa->edges.at[l->waiters.at[i].edge]);
}

void pd_nfa_prune(pd_nfa *nfa, const bool writable[256]) {
    pd_work *work = nfa->work;
    pd_work_spend(work, (size_t)nfa->edges.n * 4);
    liveness l = {.is_live = pd_work_alloc(work, nfa->states.n, sizeof *l.is_live),
                  .first_waiter = pd_work_alloc(work, nfa->states.n, sizeof *l.first_waiter)};
    find_live(nfa, &l, writable);
    for (uint32_t state = 0; state < nfa->states.n; state++)
        for (uint32_t *link = &nfa->states.at[state].first_edge; *link;) {
            pd_edge *edge = &nfa->edges.at[*link];
            if (l.is_live[state] && leads_on(&l, edge))
                link = &edge->next;
            else
                *link = edge->next;
        }
    pd_work_free(work, l.is_live);
    pd_work_free(work, l.first_waiter);
    pd_work_free(work, l.waiters.at);
    pd_work_free(work, l.fresh.at);
}
