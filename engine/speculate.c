/* A draft needs the sequence's last token, and the step after it needs to know how much of it was accepted. So drafting
 * gives up the overlap of steps, and each guess costs a row. Neither is paid on hope: while a sequence has no drafts,
 * the drafter guesses its tokens after the fact, and drafts begin once such guesses come true. */
#include "engine/speculate.h"

#include "base/math.h"
#include "engine/masks.h"
#include "engine/ngram.h"

#include <stdlib.h>

/* The weight of the latest token in a sequence's record. */
#define LEARNING_RATE 0.125F
/* Bounds on a draft's overhead. The least keeps a lucky guess from starting drafts. The most is for a step of several
 * sequences, which already has the kernels for several rows and loses only the overlap and the graph. */
#define MIN_OVERHEAD 0.12F
#define MAX_BATCH_OVERHEAD 0.2F

struct pd_speculator {
    pd_speculation_config config;
    pd_ngram_drafter ngram;
    pd_draft_costs costs;

    /* A round of questions to the drafter. */
    pd_draft *drafts;
    uint32_t *askers; /* their shares */
    int32_t *guesses;
    uint32_t n_drafts;
};

pd_speculator *pd_speculator_new(const pd_speculation_config *config, uint32_t max_seqs, pd_draft_costs costs) {
    PD_ASSERT(config->n_tokens <= PD_MAX_DRAFT_TOKENS);
    pd_speculator *speculator = malloc(sizeof *speculator);
    if (!speculator) return NULL;
    *speculator = (pd_speculator){
        .config = *config,
        .ngram = pd_ngram_drafter_of(config->min_match, config->max_match),
        .costs = {PD_MAX(costs.overhead, MIN_OVERHEAD), costs.doubling_rows},
        .drafts = calloc(max_seqs, sizeof(pd_draft)),
        .askers = calloc(max_seqs, sizeof(uint32_t)),
        .guesses = calloc((size_t)max_seqs * config->n_tokens, sizeof(int32_t)),
    };
    if (!config->drafter) speculator->config.drafter = &speculator->ngram.drafter;
    if (speculator->drafts && speculator->askers && speculator->guesses) return speculator;
    pd_speculator_free(speculator);
    return NULL;
}

void pd_speculator_free(pd_speculator *speculator) {
    if (!speculator) return;
    free(speculator->drafts);
    free(speculator->askers);
    free(speculator->guesses);
    free(speculator);
}

/* ---------------------------------------------------------------- asking the drafter */

static void ask(pd_speculator *speculator, const pd_flight *flight, uint32_t share, uint32_t n_guesses) {
    const pd_seq *seq = flight->shares[share].seq;
    uint32_t i = speculator->n_drafts++;
    speculator->askers[i] = share;
    speculator->drafts[i] = (pd_draft){seq->slot, seq->table.tokens, seq->table.n_tokens,
                                       speculator->guesses + (size_t)i * speculator->config.n_tokens, n_guesses};
}

/* Ends the round, and returns how many drafts it has. */
static uint32_t take_answers(pd_speculator *speculator) {
    uint32_t n_drafts = speculator->n_drafts;
    if (n_drafts) speculator->config.drafter->propose(speculator->config.drafter, speculator->drafts, n_drafts);
    speculator->n_drafts = 0;
    return n_drafts;
}

/* ---------------------------------------------------------------- what pays */

static bool is_small(const pd_speculator *speculator, const pd_flight *flight) {
    return flight->n_shares <= speculator->config.max_seqs;
}

/* The chance at which a guess gives as many tokens for its time as the step's own rows do. */
static float break_even(const pd_speculator *speculator, const pd_flight *flight) {
    return (float)flight->n_shares / (float)(flight->n_shares + speculator->costs.doubling_rows);
}

typedef struct {
    uint32_t n_guesses; /* that are likelier than that */
    float gain;         /* the tokens that they promise beyond the price of their rows */
} prospect;

static prospect weigh(const pd_speculator *speculator, const pd_flight *flight, const pd_seq *seq, uint32_t most) {
    const float price = break_even(speculator, flight);
    prospect sum = {0};
    for (float chance = 1; sum.n_guesses < PD_MIN(most, speculator->config.n_tokens); sum.n_guesses++) {
        chance *= seq->guessed.accuracy;
        if (chance <= price) break;
        sum.gain += chance - price;
    }
    return sum;
}

static bool pays(const pd_speculator *speculator, const pd_flight *flight, float gain) {
    float overhead = speculator->costs.overhead;
    return gain >= (float)flight->n_shares * (flight->n_shares > 1 ? PD_MIN(overhead, MAX_BATCH_OVERHEAD) : overhead);
}

bool pd_speculation_awaits(const pd_scheduler *s, const pd_flight *flight) {
    if (!is_small(s->speculator, flight)) return false;
    float gain = 0;
    for (const pd_share *share = flight->shares; share < flight->shares + flight->n_shares; share++) {
        const pd_seq *seq = share->seq;
        if (share->n_drafts) return true;
        if (share->samples && pd_seq_is_runnable(seq))
            gain += seq->guessed.coverage * weigh(s->speculator, flight, seq, PD_MAX_DRAFT_TOKENS).gain;
    }
    return pays(s->speculator, flight, gain);
}

/* ---------------------------------------------------------------- drafting */

/* The rows of a draft share their rules, so it stops where min_tokens does. */
static uint32_t permitted_guesses(const pd_share *share) {
    const pd_seq *seq = share->seq;
    const pd_job *job = seq->job;
    if (!share->samples || share->n_tokens > 1 || seq->table.n_tokens != pd_seq_known(seq) - 1) return 0;
    return (seq->n_sampled <= job->min_tokens ? job->min_tokens : job->max_tokens) - seq->n_sampled;
}

/* Nothing follows an ending token, so there is no use in a row for it. */
static uint32_t usable_guesses(const pd_seq *seq, const pd_draft *draft) {
    uint32_t count = 0;
    while (count < draft->n_guesses && pd_job_ending_reason(seq->job, draft->guesses[count]) == PD_FINISH_NONE) count++;
    return seq->constraint ? pd_seq_count_allowed(seq, draft->guesses, count) : count;
}

static uint32_t spare_rows(const pd_scheduler *s, const pd_flight *flight) {
    uint32_t n_tokens = 0, n_logit_rows = 0;
    for (const pd_share *share = flight->shares; share < flight->shares + flight->n_shares; share++) {
        n_tokens += share->n_tokens;
        n_logit_rows += share->n_scored + share->samples;
    }
    uint32_t budget = PD_MIN(s->limits.max_tokens, s->decode_step_tokens);
    return PD_MIN(budget - PD_MIN(budget, n_tokens), s->limits.max_logit_rows - n_logit_rows);
}

/* The guesses lie behind the table's tokens, where nothing else looks. Nobody is preempted for their pages. */
static uint32_t attach(pd_scheduler *s, pd_flight *flight, uint32_t index, const int32_t *guesses, uint32_t count) {
    pd_share *share = &flight->shares[index];
    pd_seq *seq = share->seq;
    if (!pd_kv_grow(&s->cache, &seq->table, seq->n_scheduled + count))
        count = seq->table.room_tokens - seq->n_scheduled;
    memcpy(seq->table.tokens + seq->table.n_tokens, guesses, count * sizeof *guesses);
    share->n_drafts = s->step_seqs[index].n_drafts = count;
    s->step_seqs[index].n_tokens += count;
    pd_tenant_of(&s->queue, seq)->served_tokens += count;
    return count;
}

void pd_speculation_add_drafts(pd_scheduler *s, pd_flight *flight) {
    pd_speculator *speculator = s->speculator;
    uint32_t n_spare = is_small(speculator, flight) ? spare_rows(s, flight) : 0;
    if (!n_spare) return;
    for (uint32_t i = 0; i < flight->n_shares; i++) {
        const pd_share *share = &flight->shares[i];
        uint32_t n_guesses = weigh(speculator, flight, share->seq, permitted_guesses(share)).n_guesses;
        if (n_guesses) ask(speculator, flight, i, n_guesses);
    }
    uint32_t n_drafts = take_answers(speculator);
    float gain = 0;
    for (uint32_t i = 0; i < n_drafts; i++) {
        pd_draft *draft = &speculator->drafts[i];
        const pd_seq *seq = flight->shares[speculator->askers[i]].seq;
        draft->n_guesses = usable_guesses(seq, draft);
        gain += weigh(speculator, flight, seq, draft->n_guesses).gain;
    }
    if (!pays(speculator, flight, gain)) return;
    for (uint32_t i = 0; i < n_drafts; i++) {
        const pd_draft *draft = &speculator->drafts[i];
        n_spare -= attach(s, flight, speculator->askers[i], draft->guesses, PD_MIN(draft->n_guesses, n_spare));
    }
}

/* ---------------------------------------------------------------- learning */

static void learn(float *share, bool happened) { *share += LEARNING_RATE * ((float)happened - *share); }

static void note_guess(pd_seq *seq, bool made, bool right) {
    learn(&seq->guessed.coverage, made);
    if (made) learn(&seq->guessed.accuracy, right);
}

static void review_draft(pd_scheduler *s, const pd_share *share, uint32_t n_accepted) {
    for (uint32_t i = 0; i < share->n_drafts && i <= n_accepted; i++) note_guess(share->seq, true, i < n_accepted);
    s->counters.drafts++;
    s->counters.draft_tokens += share->n_drafts;
    s->counters.accepted_tokens += n_accepted;
    for (uint32_t i = 0; i < n_accepted; i++) s->counters.accepted_at[i]++;
}

void pd_speculation_review(pd_scheduler *s, const pd_flight *flight, const pd_seq_result *results) {
    pd_speculator *speculator = s->speculator;
    if (!is_small(speculator, flight)) return;
    for (uint32_t i = 0; i < flight->n_shares; i++) {
        const pd_share *share = &flight->shares[i];
        if (share->n_drafts)
            review_draft(s, share, results[i].n_accepted);
        else if (share->samples && share->seq->state != PD_SEQ_ENDING)
            ask(speculator, flight, i, 1);
    }
    uint32_t n_drafts = take_answers(speculator);
    for (uint32_t i = 0; i < n_drafts; i++) {
        const pd_draft *draft = &speculator->drafts[i];
        const pd_share *share = &flight->shares[speculator->askers[i]];
        int32_t token = results[speculator->askers[i]].rows[share->n_scored].token;
        note_guess(share->seq, draft->n_guesses, draft->n_guesses && draft->guesses[0] == token);
    }
}
