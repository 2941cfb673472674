/* A drafter without a model: it finds where a sequence's last tokens stood before, and guesses what followed there. */
#ifndef PD_ENGINE_NGRAM_H
#define PD_ENGINE_NGRAM_H

#include "engine/drafter.h"

typedef struct {
    pd_drafter drafter;
    uint32_t min_match, max_match; /* in tokens */
} pd_ngram_drafter;

/* The longest match wins, and the latest among equals. */
pd_ngram_drafter pd_ngram_drafter_of(uint32_t min_match, uint32_t max_match);

#endif
