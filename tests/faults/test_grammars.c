/* Grammars that run out of memory, or of the share of it that they are given. */
#include "base/file.h"
#include "base/json_reader.h"
#include "tests/faults/inject.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"
#include "text/grammar.h"

#include <limits.h>
#include <stdio.h>

enum { VOCAB_SIZE = 128 };

/* Token i is the ASCII character i. */
static pd_tokenizer *load_tokenizer(void) {
    const char *folder = check_scratch_dir();
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/tokenizer.json", folder);
    pd_buf file = {0};
    pd_buf_puts(&file,
                "{\"decoder\": {\"type\": \"Fuse\"}, \"model\": {\"type\": \"BPE\", \"merges\": [], \"vocab\": ");
    for (int i = 0; i < VOCAB_SIZE; i++) pd_buf_printf(&file, "%c\"\\u%04x\": %d", i ? ',' : '{', i ? i : 0xe9, i);
    pd_buf_puts(&file, "}}}");
    CHECK_OK(pd_file_replace(path, file.data, file.size, &check_error));
    pd_buf_free(&file);
    pd_tokenizer *tokenizer;
    CHECK_OK(pd_tokenizer_load(folder, &tokenizer, &check_error));
    return tokenizer;
}

static pd_grammar_spec spec_of(const char *schema) {
    pd_grammar_spec spec = {.content = {.kind = PD_CONTENT_SCHEMA, .field = "schema"}};
    CHECK_EQ(pd_json_read(pd_str_of(schema), 0, &spec.content.value, NULL), PD_OK);
    return spec;
}

static bool accepts(pd_grammar *grammar, const char *text) {
    pd_matcher *matcher = pd_matcher_new(grammar);
    while (*text && pd_matcher_accept(matcher, *text)) text++;
    bool is_accepted = !*text && pd_matcher_may_end(matcher);
    pd_matcher_free(matcher);
    return is_accepted;
}

TEST(a_lack_of_memory_is_reported_and_not_remembered) {
    pd_tokenizer *tokenizer = load_tokenizer();
    pd_grammar_spec spec =
        spec_of("{\"oneOf\": [{\"type\": \"string\", \"pattern\": \"^(?!b)[a-c]+$\", \"maxLength\": 3},"
                " {\"enum\": [1.5, [null], {\"a\": true}]}]}");
    int n_failures = 0;
    for (fault_sweep sweep = {.kind = FAULT_MEMORY, .name = "compiling"}; fault_next(&sweep);) {
        pd_grammar_cache *cache = pd_grammar_cache_new(tokenizer, VOCAB_SIZE, PD_GRAMMAR_USUAL_MAX_BYTES);
        pd_grammar *grammar = NULL;
        fault_expose(true);
        pd_status status = pd_grammar_get(cache, &spec, 0, &grammar, &check_error);
        fault_expose(false);
        n_failures += status != PD_OK;
        CHECK(status == PD_OK || (status == PD_NO_MEMORY && fault_fired()));
        if (status != PD_OK) CHECK_OK(pd_grammar_get(cache, &spec, 0, &grammar, &check_error));
        pd_grammar_cache_free(cache);
        CHECK(accepts(grammar, "\"abc\"") && accepts(grammar, "1.5") && accepts(grammar, "{\"a\": true}"));
        CHECK(!accepts(grammar, "\"b\"") && !accepts(grammar, "\"abca\"") && !accepts(grammar, "[]"));
        pd_grammar_release(grammar);
    }
    CHECK(n_failures > 100);
    json_decref(spec.content.value);
    pd_tokenizer_free(tokenizer);
}

TEST(grammars_in_use_hold_back_new_ones_and_scopes_share_none) {
    pd_tokenizer *tokenizer = load_tokenizer();
    pd_grammar_spec spec = spec_of("{}");
    pd_grammar_cache *cache = pd_grammar_cache_new(tokenizer, VOCAB_SIZE, 1 << 20);
    pd_grammar *held[1000], *again;
    uint32_t n_held = 0;
    while (pd_grammar_get(cache, &spec, n_held, &held[n_held], &check_error) == PD_OK) CHECK(++n_held < 1000);
    CHECK_EQ(check_error.status, PD_BUSY);
    CHECK_EQ(n_held, (1 << 20) / pd_grammar_size_bytes(held[0]) + 1);
    CHECK_OK(pd_grammar_get(cache, &spec, n_held - 1, &again, &check_error));
    CHECK(again == held[n_held - 1]);
    pd_grammar_release(again);
    for (uint32_t i = 0; i < n_held; i++) pd_grammar_release(held[i]);
    CHECK_OK(pd_grammar_get(cache, &spec, n_held, &again, &check_error));
    pd_grammar_release(again);
    pd_grammar_cache_free(cache);
    json_decref(spec.content.value);
    pd_tokenizer_free(tokenizer);
}
