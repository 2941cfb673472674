/* The engine without its thread: the test says when a step is queued, when it ends and when events are read. */
#ifndef PD_TESTS_ENGINE_SIM_H
#define PD_TESTS_ENGINE_SIM_H

#include "engine/core.h"
#include "engine/ledger.h"
#include "tests/engine/client.h"
#include "tests/engine/fake_stepper.h"

typedef struct {
    fake_config device;
    pd_engine_config engine;
    uint32_t host_pages, store_pages, staging_pages;
} sim_config;

typedef struct {
    bool hollow;
    pd_stepper *stepper;
    pd_core core;
    pd_ledger ledger;
    uint64_t n_read;
    void (*receive)(const pd_engine_event *event); /* client_receive, unless changed */
} sim;

/* One full group of `n_pages` usable pages of four tokens, no tiers, and limits that seldom bind. */
sim_config sim_default_config(uint32_t n_pages);
/* A hollow device with the pages and budgets of a GPU. */
sim_config sim_large_config(uint32_t pool_tokens, uint32_t max_seqs);
sim *sim_new(const sim_config *config);
void sim_free(sim *s);

pd_request_id sim_submit_request(sim *s, const pd_request *request);
/* Works out the client's answer first. */
void sim_submit(sim *s, client *c);
void sim_cancel(sim *s, client *c);
void sim_cancel_choice(sim *s, client *c, uint32_t choice);
void sim_set_paused(sim *s, client *c, bool paused);

/* Each audits the pool afterwards. */
bool sim_launch(sim *s);
bool sim_collect(sim *s);
void sim_read_events(sim *s);
/* As the engine's thread does: fills the pipeline, ends one step, reports. False once nothing is left to do. */
bool sim_turn(sim *s);
void sim_run(sim *s);

static inline pd_engine_stats sim_stats(const sim *s) { return pd_core_stats(&s->core); }

#endif
