/* Errors, limits and threads. What templates render is compared with transformers in the Python tests. */
#include "base/math.h"
#include "tests/support/check.h"
#include "text/chat_template.h"

#include <pthread.h>
#include <string.h>

static json_t *make_messages(size_t count, size_t content_size) {
    char *content = memset(check_alloc(content_size + 1, 1), 'x', content_size);
    json_t *messages = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(messages, json_pack("{ssss}", "role", "user", "content", content));
    return messages;
}

/* Takes `messages`. Returns the size of the prompt, or 0 with the message in check_error. */
static size_t render(const char *source, json_t *messages) {
    pd_chat_template *chat = NULL;
    pd_buf out = {0};
    check_context("%.200s", source);
    pd_status status = pd_chat_template_new(pd_str_of(source), &chat, &check_error);
    if (status == PD_OK)
        status = pd_chat_template_render(chat, &(pd_chat_input){.messages = messages}, &out, &check_error);
    CHECK_EQ(status, out.size ? PD_OK : PD_INVALID);
    size_t size = out.size;
    pd_buf_free(&out);
    pd_chat_template_free(chat);
    json_decref(messages);
    return size;
}

static void expect_error(const char *source, const char *part) {
    CHECK_EQ(render(source, make_messages(1, 1)), 0);
    CHECK_CONTAINS(check_error.message, part);
}

TEST(errors_name_the_line_and_the_cause) {
    expect_error("a\n{{ raise_exception('Roles must alternate') }}", "");
    CHECK_STR(check_error.message, "Roles must alternate");
    expect_error("{#\n#}\r\n{{ 'a\n' +\n nothing }}", "line 5: 'nothing' is undefined");
    expect_error("{% macro f() %}\n{{ messages[0].content + 1 }}{% endmacro %}\n{{ f() }}",
                 "line 2: cannot apply + to str and int");
    expect_error("{{ messages[0].name.upper() }}", "'name' is missing");
    expect_error("{{ messages.pop() }}", "'pop' would change its object");
    expect_error("\n\n{{ 1 | wordwrap }}", "line 3: there is no filter or test named 'wordwrap'");
    expect_error("{% if 1 %}\n{% endfor %}", "line 2: expected endif, got 'endfor'");
    expect_error("\n\xff", "line 2: the text is not valid UTF-8");
    expect_error("{{ 2 ** 63 }}", "does not fit in 64 bits");
}

TEST(invalid_utf8_input_is_refused) {
    CHECK_EQ(render("{{ messages[0] | list }}", json_pack("[o]", json_string_nocheck("a\xf0"))), 0);
    CHECK_CONTAINS(check_error.message, "the input is not valid UTF-8");
}

TEST(runaway_templates_are_stopped) {
    expect_error("{% set s = 'x' * 1000000 + '' %}{% for i in range(99999) %}{{ 'y' in s }}{% endfor %}",
                 "limit on steps");
    expect_error("{% for i in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "limit on output");
    expect_error("{{ ('x' * 999) * 9999999999999 }}", "limit on output");
    expect_error("{{ [1] * 9223372036854775807 }}", "limit on memory");
    expect_error("{% set n = namespace(s='x') %}{% for i in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}",
                 "limit on memory");
    expect_error("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "limit on depth");
    expect_error("{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}", "limit on depth");
    expect_error("{% set n = namespace() %}{% set n.n = n %}{{ n }}", "limit on depth");
    static const char *const USES[] = {"n.t", "n.t | tojson", "n.t == n.t", "n.t < n.t", "{n.t: 1}"};
    for (size_t i = 0; i < PD_COUNT(USES); i++) {
        pd_buf source = {0};
        pd_buf_printf(
            &source,
            "{%% set n = namespace(t=1) %%}{%% for i in range(9999) %%}{%% set n.t = (n.t,) %%}{%% endfor %%}{{ %s }}",
            USES[i]);
        expect_error(source.data, "limit on depth");
        pd_buf_free(&source);
    }
}

TEST(deep_nesting_is_refused) {
    static const char *const NESTS[][3] = {
        {"{{ ", "(", ""},          {"{{ ", "[", ""},
        {"{{ ", "not ", ""},       {"{{ ", "-", ""},
        {"{{ ", "1 is eq [", ""},  {"{% for ", "(", ""},
        {"", "{% if 1 %}", ""},    {"{{ 1", " + 1", " }}"},
        {"{{ 1", " | abs", " }}"}, {"{{ ", "0 if 0 else ", ""},
    };
    for (size_t i = 0; i < PD_COUNT(NESTS); i++) {
        pd_buf source = {0};
        pd_buf_puts(&source, NESTS[i][0]);
        for (int level = 0; level < 20000; level++) pd_buf_puts(&source, NESTS[i][1]);
        pd_buf_puts(&source, NESTS[i][2]);
        expect_error(source.data, "limit on depth");
        pd_buf_free(&source);
    }
}

/* Copying at each message would take 10^11 bytes, far beyond the limits on steps and memory. */
TEST(long_chats_take_linear_work) {
    enum { COUNT = 20000, SIZE = 500 };
    static const char *const BODIES[] = {
        "{% set ns.text = ns.text + m.content[:1] + m.content[1:] %}",
        "{% set ns.text = m.content ~ ns.text %}",
        "{% set ns.text = m.content[:1] + ns.text + m.content[1:] %}{% if ns.text | length < 0 %}{% endif %}",
        "{% set ns.list = ns.list + [m.content] %}",
        "{% set ns.list = [messages[loop.index0:][0].content] + ns.list %}",
    };
    for (size_t i = 0; i < PD_COUNT(BODIES); i++) {
        pd_buf source = {0};
        pd_buf_printf(
            &source,
            "{%% set ns = namespace(text='', list=[]) %%}{%% for m in messages %%}%s{%% endfor %%}{{ ns.text }}{{ ns.list | join }}",
            BODIES[i]);
        CHECK_EQ(render(source.data, make_messages(COUNT, SIZE)), COUNT * SIZE);
        pd_buf_free(&source);
    }
}

TEST(a_pass_frees_what_it_allocated) {
    const char *source =
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set copy = [m] * 20000 %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}";
    CHECK_EQ(render(source, make_messages(1000, 1)), 4); /* 480 MB in all */
}

typedef struct {
    const pd_chat_template *chat;
    json_t *messages;
    size_t want_size, n_right;
} renderer;

static void *render_repeatedly(void *argument) {
    renderer *work = argument;
    for (int i = 0; i < 500; i++) {
        pd_buf out = {0};
        pd_status status =
            pd_chat_template_render(work->chat, &(pd_chat_input){.messages = work->messages}, &out, NULL);
        work->n_right += status == PD_OK && out.size == work->want_size && out.data[out.size - 1] == '!';
        pd_buf_free(&out);
    }
    return NULL;
}

TEST(threads_share_a_template) {
    enum { N_THREADS = 4 };
    pd_chat_template *chat;
    CHECK_OK(pd_chat_template_new(pd_str_of("{{ 'a' 'b' + messages[0].content + '!' }}"), &chat, &check_error));
    pthread_t threads[N_THREADS];
    renderer work[N_THREADS];
    for (size_t i = 0; i < N_THREADS; i++) {
        work[i] = (renderer){chat, make_messages(1, i), .want_size = i + 3};
        CHECK_EQ(pthread_create(&threads[i], NULL, render_repeatedly, &work[i]), 0);
    }
    for (size_t i = 0; i < N_THREADS; i++) pthread_join(threads[i], NULL);
    for (size_t i = 0; i < N_THREADS; i++) {
        CHECK_EQ(work[i].n_right, 500);
        json_decref(work[i].messages);
    }
    pd_chat_template_free(chat);
}
