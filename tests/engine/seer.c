#include "tests/engine/seer.h"

#include <string.h>

/* The answer that starts with the draft's tokens, or NULL. */
static const int32_t *find_answer(const seer *s, const pd_draft *draft) {
    for (const client *c = s->clients; c < s->clients + s->n_clients; c++) {
        if (c->over) continue;
        for (const client_choice *choice = c->choices; choice < c->choices + c->request.n_choices; choice++)
            if (memcmp(choice->tokens, draft->tokens, draft->n_tokens * sizeof *draft->tokens) == 0)
                return choice->tokens;
    }
    return NULL;
}

static void propose(pd_drafter *drafter, pd_draft *drafts, uint32_t n_drafts) {
    seer *s = (seer *)drafter;
    for (pd_draft *draft = drafts; draft < drafts + n_drafts; draft++) {
        PD_ASSERT(draft->n_guesses > 0 && draft->n_tokens + draft->n_guesses <= CLIENT_MAX_TOKENS);
        const int32_t *answer = find_answer(s, draft);
        if (!answer) draft->n_guesses = 0;
        for (uint32_t i = 0; i < draft->n_guesses; i++) {
            bool errs = pd_rng_below(&s->rng, 100) < s->error_percent;
            draft->guesses[i] = errs ? (int32_t)pd_rng_below(&s->rng, TOY_VOCAB) : answer[draft->n_tokens + i];
        }
    }
}

seer seer_of(const client *clients, uint32_t n_clients, uint32_t error_percent, uint64_t seed) {
    return (seer){{propose}, clients, n_clients, error_percent, {.seed = seed}};
}
