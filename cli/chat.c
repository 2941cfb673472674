#include "cli/client_flags.h"
#include "cli/commands.h"
#include "cli/line_reader.h"
#include "cli/reply.h"
#include "cli/terminal.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    pd_text_list opening;
    const char *system_prompt;
    pd_server_choice server;
    pd_sampling_choice sampling;
} options;

#define KEYS_AND_COMMANDS                                             \
    "In a chat:\n"                                                    \
    "  Ctrl-C           stop the reply, or discard the line\n"        \
    "  Up, Down         recall earlier lines; Ctrl-R searches them\n" \
    "  \\                at the end of a line, go on in the next\n"   \
    "  /clear           forget the conversation\n"                    \
    "  /help            show this\n"                                  \
    "  /exit, Ctrl-D    leave"

typedef struct {
    const options *opts;
    pd_client *client;
    pd_line_reader *reader;
    pd_client_message *messages; /* the chat owns their content */
    size_t n_messages;
} chat;

static pd_status remember(chat *c, const char *role, pd_str text, pd_error *err) {
    pd_client_message *messages = realloc(c->messages, (c->n_messages + 1) * sizeof *messages);
    if (!messages) return pd_fail_no_memory(err);
    c->messages = messages;
    char *content = malloc(text.size + 1), *end = content;
    if (!content) return pd_fail_no_memory(err);
    for (size_t i = 0; i < text.size; i++)
        if (text.data[i]) *end++ = text.data[i]; /* a NUL would hide the rest */
    *end = '\0';
    messages[c->n_messages++] = (pd_client_message){role, content};
    return PD_OK;
}

static void forget_from(chat *c, size_t index) {
    while (c->n_messages > index) free((void *)c->messages[--c->n_messages].content);
}

/* A question stays in the history only with an answer, be it a stopped one: templates demand alternating roles. */
static pd_status ask(chat *c, pd_str question, pd_error *err) {
    size_t before = c->n_messages;
    PD_TRY(remember(c, "user", question, err));
    pd_client_request request = pd_sampling_choice_request(&c->opts->sampling);
    request.messages = c->messages;
    request.n_messages = c->n_messages;
    pd_buf answer = {0};
    pd_status status =
        pd_reply_stream(c->client, &request, &(pd_reply_options){PD_DISPLAY_SAFE_TEXT, true, &answer}, err);
    if (answer.failed) status = pd_fail_no_memory(err);
    bool has_answer = status == PD_OK || (status == PD_CANCELLED && answer.size);
    if (has_answer && remember(c, "assistant", pd_buf_str(&answer), err) != PD_OK) status = err->status;
    if (c->n_messages != before + 2) forget_from(c, before);
    pd_buf_free(&answer);
    return status;
}

/* At a terminal the chat outlives a failed or stopped reply. */
static pd_status take_turn(chat *c, pd_str question, pd_error *err) {
    pd_status status = ask(c, question, err);
    if (!pd_line_reader_is_interactive(c->reader) || status == PD_IO) return status;
    if (status != PD_OK && status != PD_CANCELLED) pd_command_failure(&pd_chat_command, err);
    if (status == PD_INVALID && c->n_messages > 1) fputs("If the conversation is too long, /clear it.\n", stderr);
    fputc('\n', stderr);
    return PD_OK;
}

/* A slash and one word. A path, or a question that starts with one, is a message. */
static bool is_command(const char *line) {
    return line[0] == '/' && !line[1 + strspn(line + 1, "abcdefghijklmnopqrstuvwxyz?")];
}

/* Returns whether the chat goes on. */
static bool run_command(chat *c, pd_str command) {
    if (pd_str_is(command, "/exit") || pd_str_is(command, "/quit")) return false;
    if (pd_str_is(command, "/clear")) {
        forget_from(c, c->opts->system_prompt ? 1 : 0);
        fputs("The conversation is forgotten.\n", stderr);
    } else {
        fputs(KEYS_AND_COMMANDS "\n", stderr);
    }
    return true;
}

static pd_status converse(chat *c, pd_error *err) {
    pd_status status = PD_OK;
    pd_buf line = {0};
    pd_join_words(&line, c->opts->opening);
    if (line.size && pd_line_reader_is_interactive(c->reader)) fprintf(stderr, ">>> %s\n", line.data);
    for (pd_line_result result = PD_LINE_READ; result != PD_LINE_END_OF_INPUT;) {
        pd_str text = pd_buf_str(&line);
        bool is_blank = result == PD_LINE_DISCARDED || strspn(text.data, " \t\n") == text.size;
        if (line.failed)
            status = pd_fail_no_memory(err);
        else if (!is_blank && !is_command(text.data))
            status = take_turn(c, text, err);
        else if (!is_blank && !run_command(c, text))
            break;
        if (status != PD_OK) break;
        pd_buf_truncate(&line, 0);
        result = pd_line_reader_read(c->reader, &line);
    }
    pd_buf_free(&line);
    return status;
}

static pd_status open_chat(chat *c, pd_error *err) {
    PD_TRY(pd_server_choice_connect(&c->opts->server, &c->client, err));
    const pd_client_model *model = NULL;
    pd_client_code code = pd_client_info(c->client, &model);
    if (code != PD_CLIENT_OK) return pd_client_failure(c->client, code, err);
    if (!model->has_chat_template)
        return pd_fail(err, PD_UNSUPPORTED,
                       "%s has no chat template: use 'paged generate', or serve it with --chat-template", model->model);
    if (!(c->reader = pd_line_reader_new())) return pd_fail_no_memory(err);
    if (pd_line_reader_is_interactive(c->reader)) {
        fputs("Chatting with ", stderr);
        pd_terminal_print_line(stderr, pd_str_of(model->model));
        fputs(". Ctrl-C stops a reply, Ctrl-D leaves, /help says more.\n\n", stderr);
    }
    return c->opts->system_prompt ? remember(c, "system", pd_str_of(c->opts->system_prompt), err) : PD_OK;
}

static int run(const void *opts) {
    chat c = {.opts = opts};
    pd_error err;
    pd_status status = open_chat(&c, &err);
    if (status == PD_OK) status = converse(&c, &err);
    forget_from(&c, 0);
    free(c.messages);
    pd_line_reader_free(c.reader);
    pd_client_free(c.client);
    if (status == PD_CANCELLED) return PD_EXIT_INTERRUPTED;
    return status == PD_OK ? PD_EXIT_OK : pd_command_failure(&pd_chat_command, &err);
}

static const pd_flag operands[] = {
    {"MESSAGE", PD_FIELD(options, opening), .help = "opens the conversation"},
    {0},
};

static const pd_flag conversation_flags[] = {
    {"system-prompt", PD_FIELD(options, system_prompt), .help = "instructions that come before the conversation"},
    {0},
};

const pd_command pd_chat_command = {
    .name = "chat",
    .summary = "Chat with the model of a running server",
    .details = KEYS_AND_COMMANDS "\n\nPiped input is one message a line.",
    .operands = operands,
    .groups = (const pd_flag_group[]){{"Conversation", conversation_flags, 0},
                                      {"Sampling", pd_sampling_choice_flags, offsetof(options, sampling)},
                                      {"Server", pd_server_choice_flags, offsetof(options, server)},
                                      {0}},
    .options_size = sizeof(options),
    .run = run,
};
