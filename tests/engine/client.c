#include "tests/engine/client.h"

#include "base/math.h"
#include "tests/support/check.h"

#include <math.h>
#include <string.h>

void client_init(client *c, uint32_t text, uint32_t n_prompt, uint32_t max_tokens) {
    *c = (client){0};
    for (uint32_t i = 0; i < n_prompt; i++) c->choices[0].tokens[i] = (int32_t)(pd_random_at(text, i) % TOY_SAMPLED);
    c->request = (pd_request){
        .prompt = c->choices[0].tokens,
        .n_prompt = n_prompt,
        .n_choices = 1,
        .max_tokens = max_tokens,
        .eos_tokens = &c->eos,
        .stop_tokens = &c->stop,
        .sampling = {.biases = &c->bias, .repetition_penalty = 1, .top_p = 1},
        .user = c,
    };
}

void client_constrain(client *c, uint64_t seed) {
    c->constraint = toy_constraint_of(seed);
    c->request.constraint = &c->constraint.base;
}

static bool one_in(pd_rng *rng, uint32_t n) { return pd_rng_below(rng, n) == 0; }

static void randomise_rules(client *c, pd_rng *rng) {
    pd_request *r = &c->request;
    c->eos = (int32_t)pd_rng_below(rng, TOY_SAMPLED);
    c->stop = (int32_t)pd_rng_below(rng, TOY_SAMPLED);
    c->bias = (pd_logit_bias){(int32_t)pd_rng_below(rng, TOY_SAMPLED), one_in(rng, 2) ? -INFINITY : 1};
    r->n_eos_tokens = 1;
    r->ignore_eos = one_in(rng, 2);
    r->n_stop_tokens = one_in(rng, 4);
    r->min_tokens = one_in(rng, 3) ? pd_rng_below(rng, r->max_tokens + 1) : 0;
    r->n_choices = one_in(rng, 3) ? 1 + pd_rng_below(rng, CLIENT_MAX_CHOICES) : 1;
    r->prompt_logprobs = one_in(rng, 6);
    r->priority = one_in(rng, 3) ? (int32_t)pd_rng_below(rng, 3) - 1 : 0;
    r->sampling.n_biases = one_in(rng, 4);
    r->sampling.temperature = one_in(rng, 2) ? 1 : 0;
    r->sampling.presence_penalty = one_in(rng, 4) ? 1 : 0;
    r->sampling.n_top = one_in(rng, 4) ? -1 : 0;
    r->sampling.seed = pd_rng_next(rng);
    if (one_in(rng, 3)) client_constrain(c, pd_rng_next(rng));
}

void client_init_random(client *c, pd_rng *rng, const client *earlier, uint32_t n_earlier, uint32_t max_tokens,
                        uint32_t n_tenants) {
    static const char *const scopes[] = {"", "a", "b"};
    uint32_t n_prompt = 1 + pd_rng_below(rng, max_tokens), room = max_tokens - n_prompt;
    client_init(c, pd_rng_below(rng, 6), n_prompt, pd_rng_below(rng, (one_in(rng, 3) ? room : PD_MIN(room, 12)) + 1));
    randomise_rules(c, rng);
    pd_request *r = &c->request;
    r->tenant = pd_rng_below(rng, n_tenants);
    r->cache_scope = pd_str_of(scopes[r->tenant % PD_COUNT(scopes)]);
    r->cache_salt = pd_str_of(one_in(rng, 8) ? "a" : "");

    int32_t *prompt = c->choices[0].tokens;
    if (n_earlier && one_in(rng, 2)) { /* a conversation's next turn */
        const client *before = &earlier[pd_rng_below(rng, n_earlier)];
        uint32_t n_shared = PD_MIN(n_prompt, before->request.n_prompt + before->choices[0].n_output);
        for (uint32_t i = 0; i < n_shared; i++) prompt[i] = before->choices[0].tokens[i] % TOY_BAD_LOGITS;
    }
    if (one_in(rng, 3)) prompt[pd_rng_below(rng, n_prompt)] = (int32_t)pd_rng_below(rng, TOY_SAMPLED);
    if (one_in(rng, 30)) prompt[pd_rng_below(rng, n_prompt)] = TOY_BAD_KEYS;
    if (one_in(rng, 40)) prompt[n_prompt - 1] = TOY_BAD_LOGITS;
}

/* ---------------------------------------------------------------- the right answer */

static uint64_t state_at(const pd_kv_layout *layout, const uint64_t *states, int32_t token, uint32_t position) {
    uint64_t context = 0;
    for (uint32_t g = 0; g < layout->n_groups; g++)
        for (uint32_t key = toy_first_key(layout->windows[g], position); key < position; key++) context += states[key];
    return toy_state(context, token, position);
}

static uint32_t mask_at(const client *c, uint64_t place) {
    const pd_request *r = &c->request;
    if (!r->constraint) return UINT32_MAX;
    uint32_t endings = (uint32_t)(r->n_eos_tokens && !r->ignore_eos) << c->eos | (uint32_t)(r->n_stop_tokens > 0)
                                                                                     << c->stop;
    return toy_output_state(place) == PD_OUTPUT_INCOMPLETE ? toy_mask(place) & ~endings : toy_mask(place) | endings;
}

static pd_sample_result predict_token(const client *c, uint32_t index, uint64_t state, uint64_t history,
                                      uint64_t place) {
    const pd_request *r = &c->request;
    pd_logit_bias biases[3] = {c->bias};
    pd_sampling sampling = r->sampling;
    sampling.seed += index;
    sampling.biases = biases;
    sampling.n_biases = r->sampling.n_biases > 0;
    if (c->choices[index].n_output < r->min_tokens) {
        if (r->n_eos_tokens && !r->ignore_eos) biases[sampling.n_biases++] = (pd_logit_bias){c->eos, -INFINITY};
        if (r->n_stop_tokens) biases[sampling.n_biases++] = (pd_logit_bias){c->stop, -INFINITY};
    }
    return toy_sample(state, &sampling, history, mask_at(c, place));
}

static void predict_choice(client *c, uint32_t index, const pd_kv_layout *layout) {
    const pd_request *r = &c->request;
    client_choice *choice = &c->choices[index];
    uint64_t states[CLIENT_MAX_TOKENS], history = 0, place = c->constraint.places[0];
    if (index) memcpy(choice->tokens, r->prompt, r->n_prompt * sizeof(int32_t));
    for (uint32_t at = 0; choice->reason == PD_FINISH_NONE; at++) {
        states[at] = state_at(layout, states, choice->tokens[at], at);
        history += toy_history_term(choice->tokens[at], at < r->n_prompt);
        if (at + 1 < r->n_prompt) {
            choice->logprobs[at + 1] = toy_score(states[at], choice->tokens[at + 1]).logprob;
            continue;
        }
        if (r->max_tokens) {
            pd_sample_result next = predict_token(c, index, states[at], history, place);
            choice->tokens[at + 1] = next.token;
            choice->logprobs[at + 1] = next.logprob;
            choice->n_output++;
            place = toy_next_place(place, next.token);
            if (r->constraint && toy_output_state(place) == PD_OUTPUT_FINISHED) choice->reason = PD_FINISH_CONSTRAINT;
            if (r->n_stop_tokens && next.token == c->stop) choice->reason = PD_FINISH_STOP_TOKEN;
            if (r->n_eos_tokens && !r->ignore_eos && next.token == c->eos) choice->reason = PD_FINISH_EOS;
        }
        if (choice->reason == PD_FINISH_NONE && choice->n_output == r->max_tokens) choice->reason = PD_FINISH_LENGTH;
    }
}

void client_predict(client *c, const pd_kv_layout *layout) {
    const pd_request *r = &c->request;
    for (uint32_t i = 0; i < r->n_choices; i++) predict_choice(c, i, layout);
    bool last_is_only_scored = r->prompt_logprobs && !r->max_tokens && r->n_prompt > 1;
    for (uint32_t i = 0; i < r->n_prompt - last_is_only_scored; i++) c->must_fail |= r->prompt[i] == TOY_BAD_KEYS;
    c->must_fail |= r->max_tokens && r->prompt[r->n_prompt - 1] == TOY_BAD_LOGITS;
}

/* ---------------------------------------------------------------- events */

static bool all_closed(const client *c) {
    for (uint32_t i = 0; i < c->request.n_choices; i++)
        if (!c->choices[i].closed) return false;
    return true;
}

void client_note_cancelled_choice(client *c, uint32_t choice) {
    c->choices[choice].closed = true;
    c->over |= all_closed(c);
}

static void receive_output(client *c, const pd_engine_event *event) {
    const pd_request *r = &c->request;
    CHECK(event->choice < r->n_choices && !c->must_fail);
    client_choice *choice = &c->choices[event->choice];
    CHECK(!choice->closed);
    CHECK_EQ(c->n_scores, r->prompt_logprobs ? r->n_prompt - 1 : 0);
    if (event->kind == PD_EVENT_TOKEN) {
        uint32_t at = r->n_prompt + choice->n_received;
        CHECK(choice->n_received < choice->n_output);
        CHECK_EQ(event->index, choice->n_received++);
        CHECK_EQ(event->token, choice->tokens[at]);
        CHECK_EQ(event->logprobs != NULL, r->sampling.n_top >= 0);
        if (event->logprobs) CHECK_NEAR(event->logprobs->logprob, choice->logprobs[at], 0);
    } else {
        CHECK_EQ(choice->n_received, choice->n_output);
        choice->closed = true;
    }
    CHECK_EQ(event->reason, choice->n_received == choice->n_output ? choice->reason : PD_FINISH_NONE);
}

void client_receive(const pd_engine_event *event) {
    client *c = event->user;
    CHECK(event->id == c->id && !c->over);
    if (event->kind == PD_EVENT_ERROR) {
        CHECK(event->ends_request && event->error);
        pd_status status = event->error->status;
        CHECK(c->must_fail || status == PD_DEVICE || (c->may_lack_memory && status == PD_NO_MEMORY));
        c->over = true;
        return;
    }
    CHECK_EQ(c->started, event->kind != PD_EVENT_STARTED);
    if (event->kind == PD_EVENT_STARTED) {
        c->started = true;
        c->n_cached_tokens = event->n_cached_tokens;
        CHECK(c->n_cached_tokens < c->request.n_prompt);
    } else if (event->kind == PD_EVENT_PROMPT_LOGPROB) {
        CHECK(c->request.prompt_logprobs && event->index < c->request.n_prompt);
        CHECK_EQ(event->index, ++c->n_scores);
        CHECK_EQ(event->token, c->request.prompt[event->index]);
        CHECK_NEAR(event->logprobs->logprob, c->choices[0].logprobs[event->index], 0);
    } else {
        receive_output(c, event);
    }
    CHECK_EQ(event->n_cached_tokens, c->n_cached_tokens);
    c->over = all_closed(c);
    CHECK_EQ(event->ends_request, c->over);
}

uint32_t client_sharable_tokens(const client *c, const client *all, uint32_t n_all) {
    uint32_t longest = 0;
    for (const client *other = all; other < all + n_all; other++) {
        if (other == c || other->request.tenant != c->request.tenant ||
            other->request.cache_salt.size != c->request.cache_salt.size)
            continue;
        for (uint32_t i = 0; i < other->request.n_choices; i++) {
            uint32_t n = 0, most = PD_MIN(c->request.n_prompt, other->request.n_prompt + other->choices[i].n_output);
            while (n < most && c->request.prompt[n] == other->choices[i].tokens[n]) n++;
            longest = PD_MAX(longest, n);
        }
    }
    return longest;
}
