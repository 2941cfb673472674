/* The masks that are made ahead of time: those of the states from which walking a trie would take long.
 *
 * Near a string's maximum length, only short enough tokens may come, and how short depends on the state to which each
 * leads. So a stored mask is a few layers, each of the tokens that need the same room beyond their own length. */
#ifndef PD_TEXT_GRAMMAR_MASKS_H
#define PD_TEXT_GRAMMAR_MASKS_H

#include "text/grammar/determinize.h"
#include "text/grammar/vocabulary.h"

typedef struct {
    uint32_t mask; /* its number in `words` */
    int32_t extra; /* a token is allowed if count + its characters + extra <= the state's room */
    bool is_last;
} pd_mask_layer;

typedef struct {
    uint32_t first_layer[PD_N_TRIES]; /* 0: walk that trie */
    int32_t room;
} pd_state_masks;

typedef struct {
    pd_state_masks *of_state;
    pd_mask_layer *layers;
    uint32_t *words;
} pd_stored_masks;

/* `out` starts zeroed. Its arrays come from malloc, and are the caller's also after a failure. */
void pd_store_masks(pd_work *work, const pd_draft_machine *draft, const pd_vocabulary *vocabulary,
                    pd_stored_masks *out);

#endif
