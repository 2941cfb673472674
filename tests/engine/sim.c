#include "tests/engine/sim.h"

#include "tests/engine/fake_store.h"
#include "tests/support/check.h"

#include <stdlib.h>

sim_config sim_default_config(uint32_t n_pages) {
    return (sim_config){
        .device.layout = {.page_tokens = 4, .n_pages = n_pages + 1, .n_groups = 1},
        .device.limits = {8, 256, 16, CLIENT_MAX_TOKENS, TOY_VOCAB},
        .device.draft_costs.doubling_rows = 64,
        .engine = pd_engine_default_config(),
        .staging_pages = 4,
    };
}

sim_config sim_large_config(uint32_t pool_tokens, uint32_t max_seqs) {
    return (sim_config){
        .device.layout = {.page_tokens = 64, .n_pages = pool_tokens / 64 + 1, .n_groups = 1},
        .device.limits = {max_seqs, 8192, max_seqs, 131072, INT32_MAX},
        .device.hollow = true,
        .engine = pd_engine_default_config(),
    };
}

sim *sim_new(const sim_config *config) {
    sim *s = calloc(1, sizeof *s);
    CHECK(s);
    s->hollow = config->device.hollow;
    s->receive = client_receive;
    s->stepper = fake_stepper_new(&config->device);
    size_t page_bytes = s->stepper->layout.page_bytes;
    pd_engine_config engine = config->engine;
    engine.host_tier_bytes = config->host_pages * page_bytes;
    pd_kv_store *store = NULL;
    if (config->store_pages) store = fake_store_new(config->store_pages, page_bytes, config->device.seed);
    CHECK_OK(pd_core_init(&s->core, s->stepper, &engine, store, config->staging_pages, &check_error));
    CHECK(pd_ledger_init(&s->ledger, &engine, config->device.limits.max_seqs));
    return s;
}

void sim_free(sim *s) {
    pd_ledger_free(&s->ledger);
    pd_core_free(&s->core);
    fake_store_free(s->core.store);
    fake_stepper_free(s->stepper);
    free(s);
}

static void audit(sim *s) {
    CHECK(s->core.records.n_written - s->n_read <= s->core.records.capacity);
    if (s->hollow) return;
    pd_kv_pool_check(s->core.cache.pool);
    CHECK_OK(fake_stepper_audit(s->stepper, s->core.cache.pool, &check_error));
}

static void apply_orders(sim *s, pd_ledger_entry *entry) {
    pd_job *job = entry->job;
    if (entry->orders.dropped) pd_ledger_close(&s->ledger, entry);
    pd_scheduler_apply(s->core.scheduler, job, &entry->orders);
    audit(s);
}

pd_request_id sim_submit_request(sim *s, const pd_request *request) {
    pd_job *job;
    CHECK_OK(pd_job_check(request, s->stepper, &check_error));
    CHECK_OK(pd_job_new(request, s->stepper, &job, &check_error));
    pd_ledger_entry *entry = pd_ledger_open(&s->ledger, job, request->user);
    CHECK(entry);
    pd_request_id id = job->id;
    apply_orders(s, entry);
    return id;
}

void sim_submit(sim *s, client *c) {
    client_predict(c, &s->stepper->layout);
    c->id = sim_submit_request(s, &c->request);
}

static pd_ledger_entry *entry_of(const sim *s, const client *c) {
    pd_ledger_entry *entry = pd_ledger_find(&s->ledger, c->id);
    CHECK_EQ(entry == NULL, c->over);
    return entry;
}

void sim_cancel(sim *s, client *c) {
    pd_ledger_entry *entry = entry_of(s, c);
    if (!entry) return;
    c->over = entry->orders.dropped = true;
    apply_orders(s, entry);
}

void sim_cancel_choice(sim *s, client *c, uint32_t choice) {
    pd_ledger_entry *entry = entry_of(s, c);
    if (!entry || !pd_ledger_close_choice(&s->ledger, entry, choice)) return;
    client_note_cancelled_choice(c, choice);
    apply_orders(s, entry);
}

void sim_set_paused(sim *s, client *c, bool paused) {
    pd_ledger_entry *entry = entry_of(s, c);
    if (!entry) return;
    c->paused = entry->orders.paused = paused;
    apply_orders(s, entry);
}

bool sim_launch(sim *s) {
    bool launched;
    CHECK_OK(pd_core_launch(&s->core, pd_core_can_report(&s->core, s->n_read), &launched, &check_error));
    audit(s);
    return launched;
}

bool sim_collect(sim *s) {
    if (!pd_scheduler_steps_in_flight(s->core.scheduler)) return false;
    CHECK_OK(pd_core_collect(&s->core, &check_error));
    audit(s);
    return true;
}

void sim_read_events(sim *s) {
    while (s->n_read < s->core.records.n_written) {
        pd_engine_event event;
        pd_ledger_entry *entry = pd_ledger_translate(&s->ledger, pd_record_at(&s->core.records, s->n_read++), &event);
        if (!entry) continue;
        if (event.ends_request) apply_orders(s, entry);
        s->receive(&event);
    }
}

bool sim_turn(sim *s) {
    while (sim_launch(s) && pd_scheduler_steps_in_flight(s->core.scheduler) < PD_MAX_STEPS_IN_FLIGHT) {
    }
    bool moved = sim_collect(s) || pd_core_is_moving_pages(&s->core) || s->n_read < s->core.records.n_written;
    sim_read_events(s);
    return moved;
}

void sim_run(sim *s) {
    for (uint32_t turn = 0; sim_turn(s); turn++)
        if (turn > 1000000) FAIL("the engine keeps working and never finishes");
    /* Here the engine's thread would sleep until the next order. */
    CHECK(!sim_stats(s).has_work);
}
