/* Times grammars for bench/masks.py, which writes the cases and prints the figures. Each line of the input is a case:
 * its kind, its value, and replies as lists of token ids. Without replies, random ones are drawn. */
#include "text/grammar.h"
#include "base/json_reader.h"
#include "base/math.h"
#include "base/random.h"
#include "bench/require.h"

#include <string.h>
#include <time.h>

enum { N_RANDOM_REPLIES = 8, MAX_RANDOM_TOKENS = 100, SWEEP_BYTES = 8 << 20 };

static uint32_t n_words, *mask;
static char *sweep;

/* This thread's, so that a busy machine matters less. Reading it costs a fraction of a microsecond. */
static double cpu_microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec * 1e-3;
}

static int32_t draw(pd_rng *rng) {
    uint32_t n_allowed = 0, word = 0;
    for (uint32_t i = 0; i < n_words; i++) n_allowed += (uint32_t)__builtin_popcount(mask[i]);
    uint32_t left = pd_rng_below(rng, n_allowed);
    for (; left >= (uint32_t)__builtin_popcount(mask[word]); word++) left -= (uint32_t)__builtin_popcount(mask[word]);
    uint32_t bits = mask[word];
    while (left--) bits &= bits - 1;
    return (int32_t)word * 32 + __builtin_ctz(bits);
}

/* Appends the time of each mask, with all else that the engine asks for a token. */
static void follow(pd_grammar *grammar, const json_t *tokens, pd_rng *rng, json_t *times) {
    pd_matcher *matcher = pd_matcher_new(grammar);
    bool goes_on = true;
    for (size_t i = 0; goes_on && i < (tokens ? json_array_size(tokens) : MAX_RANDOM_TOKENS); i++) {
        for (size_t at = 0; sweep && at < SWEEP_BYTES; at += 64) sweep[at]++;
        double start = cpu_microseconds();
        pd_matcher_fill_mask(matcher, mask);
        (void)pd_matcher_may_end(matcher);
        double spent = cpu_microseconds() - start;
        int32_t token = tokens ? (int32_t)json_integer_value(json_array_get(tokens, i)) : draw(rng);
        start = cpu_microseconds();
        PD_ASSERT(pd_matcher_accept(matcher, token));
        goes_on = !pd_matcher_may_end(matcher) || pd_matcher_may_continue(matcher);
        json_array_append_new(times, json_real(spent + cpu_microseconds() - start));
    }
    pd_matcher_free(matcher);
}

static json_t *measure(pd_grammar_cache *cache, const json_t *one) {
    pd_content_kind kind = (pd_content_kind)json_integer_value(json_object_get(one, "kind"));
    pd_grammar_spec spec = {.content = {.kind = kind, .value = json_object_get(one, "value"), .field = "value"}};
    pd_grammar *grammar = NULL;
    double start = cpu_microseconds();
    bool is_refused = pd_grammar_get(cache, &spec, 0, &grammar, &bench_error) != PD_OK;
    double compile_us = cpu_microseconds() - start;
    if (is_refused) return json_pack("{sfss}", "compile_us", compile_us, "refusal", bench_error.message);
    json_t *replies = json_object_get(one, "replies"), *times = json_array();
    pd_rng rng = {0};
    for (size_t i = 0; i < (replies ? json_array_size(replies) : N_RANDOM_REPLIES); i++)
        follow(grammar, json_array_get(replies, i), &rng, times);
    json_int_t size_bytes = (json_int_t)pd_grammar_size_bytes(grammar);
    pd_grammar_release(grammar);
    return json_pack("{sfsIso}", "compile_us", compile_us, "bytes", size_bytes, "masks_us", times);
}

int main(int argc, char **argv) {
    if (argc != 3) return bench_usage("bench_grammar TOKENIZER_FOLDER warm|cold < CASES");
    pd_tokenizer *tokenizer;
    REQUIRE(pd_tokenizer_load(argv[1], &tokenizer, &bench_error));
    pd_grammar_cache *cache = pd_grammar_cache_new(tokenizer, pd_tokenizer_size(tokenizer), PD_GRAMMAR_USUAL_MAX_BYTES);
    n_words = PD_DIV_UP(pd_tokenizer_size(tokenizer), 32);
    mask = calloc(n_words, sizeof *mask);
    if (strcmp(argv[2], "cold") == 0) sweep = calloc(SWEEP_BYTES, 1);
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        json_t *one;
        PD_ASSERT(pd_json_read((pd_str){line, (size_t)size}, JSON_ALLOW_NUL, &one, NULL) == PD_OK);
        json_t *result = measure(cache, one);
        json_dumpf(result, stdout, JSON_COMPACT);
        puts("");
        json_decref(result);
        json_decref(one);
    }
    free(line);
    pd_grammar_cache_free(cache);
    pd_tokenizer_free(tokenizer);
    return 0;
}
