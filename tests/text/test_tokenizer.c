/* What the comparisons with Hugging Face cannot reach through their driver. */
#include "base/file.h"
#include "base/math.h"
#include "tests/support/check.h"
#include "text/tokenizer.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { A, B, SPACE, AB };

static pd_tokenizer *load(void) {
    static const char json[] =
        "{\"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false},"
        " \"model\": {\"merges\": [\"a b\"], \"vocab\": {\"a\": 0, \"b\": 1, \"Ġ\": 2, \"ab\": 3}}}";
    char folder[] = "/tmp/paged-tokenizer-XXXXXX", path[64];
    CHECK(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/tokenizer.json", folder);
    CHECK_OK(pd_file_replace(path, json, strlen(json), &check_error));
    pd_tokenizer *tokenizer = NULL;
    pd_status status = pd_tokenizer_load(folder, &tokenizer, &check_error);
    unlink(path);
    rmdir(folder);
    CHECK_OK(status);
    return tokenizer;
}

TEST(encoding_appends_and_a_failure_adds_nothing) {
    pd_tokenizer *tokenizer = load();
    pd_encode_options two = {.max_tokens = 2};
    pd_tokens tokens = {0};
    CHECK_OK(pd_tokenizer_encode(tokenizer, pd_str_of("abb"), two, &tokens, &check_error));
    CHECK_EQ(pd_tokenizer_encode(tokenizer, pd_str_of("a a"), two, &tokens, &check_error), PD_TOO_LARGE);
    CHECK_EQ(pd_tokenizer_encode(tokenizer, pd_str_of("a\xc3"), two, &tokens, &check_error), PD_INVALID);
    CHECK_CONTAINS(check_error.message, "not valid UTF-8 at byte 1");
    CHECK_OK(pd_tokenizer_encode(tokenizer, (pd_str){0}, two, &tokens, &check_error));
    CHECK_OK(pd_tokenizer_encode(tokenizer, pd_str_of(" a"), two, &tokens, &check_error));

    const int32_t want[] = {AB, B, SPACE, A};
    CHECK_EQ(tokens.count, PD_COUNT(want));
    CHECK(memcmp(tokens.ids, want, sizeof want) == 0);
    pd_tokens_free(&tokens);
    pd_tokenizer_free(tokenizer);
}

/* Returns the tokenizer if all went well. */
static void *encode_repeatedly(void *tokenizer) {
    const int32_t want[] = {AB, SPACE, B, AB, A};
    bool right = true;
    for (int i = 0; i < 2000 && right; i++) {
        pd_tokens tokens = {0};
        right = pd_tokenizer_encode(tokenizer, pd_str_of("ab baba"), (pd_encode_options){0}, &tokens, NULL) == PD_OK &&
                tokens.count == PD_COUNT(want) && memcmp(tokens.ids, want, sizeof want) == 0;
        pd_tokens_free(&tokens);
    }
    return right ? tokenizer : NULL;
}

TEST(threads_share_a_tokenizer) {
    pd_tokenizer *tokenizer = load();
    pthread_t threads[4];
    void *results[PD_COUNT(threads)];
    for (size_t i = 0; i < PD_COUNT(threads); i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, encode_repeatedly, tokenizer), 0);
    for (size_t i = 0; i < PD_COUNT(threads); i++) pthread_join(threads[i], &results[i]);
    for (size_t i = 0; i < PD_COUNT(threads); i++) CHECK(results[i] == tokenizer);
    pd_tokenizer_free(tokenizer);
}
