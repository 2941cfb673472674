/* A constraint made of hashes: what it allows depends on every token that it has accepted, so one that is a token
 * behind, or was rolled back wrongly, changes the output. */
#ifndef PD_TESTS_ENGINE_TOY_CONSTRAINT_H
#define PD_TESTS_ENGINE_TOY_CONSTRAINT_H

#include "engine/constraint.h"
#include "tests/engine/toy_model.h"

enum { TOY_PLACES = PD_MAX_DRAFT_TOKENS + 1 };

typedef struct {
    pd_constraint base;
    uint64_t places[TOY_PLACES]; /* a ring */
    uint32_t n_accepted, furthest;
    uint32_t n_calls, failing_call; /* of fill_mask and accept, counted from 1; 0 for none */
} toy_constraint;

toy_constraint toy_constraint_of(uint64_t seed);

uint64_t toy_next_place(uint64_t place, int32_t token);
/* It allows more tokens than a client can ban. */
uint32_t toy_mask(uint64_t place);
pd_output_state toy_output_state(uint64_t place);

#endif
