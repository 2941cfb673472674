/* Answers one line of JSON with one line of JSON. tests/support/grammar_driver.py is the other side. */
#include "base/json_reader.h"
#include "base/random.h"
#include "text/grammar.h"

#include <stdio.h>
#include <stdlib.h>

static pd_tokenizer *tokenizer;
static pd_grammar_cache *cache;
static uint32_t vocab_size, *mask;

static json_t *failure(const pd_error *err) {
    const char *status = err->status == PD_INVALID       ? "invalid"
                         : err->status == PD_UNSUPPORTED ? "unsupported"
                                                         : "other";
    return json_pack("{ssss}", "status", status, "error", err->message);
}

static uint32_t number(const json_t *request, const char *key) {
    return (uint32_t)json_integer_value(json_object_get(request, key));
}

static void unload(void) {
    pd_grammar_cache_free(cache);
    pd_tokenizer_free(tokenizer);
    free(mask);
}

static json_t *load(const json_t *request) {
    pd_error err;
    unload();
    PD_ASSERT(pd_tokenizer_load(json_string_value(json_object_get(request, "load")), &tokenizer, &err) == PD_OK);
    vocab_size = pd_tokenizer_size(tokenizer) + 45; /* padded, and not to a whole word */
    cache = pd_grammar_cache_new(tokenizer, vocab_size, PD_GRAMMAR_USUAL_MAX_BYTES);
    mask = malloc((vocab_size + 31) / 32 * sizeof *mask);
    return json_object();
}

static bool is_allowed(uint32_t token) { return mask[token / 32] >> token % 32 & 1; }

/* The mask must be exactly the tokens that can be accepted. */
static void check_mask(pd_matcher *matcher) {
    for (uint32_t token = 0; token < (vocab_size + 31) / 32 * 32; token++) {
        bool is_accepted = pd_matcher_accept(matcher, (int32_t)token);
        PD_ASSERT(is_accepted == is_allowed(token));
        if (is_accepted) pd_matcher_roll_back(matcher, 1);
    }
}

static bool follows(pd_grammar *grammar, const json_t *tokens) {
    pd_matcher *matcher = pd_matcher_new(grammar);
    bool is_good = true;
    for (size_t i = 0; i < json_array_size(tokens) && is_good; i++) {
        json_int_t token = json_integer_value(json_array_get(tokens, i));
        pd_matcher_fill_mask(matcher, mask);
        is_good = pd_matcher_accept(matcher, (int32_t)token);
        PD_ASSERT(is_good == is_allowed((uint32_t)token));
    }
    is_good &= pd_matcher_may_end(matcher);
    pd_matcher_free(matcher);
    return is_good;
}

/* Now and then it prefers a token that closes something, so that samples end. -1 if none is allowed. */
static int32_t draw(pd_rng *rng, bool hurries) {
    uint32_t n_seen[2] = {0};
    int32_t drawn[2] = {-1, -1};
    for (uint32_t word = 0; word * 32 < vocab_size; word++)
        for (uint32_t bits = mask[word]; bits; bits &= bits - 1) {
            int32_t token = (int32_t)word * 32 + __builtin_ctz(bits);
            char first = pd_tokenizer_bytes(tokenizer, token).data[0];
            bool closes = hurries && (first == '"' || first == ']' || first == '}' || first == ',' || first == '<');
            if (pd_rng_below(rng, ++n_seen[closes]) == 0) drawn[closes] = token;
        }
    return drawn[n_seen[1] > 0];
}

/* The tokens of a random reply, or null if it does not end soon enough. */
static json_t *sample(pd_grammar *grammar, pd_rng *rng, bool checks_masks) {
    pd_matcher *matcher = pd_matcher_new(grammar);
    json_t *tokens = json_array();
    uint32_t patience = 2 + pd_rng_below(rng, 12);
    while (!pd_matcher_may_end(matcher) || (pd_matcher_may_continue(matcher) && pd_rng_below(rng, 3))) {
        pd_matcher_fill_mask(matcher, mask);
        if (checks_masks) check_mask(matcher);
        int32_t token = draw(rng, pd_rng_below(rng, patience) == 0);
        PD_ASSERT(pd_matcher_accept(matcher, token)); /* there are no dead ends */
        json_array_append_new(tokens, json_integer(token));
        if (json_array_size(tokens) < 600) continue;
        json_decref(tokens);
        tokens = json_null();
        break;
    }
    pd_matcher_free(matcher);
    return tokens;
}

static json_t *try_grammar(const json_t *request) {
    pd_grammar_spec spec = {
        .content = {number(request, "kind"), json_object_get(request, "value"), "field", number(request, "compact"),
                    number(request, "closed")},
    };
    pd_grammar *grammar;
    pd_error err;
    if (pd_grammar_get(cache, &spec, 0, &grammar, &err) != PD_OK) return failure(&err);
    json_t *verdicts = json_array(), *samples = json_array(), *replies = json_object_get(request, "replies");
    for (size_t i = 0; i < json_array_size(replies); i++)
        json_array_append_new(verdicts, json_boolean(follows(grammar, json_array_get(replies, i))));
    pd_rng rng = {0};
    for (uint32_t i = 0; i < number(request, "samples"); i++)
        json_array_append_new(samples, sample(grammar, &rng, i < 3 && !number(request, "unchecked")));
    json_int_t address = (json_int_t)(uintptr_t)grammar;
    pd_grammar_release(grammar);
    return json_pack("{sososI}", "verdicts", verdicts, "samples", samples, "address", address);
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        json_t *request;
        PD_ASSERT(pd_json_read((pd_str){line, (size_t)size}, JSON_ALLOW_NUL, &request, NULL) == PD_OK);
        json_t *reply = json_object_get(request, "load") ? load(request) : try_grammar(request);
        json_dumpf(reply, stdout, JSON_COMPACT);
        puts("");
        fflush(stdout);
        json_decref(reply);
        json_decref(request);
    }
    free(line);
    unload();
    return 0;
}
