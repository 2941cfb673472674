/* "schema", "regex", "choice" or "tools", and then that value; all but a regex are JSON. Random replies to whatever
 * compiles must meet no dead end, agree with their masks, and be what the reply's parser takes them for. */
#include "base/checksum.h"
#include "base/json_writer.h"
#include "base/math.h"
#include "base/random.h"
#include "base/utf8.h"
#include "server/generation/client_json.h"
#include "tests/fuzz/fuzz.h"
#include "text/grammar.h"

#include <string.h>

enum { SCHEMA, REGEX, CHOICE, TOOLS, N_KINDS };
enum { VOCAB_SIZE = 2048, N_REPLIES = 3, MAX_TOKENS = 100 };

static pd_tokenizer *tokenizer;
static pd_grammar_cache *cache;

static void add_token(pd_json *vocabulary, const char *spelling, int *n_tokens) {
    pd_json_int(pd_json_key(vocabulary, spelling), (*n_tokens)++);
}

/* Every byte, and so many runs of a few letters and marks that the masks of strings are stored. */
static void load_tokenizer(void) {
    static const char marks[] = "ab1 .-\"\\,:}]", *const words[] = {"é",        "😀",           "\":{\"",
                                                                    "</think>", "<tool_call>", "aaaaaaaaaaaaaab"};
    pd_buf file = {0}, spelling = {0};
    pd_buf_puts(&file, "{\"decoder\": {\"type\": \"ByteFallback\"}, \"model\": {\"type\": \"BPE\", \"byte_fallback\": "
                       "true, \"merges\": [], \"vocab\": {");
    pd_json vocabulary = {.out = &file};
    int n_tokens = 0;
    for (int byte = 0; byte < 256; byte++) {
        pd_buf_truncate(&spelling, 0);
        pd_buf_printf(&spelling, "<0x%02X>", byte);
        add_token(&vocabulary, spelling.data, &n_tokens);
    }
    for (size_t i = 0; i < PD_COUNT(words); i++) add_token(&vocabulary, words[i], &n_tokens);
    for (size_t number = 1; n_tokens < VOCAB_SIZE - 40; number++) {
        pd_buf_truncate(&spelling, 0);
        for (size_t left = number; left; left = (left - 1) / strlen(marks))
            pd_buf_putc(&spelling, marks[(left - 1) % strlen(marks)]);
        add_token(&vocabulary, spelling.data, &n_tokens);
    }
    pd_buf_puts(&file, "}}}");
    fuzz_put_file("tokenizer.json", pd_buf_str(&file));
    PD_ASSERT(pd_tokenizer_load(fuzz_folder(), &tokenizer, NULL) == PD_OK);
    cache = pd_grammar_cache_new(tokenizer, VOCAB_SIZE, PD_GRAMMAR_USUAL_MAX_BYTES);
    pd_buf_free(&file);
    pd_buf_free(&spelling);
}

/* The first allowed token from a random one on, or -1. Each that is tried must do as the mask says. */
static int32_t take_any(pd_matcher *matcher, pd_rng *rng) {
    uint32_t mask[VOCAB_SIZE / 32], first = pd_rng_below(rng, VOCAB_SIZE);
    pd_matcher_fill_mask(matcher, mask);
    for (uint32_t i = 0; i < VOCAB_SIZE; i++) {
        uint32_t token = (first + i) % VOCAB_SIZE;
        bool is_allowed = mask[token / 32] >> token % 32 & 1;
        if (is_allowed || i < 24) PD_ASSERT(pd_matcher_accept(matcher, (int32_t)token) == is_allowed);
        if (is_allowed) return (int32_t)token;
    }
    return -1;
}

static bool write_reply(pd_grammar *grammar, pd_rng *rng, pd_buf *text) {
    pd_matcher *matcher = pd_matcher_new(grammar);
    bool has_ended = false;
    for (int i = 0; i < MAX_TOKENS && !has_ended; i++) {
        int32_t token = take_any(matcher, rng);
        PD_ASSERT(token >= 0);
        if (pd_rng_below(rng, 8) == 0) {
            pd_matcher_roll_back(matcher, 1);
            continue;
        }
        pd_str bytes = pd_tokenizer_bytes(tokenizer, token);
        pd_buf_append(text, bytes.data, bytes.size);
        has_ended = pd_matcher_may_end(matcher) && (!pd_matcher_may_continue(matcher) || pd_rng_below(rng, 2));
    }
    pd_matcher_free(matcher);
    return has_ended;
}

static void check_reply(const pd_grammar_spec *spec, pd_str text) {
    PD_ASSERT(pd_utf8_valid(text));
    if (spec->content.kind == PD_CONTENT_SCHEMA) {
        json_t *value;
        json_error_t error;
        pd_status status =
            pd_json_read(text, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &value, &error);
        enum json_error_code code = json_error_code(&error); /* these two are Jansson's own limits */
        PD_ASSERT(status == PD_OK || code == json_error_null_byte_in_key || code == json_error_numeric_overflow);
        json_decref(value);
    }
    if (!spec->must_call) return;
    pd_reply_parser *parser = pd_reply_parser_new(spec->format, spec->thinking == PD_THINKING_STARTED);
    const pd_reply_event *events;
    size_t n_events;
    PD_ASSERT(pd_reply_parser_feed(parser, text, true, &events, &n_events) == PD_OK);
    for (size_t i = 0; i < n_events; i++) PD_ASSERT(events[i].kind != PD_REPLY_CONTENT);
    PD_ASSERT(pd_reply_parser_n_calls(parser) > 0);
    pd_reply_parser_free(parser);
}

/* As the server has checked them. */
static bool are_tools(const json_t *tools) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        pd_str name = pd_json_text(json_object_get(json_object_get(json_array_get(tools, i), "function"), "name"));
        if (!name.size || memchr(name.data, 0, name.size)) return false;
    }
    return json_array_size(tools) > 0;
}

void fuzz_one(pd_str input) {
    static const char *const kinds[] = {"schema", "regex", "choice", "tools"};
    pd_rng rng = {pd_checksum(input.data, input.size), 0};
    size_t kind = fuzz_next_choice(&input, kinds, N_KINDS);
    pd_str text = fuzz_next_part(&input);
    json_t *value = kind == REGEX ? json_stringn(text.data, text.size) : NULL;
    if (kind == N_KINDS || (!value && pd_gen_parse_json(text, &value, NULL) != PD_OK)) return;
    if (!cache) load_tokenizer();

    pd_grammar_spec spec = {.content = {.field = "field", .is_compact = pd_rng_below(&rng, 2)}};
    if (kind == TOOLS) {
        spec.tools = value;
        spec.format = (pd_reply_format){PD_TOOLS_HERMES + pd_rng_below(&rng, 2), PD_REASONING_THINK_TAGS};
        spec.thinking = pd_rng_below(&rng, 3);
        spec.must_call = pd_rng_below(&rng, 4);
    } else {
        spec.content.kind = PD_CONTENT_SCHEMA + kind;
        spec.content.value = value;
    }
    pd_grammar *grammar = NULL;
    pd_error err = {0};
    if ((kind != TOOLS || are_tools(value)) && fuzz_accepted(pd_grammar_get(cache, &spec, 0, &grammar, &err), &err))
        for (int i = 0; i < N_REPLIES; i++) {
            pd_buf reply = {0};
            if (write_reply(grammar, &rng, &reply)) check_reply(&spec, pd_buf_str(&reply));
            pd_buf_free(&reply);
        }
    pd_grammar_release(grammar);
    json_decref(value);
}
