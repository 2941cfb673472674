/* There is no index. A search reads four bytes for each token of which attention reads kilobytes. */
#include "engine/ngram.h"

#include "base/math.h"

/* How many tokens up to `end` equal the draft's last ones. */
static uint32_t match_length(const pd_draft *draft, uint32_t end, uint32_t most) {
    uint32_t length = 0;
    while (length < most && draft->tokens[end - 1 - length] == draft->tokens[draft->n_tokens - 1 - length]) length++;
    return length;
}

/* Where the best match ends, or 0. */
static uint32_t find_match(const pd_ngram_drafter *ngram, const pd_draft *draft) {
    uint32_t best = 0, needed = ngram->min_match;
    int32_t last = draft->tokens[draft->n_tokens - 1];
    for (uint32_t end = draft->n_tokens - 1; end >= needed && needed <= ngram->max_match; end--) {
        if (draft->tokens[end - 1] != last) continue;
        uint32_t length = match_length(draft, end, PD_MIN(end, ngram->max_match));
        if (length < needed) continue;
        best = end;
        needed = length + 1;
    }
    return best;
}

static void propose(pd_drafter *drafter, pd_draft *drafts, uint32_t n_drafts) {
    for (pd_draft *draft = drafts; draft < drafts + n_drafts; draft++) {
        uint32_t end = find_match((const pd_ngram_drafter *)drafter, draft), period = draft->n_tokens - end;
        if (!end) draft->n_guesses = 0;
        /* A match close to the end is a loop, and the guesses go round it. */
        for (uint32_t i = 0; i < draft->n_guesses; i++) draft->guesses[i] = draft->tokens[end + i % period];
    }
}

pd_ngram_drafter pd_ngram_drafter_of(uint32_t min_match, uint32_t max_match) {
    return (pd_ngram_drafter){{propose}, min_match, max_match};
}
