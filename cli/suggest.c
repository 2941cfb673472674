#include "cli/suggest.h"

#include "base/math.h"

#include <stdint.h>
#include <string.h>

enum { MAX_LENGTH = 63, MIN_FRAGMENT = 3 };

/* Insertions, deletions, replacements and swaps of neighbours. */
static size_t edit_distance(pd_str a, pd_str b) {
    uint8_t cost[MAX_LENGTH + 1][MAX_LENGTH + 1];
    for (size_t i = 0; i <= a.size; i++) {
        for (size_t j = 0; j <= b.size; j++) {
            if (!i || !j) {
                cost[i][j] = (uint8_t)(i + j);
                continue;
            }
            int best = PD_MIN(cost[i - 1][j], cost[i][j - 1]) + 1;
            best = PD_MIN(best, cost[i - 1][j - 1] + (a.data[i - 1] != b.data[j - 1]));
            if (i > 1 && j > 1 && a.data[i - 1] == b.data[j - 2] && a.data[i - 2] == b.data[j - 1])
                best = PD_MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = (uint8_t)best;
        }
    }
    return cost[a.size][b.size];
}

void pd_suggestion_offer(pd_suggestion *suggestion, const char *name) {
    pd_str typed = suggestion->typed, offered = pd_str_of(name);
    if (typed.size > MAX_LENGTH || offered.size > MAX_LENGTH) return;
    size_t distance = edit_distance(typed, offered);
    bool is_fragment = typed.size >= MIN_FRAGMENT && memmem(name, offered.size, typed.data, typed.size);
    if (!is_fragment && distance > PD_MAX(typed.size, offered.size) / 3) return;
    if (suggestion->best && distance >= suggestion->distance) return;
    suggestion->best = name;
    suggestion->distance = distance;
}
