/* Finds the name that a mistyped word was meant to be. Set `typed`, offer every name, then read `best`. */
#ifndef PD_CLI_SUGGEST_H
#define PD_CLI_SUGGEST_H

#include "base/buffer.h"

typedef struct {
    pd_str typed;
    const char *best; /* NULL while no name is close */
    size_t distance;
} pd_suggestion;

void pd_suggestion_offer(pd_suggestion *suggestion, const char *name);

#endif
