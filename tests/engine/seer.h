/* A drafter that knows the clients' right answers, and errs at a chosen rate. */
#ifndef PD_TESTS_ENGINE_SEER_H
#define PD_TESTS_ENGINE_SEER_H

#include "engine/drafter.h"
#include "tests/engine/client.h"

typedef struct {
    pd_drafter base;
    const client *clients;
    uint32_t n_clients;
    uint32_t error_percent; /* of guesses, which are then any token at all */
    pd_rng rng;
} seer;

seer seer_of(const client *clients, uint32_t n_clients, uint32_t error_percent, uint64_t seed);

#endif
