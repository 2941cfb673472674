/* Guesses how sequences go on. A wrong guess costs time and nothing else, so a drafter owes the engine no accuracy.
 *
 * The engine's thread makes every call, with all the sequences of a step at once. It asks for the drafts of the next
 * step, and for single tokens that it compares with the output to learn whether drafts would pay. */
#ifndef PD_ENGINE_DRAFTER_H
#define PD_ENGINE_DRAFTER_H

#include <stdint.h>

typedef struct {
    uint32_t slot;         /* a drafter with state of its own keeps it by slot, and compares the tokens */
    const int32_t *tokens; /* the prompt and the output so far */
    uint32_t n_tokens;
    int32_t *guesses;   /* to fill in, with tokens of the vocabulary */
    uint32_t n_guesses; /* how many are wanted, at least 1; the drafter lowers it to how many it gives */
} pd_draft;

typedef struct pd_drafter pd_drafter;

/* The first member of an implementation's own state. */
struct pd_drafter {
    void (*propose)(pd_drafter *drafter, pd_draft *drafts, uint32_t n_drafts);
};

#endif
