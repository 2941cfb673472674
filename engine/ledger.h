/* The owner's own record of the open requests: it gives out ids, bounds the queue, and turns records into events. No
 * other thread touches it, which is why a cancelled request falls silent at once. */
#ifndef PD_ENGINE_LEDGER_H
#define PD_ENGINE_LEDGER_H

#include "engine/engine.h"
#include "engine/job.h"
#include "engine/record.h"

typedef struct {
    pd_job *job; /* NULL in an unused entry */
    void *user;
    uint32_t generation, next_unused;
    uint32_t n_open; /* choices that have neither finished nor been cancelled */
    uint32_t n_cached_tokens;
    bool started;
    pd_job_orders orders; /* `cancelled` has the finished choices too */
} pd_ledger_entry;

typedef struct {
    uint32_t n_requests;
    uint64_t n_tokens;
} pd_backlog;

typedef struct {
    pd_ledger_entry *entries;
    uint32_t n_entries, capacity;
    uint32_t first_unused; /* n_entries if there is none */

    pd_backlog limit, queued; /* of requests that have not started */
    pd_backlog *queued_by_tenant;
    uint32_t n_tenants;
    uint32_t max_seqs, n_started_choices;
} pd_ledger;

bool pd_ledger_init(pd_ledger *ledger, const pd_engine_config *config, uint32_t max_seqs);
void pd_ledger_free(pd_ledger *ledger);

pd_status pd_ledger_check_room(const pd_ledger *ledger, const pd_request *request, pd_error *err);
/* Sets the job's id. NULL without memory. An entry stays where it is only until the next call of this. */
pd_ledger_entry *pd_ledger_open(pd_ledger *ledger, pd_job *job, void *user);
/* NULL for a void id. */
pd_ledger_entry *pd_ledger_find(const pd_ledger *ledger, pd_request_id id);
/* Sets orders.dropped if that was the last. Returns false if the choice was not open. */
bool pd_ledger_close_choice(pd_ledger *ledger, pd_ledger_entry *entry, uint32_t choice);
/* Makes the id void. */
void pd_ledger_close(pd_ledger *ledger, pd_ledger_entry *entry);

/* Returns the entry whose event it has filled in, or NULL if the owner no longer wants the record. */
pd_ledger_entry *pd_ledger_translate(pd_ledger *ledger, const pd_record *record, pd_engine_event *event);

#endif
