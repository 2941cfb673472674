#ifndef PD_ENGINE_SESSIONS_STATS_H
#define PD_ENGINE_SESSIONS_STATS_H

#include <stdint.h>

/* Counters run from start-up. */
typedef struct {
    uint32_t n_sessions, n_pages, max_pages;
    uint64_t expired_sessions;
    uint64_t calls, rounds; /* calls of Attend that were answered, and the batches that they ran in */
    uint64_t keys, queries; /* tokens */
    uint64_t copied_pages;  /* on write */
    uint64_t refused_calls; /* for want of pages */
    uint64_t stateless_calls;
} pd_session_stats;

#endif
