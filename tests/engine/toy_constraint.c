#include "tests/engine/toy_constraint.h"

#include "base/math.h"

#include <stdlib.h>

enum { PLACES_PER_FINISH = 24 };

uint64_t toy_next_place(uint64_t place, int32_t token) { return pd_random_at(place, (uint64_t)token); }

pd_output_state toy_output_state(uint64_t place) {
    uint64_t kind = place % PLACES_PER_FINISH;
    return kind == 0 ? PD_OUTPUT_FINISHED : kind % 2 ? PD_OUTPUT_COMPLETE : PD_OUTPUT_INCOMPLETE;
}

uint32_t toy_mask(uint64_t place) {
    if (toy_output_state(place) == PD_OUTPUT_FINISHED) return 0;
    return (uint32_t)(place >> 32) | 0xfU << place % (TOY_SAMPLED - 3);
}

static uint64_t place_of(const toy_constraint *toy) { return toy->places[toy->n_accepted % TOY_PLACES]; }

static pd_constraint *copy(const pd_constraint *constraint) {
    toy_constraint *toy = malloc(sizeof *toy);
    if (!toy) return NULL;
    *toy = *(const toy_constraint *)constraint;
    return &toy->base;
}

static void free_copy(pd_constraint *constraint) { free(constraint); }

static bool fill_mask(pd_constraint *constraint, uint32_t *mask, uint32_t n_words) {
    toy_constraint *toy = (toy_constraint *)constraint;
    PD_ASSERT(n_words == 1);
    *mask = toy_mask(place_of(toy));
    return ++toy->n_calls != toy->failing_call;
}

static bool accept(pd_constraint *constraint, int32_t token) {
    toy_constraint *toy = (toy_constraint *)constraint;
    uint64_t place = place_of(toy);
    if (++toy->n_calls == toy->failing_call || !(toy_mask(place) >> token & 1)) return false;
    toy->places[++toy->n_accepted % TOY_PLACES] = toy_next_place(place, token);
    toy->furthest = PD_MAX(toy->furthest, toy->n_accepted);
    return true;
}

static void roll_back(pd_constraint *constraint, uint32_t n_tokens) {
    toy_constraint *toy = (toy_constraint *)constraint;
    PD_ASSERT(n_tokens <= toy->n_accepted);
    toy->n_accepted -= n_tokens;
    PD_ASSERT(toy->furthest - toy->n_accepted <= PD_MAX_DRAFT_TOKENS);
}

static pd_output_state state(const pd_constraint *constraint) {
    return toy_output_state(place_of((const toy_constraint *)constraint));
}

toy_constraint toy_constraint_of(uint64_t seed) {
    static const pd_constraint_ops ops = {copy, free_copy, fill_mask, accept, roll_back, state};
    uint64_t start = pd_random_at(seed, 0) | 1; /* odd, and so not finished */
    return (toy_constraint){.base = {&ops}, .places = {start}};
}
