#include "base/math.h"
#include "base/random.h"
#include "base/utf8.h"
#include "tests/support/check.h"
#include "text/reply_parser.h"

#include <string.h>

static const pd_reply_format QWEN = {PD_TOOLS_HERMES, PD_REASONING_THINK_TAGS};
static const pd_reply_format LLAMA = {PD_TOOLS_LLAMA3_JSON, PD_REASONING_NONE};
static const pd_reply_format THINKER = {PD_TOOLS_NONE, PD_REASONING_THINK_TAGS};
static const pd_reply_format PLAIN = {PD_TOOLS_NONE, PD_REASONING_NONE};

/* Writes what a parser says as "[R]reasoning[C]content[N]name[A]arguments". */
typedef struct {
    pd_reply_parser *parser;
    pd_buf text;
    int last_kind;
    uint32_t n_calls;
} transcript;

static transcript begin(pd_reply_format format, bool in_reasoning) {
    transcript log = {.parser = pd_reply_parser_new(format, in_reasoning), .last_kind = -1};
    CHECK(log.parser);
    return log;
}

static void feed(transcript *log, const char *text, size_t size, bool is_last) {
    const pd_reply_event *events;
    size_t n_events;
    CHECK_EQ(pd_reply_parser_feed(log->parser, (pd_str){text, size}, is_last, &events, &n_events), PD_OK);
    for (size_t i = 0; i < n_events; i++) {
        pd_reply_event event = events[i];
        CHECK(event.text.size && pd_utf8_valid(event.text));
        log->n_calls += event.kind == PD_REPLY_CALL_NAME;
        if (event.kind >= PD_REPLY_CALL_NAME) CHECK_EQ(event.call_index + 1, log->n_calls);
        if ((int)event.kind != log->last_kind) pd_buf_printf(&log->text, "[%c]", "RCNA"[event.kind]);
        log->last_kind = (int)event.kind;
        pd_buf_append(&log->text, event.text.data, event.text.size);
    }
    CHECK_EQ(pd_reply_parser_n_calls(log->parser), log->n_calls);
}

static void end(transcript *log, const char *want) {
    CHECK_STR(pd_buf_str(&log->text).data, want);
    pd_buf_free(&log->text);
    pd_reply_parser_free(log->parser);
}

/* Cut once at every character, and at all of them. */
static void expect_from(pd_reply_format format, bool in_reasoning, const char *reply, const char *want) {
    size_t size = strlen(reply);
    transcript by_character = begin(format, in_reasoning);
    for (size_t cut = 0; cut <= size; cut += pd_utf8_char_size(reply[cut])) {
        check_context("%s, cut at %zu", reply, cut);
        transcript log = begin(format, in_reasoning);
        feed(&log, reply, cut, false);
        feed(&log, reply + cut, size - cut, true);
        end(&log, want);
        feed(&by_character, reply + cut, cut < size ? pd_utf8_char_size(reply[cut]) : 0, cut == size);
    }
    end(&by_character, want);
}

static void expect(pd_reply_format format, const char *reply, const char *want) {
    expect_from(format, false, reply, want);
}

static void expect_content(pd_reply_format format, const char *reply) {
    char want[256] = "[C]";
    CHECK(strlen(reply) < sizeof want - 3);
    expect(format, reply, strncat(want, reply, sizeof want - 4));
}

#define CALL(name, arguments) "<tool_call>\n{\"name\": \"" name "\", \"arguments\": " arguments "}\n</tool_call>"

TEST(other_text_is_content) {
    expect(QWEN, "", "");
    expect_content(QWEN, " \n a < b <tool <<think 日本語 </think> <think> </tool_call>\n");
    expect_content(QWEN, "\n\n");
    expect_content(QWEN, "<thi");
    expect_content(PLAIN, "<think>a</think>" CALL("f", "{}"));
    expect_content(THINKER, CALL("f", "{}"));
}

TEST(reasoning) {
    expect(QWEN, "\n<think>\n a\n\n</b \n</think>\n\n    code\n", "[R] a\n\n</b [C]    code\n");
    expect(QWEN, "<think>\n\n</think>\n\nhé", "[C]hé");
    expect(QWEN, "<think>cut short</thi", "[R]cut short</thi");
    expect(QWEN, "<think>" CALL("f", "{}") "</think>", "[R]" CALL("f", "{}"));
    expect(QWEN, "<think>a</think><think>b</think>", "[R]a[C]<think>b</think>");
    expect_from(THINKER, true, "a\n</think>\nb", "[R]a[C]b");
    expect_from(THINKER, true, "<think>\na</think>b", "[R]a[C]b");
    expect_from(THINKER, true, "</think>b", "[C]b");
}

TEST(hermes_calls) {
    expect(QWEN, "<think>r</think>\n\nc\n" CALL("f", "{\"a\": [1, {}]}") "\n" CALL("g", "{}") "\n",
           "[R]r[C]c[N]f[A]{\"a\": [1, {}]}[N]g[A]{}");
    expect(QWEN, CALL("f", "{\"a\": \"}\\\"</tool_call>é\"}"), "[N]f[A]{\"a\": \"}\\\"</tool_call>é\"}");
    expect(QWEN, "a\n" CALL("f", "{}") "\nb", "[C]a[N]f[A]{}[C]\nb");
    expect(QWEN, CALL("f", "{}") "\nb", "[N]f[A]{}[C]b");
    expect(QWEN, CALL("f", "{\"name\": \"g\"}"), "[N]f[A]{\"name\": \"g\"}");
}

TEST(common_slips_are_forgiven) {
    expect(QWEN, "<tool_call>{\"arguments\":{\"a\":1},\"id\":[7],\"name\":\"\\u00e9\"}</tool_call>",
           "[N]é[A]{\"a\":1}");
    expect(QWEN, "<tool_call>{\"name\": \"f\"}", "[N]f[A]{}");
    expect(QWEN, "<tool_call>{\"name\": \"f\"}<tool_call>{\"name\": \"g\"}</tool", "[N]f[A]{}[N]g[A]{}");
    expect(QWEN, CALL("f", "null"), "[N]f[A]{}");
    expect(QWEN, CALL("f", "\"{\\\"a\\\": 1}\""), "[N]f[A]{\"a\": 1}");
    expect(QWEN, CALL("f", "{\"a\": \"x\ny\"}"), "[N]f[A]{\"a\": \"x\\ny\"}");
}

TEST(malformed_calls_are_content) {
    static const char *const REPLIES[] = {
        "a\n<tool_call>\nnot json\n</tool_call>",
        "<tool_call>",
        "<tool_call>[]</tool_call>",
        "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": ",
        "<tool_call>{\"arguments\": {}}</tool_call>",
        "<tool_call>{\"name\": 1}</tool_call>",
        CALL("", "{}"),
        CALL("f", "{'a': 1}"),
        CALL("f", "{\"a\": 1"),
        CALL("f", "{}}"),
        CALL("f", "[1]"),
        CALL("f", "\"text\""),
    };
    for (size_t i = 0; i < PD_COUNT(REPLIES); i++) expect_content(QWEN, REPLIES[i]);
    expect(QWEN, "<tool_call>" CALL("f", "{}"), "[C]<tool_call>[N]f[A]{}");
}

TEST(llama_calls) {
    expect(LLAMA, "{\"name\": \"f\", \"parameters\": {\"a\": 1}}", "[N]f[A]{\"a\": 1}");
    expect(
        LLAMA,
        "<|python_tag|>{\"type\": \"function\", \"name\": \"f\", \"parameters\": {}}; {\"name\": \"g\", \"arguments\": {}}\n",
        "[N]f[A]{}[N]g[A]{}");
    expect(LLAMA, "Sure. <|python_tag|>{\"name\": \"f\", \"parameters\": {}}", "[C]Sure.[N]f[A]{}");
    expect_content(LLAMA, "{\"name\": \"Ada\"}");
    expect_content(LLAMA, " {\"name\": \"Ada\", \"parameters\": {}, \"age\": 36}");
    expect_content(LLAMA, "Write {\"name\": \"f\", \"parameters\": {}}");
    expect_content(LLAMA, "<|python_tag|>print(1)");
}

TEST(long_calls_stream) {
    pd_buf reply = {0}, want = {0};
    pd_buf_printf(&reply, "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"%*sé", PD_REPLY_CHECKED_SIZE - 8, "");
    pd_buf_printf(&want, "[N]f[A]%s", strstr(reply.data, "{\"a\""));
    transcript log = begin(QWEN, false);
    feed(&log, reply.data, reply.size, false);
    end(&log, want.data);
    expect(QWEN, reply.data, want.data);
    pd_buf_puts(&reply, "\" oops");
    pd_buf_puts(&want, "\" [C]oops");
    expect(QWEN, reply.data, want.data);
    pd_buf_free(&reply);
    pd_buf_free(&want);
}

TEST(cuts_never_matter) {
    static const char *const PIECES[] = {"<think>",
                                         "</think>",
                                         "<tool_call>",
                                         "</tool_call>",
                                         "<|python_tag|>",
                                         "<",
                                         "</",
                                         "\n",
                                         " ",
                                         ";",
                                         "é",
                                         "{",
                                         "}",
                                         "\"",
                                         "{\"name\": \"f\"",
                                         ", \"arguments\": {}}",
                                         CALL("f", "{}"),
                                         "{\"name\": \"g\", \"parameters\": {}}"};
    pd_rng rng = {.seed = 1};
    for (int round = 0; round < 1000; round++) {
        pd_reply_format format = {(pd_tool_format)pd_rng_below(&rng, 3), (pd_reasoning_format)pd_rng_below(&rng, 2)};
        bool in_reasoning = pd_rng_below(&rng, 4) == 0;
        pd_buf reply = {0};
        for (int i = 0; i < 8; i++) pd_buf_puts(&reply, PIECES[pd_rng_below(&rng, PD_COUNT(PIECES))]);
        transcript whole = begin(format, in_reasoning);
        feed(&whole, reply.data, reply.size, true);
        expect_from(format, in_reasoning, reply.data, pd_buf_str(&whole.text).data);
        pd_reply_parser_free(whole.parser);
        pd_buf_free(&whole.text);
        pd_buf_free(&reply);
    }
}

TEST(prompts_that_open_reasoning) {
    CHECK(pd_reply_starts_in_reasoning(THINKER, pd_str_of("<｜Assistant｜><think>\n")));
    CHECK(pd_reply_starts_in_reasoning(THINKER, pd_str_of("<|im_start|>assistant\n<think>\nSo far")));
    CHECK(!pd_reply_starts_in_reasoning(THINKER, pd_str_of("<|im_start|>assistant\n<think>\n\n</think>\n\n")));
    CHECK(!pd_reply_starts_in_reasoning(THINKER,
                                        pd_str_of("assistant, what is <think>?<|im_end|><|im_start|>assistant\n")));
    CHECK(!pd_reply_starts_in_reasoning(THINKER, pd_str_of("[INST] <think> [/INST]")));
    CHECK(!pd_reply_starts_in_reasoning(LLAMA, pd_str_of("<think>")));
}

TEST(names_and_markers) {
    pd_reply_format format;
    CHECK_OK(pd_tool_format_parse("llama4_json", &format.tools, &check_error));
    CHECK_OK(pd_reasoning_format_parse("deepseek_r1", &format.reasoning, &check_error));
    CHECK_STR(pd_tool_format_name(format.tools), "llama3_json");
    CHECK(pd_reply_is_marker(format, pd_str_of("</think>")) && !pd_reply_is_marker(format, pd_str_of("<tool_call>")));
    CHECK_EQ(pd_tool_format_parse("mistral", &format.tools, &check_error), PD_UNSUPPORTED);
    CHECK_CONTAINS(check_error.message, "'mistral' (known: hermes, ");
}
