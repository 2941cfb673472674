#include "engine/engine.h"

#include "base/math.h"
#include "engine/ledger.h"
#include "engine/loop.h"
#include "kvcache/disk.h"

#include <stdlib.h>

/* Staging for a disk tier: enough to keep its threads busy, and little enough to pin in a moment. */
enum { STAGING_BYTES = 128 << 20, MIN_STAGING_PAGES = 8, MAX_STAGING_PAGES = 2 * PD_KV_STORE_DEPTH };

struct pd_engine {
    pd_stepper *stepper;
    pd_kv_store *disk;
    pd_sessions *sessions;
    pd_core core;
    pd_loop *loop;
    pd_ledger ledger;

    /* From the first call of pd_engine_next_event until it returns false. */
    bool is_reading;
    uint64_t n_read, n_readable;
    const pd_error *failure;
    uint32_t n_failed_entries;
};

pd_engine_config pd_engine_default_config(void) {
    return (pd_engine_config){
        .prefix_caching = true,
        .decode_step_tokens = 2048,
        .n_tenants = 1,
        .max_queued_requests = 16384,
        .max_queued_tokens = 32 << 20,
        .disk_tier_bytes = (uint64_t)32 << 30,
    };
}

static pd_status start(pd_engine *engine, const pd_engine_config *config, pd_error *err) {
    pd_stepper *stepper = engine->stepper;
    size_t page_bytes = stepper->layout.page_bytes;
    if (!config->n_tenants || !config->decode_step_tokens)
        return pd_fail(err, PD_INVALID, "the engine needs a tenant and a token budget");
    if (!config->prefix_caching && (config->host_tier_bytes || config->disk_dir))
        return pd_fail(err, PD_INVALID, "the host and disk tiers need prefix caching");
    if (!pd_engine_max_request_tokens(engine))
        return pd_fail(err, PD_INVALID, "the KV pool is too small for a single token");
    if (!pd_ledger_init(&engine->ledger, config, stepper->limits.max_seqs)) return pd_fail_no_memory(err);
    if (config->disk_dir)
        PD_TRY(pd_kv_disk_open(config->disk_dir, config->disk_tier_bytes, page_bytes, &engine->disk, err));
    size_t staging_pages = PD_MAX(MIN_STAGING_PAGES, PD_MIN(STAGING_BYTES / page_bytes, MAX_STAGING_PAGES));
    PD_TRY(pd_core_init(&engine->core, stepper, config, engine->disk, (uint32_t)staging_pages, err));
    if (config->sessions.attender) {
        PD_TRY(pd_sessions_new(&config->sessions, stepper->layout.n_pages - 1, &engine->sessions, err));
        pd_scheduler_lend_to(engine->core.scheduler, pd_sessions_lender(engine->sessions));
    }
    PD_TRY(pd_loop_start(&engine->core, &engine->loop, err));
    if (engine->sessions)
        pd_kv_lender_set_wake(pd_sessions_lender(engine->sessions), PD_LENDER_OWNER, pd_loop_nudge, engine->loop);
    return PD_OK;
}

pd_status pd_engine_new(pd_stepper *stepper, const pd_engine_config *config, pd_engine **out, pd_error *err) {
    pd_engine *engine = calloc(1, sizeof *engine);
    if (!engine) return pd_fail_no_memory(err);
    engine->stepper = stepper;
    pd_status status = start(engine, config, err);
    if (status == PD_OK)
        *out = engine;
    else
        pd_engine_free(engine);
    return status;
}

void pd_engine_free(pd_engine *engine) {
    if (!engine) return;
    if (engine->sessions) pd_kv_lender_set_wake(pd_sessions_lender(engine->sessions), PD_LENDER_OWNER, NULL, NULL);
    if (engine->loop) pd_loop_stop(engine->loop);
    pd_sessions_free(engine->sessions);
    pd_kv_disk_close(engine->disk);
    pd_core_free(&engine->core);
    pd_ledger_free(&engine->ledger);
    free(engine);
}

void pd_engine_set_wake(pd_engine *engine, void (*wake)(void *context), void *context) {
    pd_loop_set_wake(engine->loop, wake, context);
}

pd_sessions *pd_engine_sessions(pd_engine *engine) { return engine->sessions; }

uint32_t pd_engine_max_request_tokens(const pd_engine *engine) {
    return pd_engine_fitting_tokens(&engine->stepper->layout, &engine->stepper->limits);
}

pd_engine_stats pd_engine_get_stats(pd_engine *engine) {
    pd_engine_stats stats = pd_loop_stats(engine->loop);
    if (engine->sessions) pd_sessions_add_stats(engine->sessions, &stats);
    return stats;
}

const pd_error *pd_engine_failure(pd_engine *engine) {
    const pd_error *failure = pd_loop_failure(engine->loop);
    return failure || !engine->sessions ? failure : pd_sessions_failure(engine->sessions);
}

/* ---------------------------------------------------------------- requests */

pd_status pd_engine_submit(pd_engine *engine, const pd_request *request, pd_request_id *id, pd_error *err) {
    PD_ASSERT(request->tenant < engine->ledger.n_tenants);
    const pd_error *failure = pd_engine_failure(engine);
    if (failure) return pd_fail(err, PD_UNAVAILABLE, "the engine has stopped: %s", failure->message);
    PD_TRY(pd_job_check(request, engine->stepper, err));
    PD_TRY(pd_ledger_check_room(&engine->ledger, request, err));
    pd_job *job;
    PD_TRY(pd_job_new(request, engine->stepper, &job, err));
    pd_ledger_entry *entry = pd_ledger_open(&engine->ledger, job, request->user);
    if (!entry) {
        pd_job_free(job);
        return pd_fail_no_memory(err);
    }
    *id = job->id;
    pd_loop_post(engine->loop, job, &entry->orders);
    return PD_OK;
}

static void send_orders(pd_engine *engine, pd_ledger_entry *entry) {
    pd_job *job = entry->job;
    if (entry->orders.dropped) pd_ledger_close(&engine->ledger, entry);
    pd_loop_post(engine->loop, job, &entry->orders);
}

void pd_engine_cancel(pd_engine *engine, pd_request_id id) {
    pd_ledger_entry *entry = pd_ledger_find(&engine->ledger, id);
    if (!entry) return;
    entry->orders.dropped = true;
    send_orders(engine, entry);
}

void pd_engine_cancel_choice(pd_engine *engine, pd_request_id id, uint32_t choice) {
    pd_ledger_entry *entry = pd_ledger_find(&engine->ledger, id);
    if (entry && pd_ledger_close_choice(&engine->ledger, entry, choice)) send_orders(engine, entry);
}

void pd_engine_set_paused(pd_engine *engine, pd_request_id id, bool paused) {
    pd_ledger_entry *entry = pd_ledger_find(&engine->ledger, id);
    if (!entry || entry->orders.paused == paused) return;
    entry->orders.paused = paused;
    send_orders(engine, entry);
}

/* ---------------------------------------------------------------- events */

static bool deliver(pd_engine *engine, const pd_record *record, pd_engine_event *event) {
    pd_ledger_entry *entry = pd_ledger_translate(&engine->ledger, record, event);
    if (entry && event->ends_request) send_orders(engine, entry);
    return entry;
}

static bool fail_next_request(pd_engine *engine, pd_engine_event *event) {
    while (engine->n_failed_entries < engine->ledger.n_entries) {
        const pd_job *job = engine->ledger.entries[engine->n_failed_entries++].job;
        if (job &&
            deliver(engine, &(pd_record){.id = job->id, .kind = PD_EVENT_ERROR, .error = engine->failure}, event))
            return true;
    }
    return false;
}

/* Reads only what had been published when the reading began. Whatever comes later brings its own wake-up. */
bool pd_engine_next_event(pd_engine *engine, pd_engine_event *event) {
    if (!engine->is_reading)
        engine->n_readable = pd_loop_exchange_records(engine->loop, engine->n_read, &engine->failure);
    engine->is_reading = true;
    while (engine->n_read < engine->n_readable)
        if (deliver(engine, pd_record_at(&engine->core.records, engine->n_read++), event)) return true;
    if (engine->failure && fail_next_request(engine, event)) return true;
    pd_loop_exchange_records(engine->loop, engine->n_read, &engine->failure);
    engine->is_reading = false;
    return false;
}
