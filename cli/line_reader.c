#include "cli/line_reader.h"

#include "cli/terminal.h"

#include <errno.h>
#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RECALLED_LINES = 1000 };

struct pd_line_reader {
    EditLine *editor; /* NULL off a terminal */
    History *history;
    bool is_continuation, is_pasting;
};

static pd_line_reader *reader_of(EditLine *editor) {
    void *reader = NULL;
    el_get(editor, EL_CLIENTDATA, &reader);
    return reader;
}

static char *prompt(EditLine *editor) { return reader_of(editor)->is_continuation ? "... " : ">>> "; }

static unsigned char on_paste_start(EditLine *editor, int key) {
    (void)key;
    reader_of(editor)->is_pasting = true;
    return CC_NORM;
}

static unsigned char on_paste_end(EditLine *editor, int key) {
    (void)key;
    reader_of(editor)->is_pasting = false;
    return CC_NORM;
}

/* Without a handler Ctrl-C would end the program; with one, it only interrupts the read. */
static void on_interrupt(int signal_number) { (void)signal_number; }

static void configure(pd_line_reader *reader) {
    static const char *const bindings[][2] = {
        {"^I", "ed-insert"},          {"^R", "em-inc-search-prev"}, {"^W", "ed-delete-prev-word"},
        {"\\e[1;5D", "ed-prev-word"}, {"\\e[1;5C", "em-next-word"}, {"\\e[3~", "ed-delete-next-char"},
        {"\\e[200~", "paste-start"},  {"\\e[201~", "paste-end"},    {NULL, NULL},
    };
    EditLine *editor = reader->editor;
    history(reader->history, &(HistEvent){0}, H_SETSIZE, RECALLED_LINES);
    history(reader->history, &(HistEvent){0}, H_SETUNIQUE, 1);
    el_set(editor, EL_CLIENTDATA, reader);
    el_set(editor, EL_PROMPT, prompt);
    el_set(editor, EL_EDITOR, "emacs");
    el_set(editor, EL_HIST, history, reader->history);
    el_set(editor, EL_SIGNAL, 1);
    /* The narrow EL_ADDFN leaks its copies of the names. */
    el_wset(editor, EL_ADDFN, L"paste-start", L"Begin pasted text", on_paste_start);
    el_wset(editor, EL_ADDFN, L"paste-end", L"End pasted text", on_paste_end);
    for (size_t i = 0; bindings[i][0]; i++) el_set(editor, EL_BIND, bindings[i][0], bindings[i][1], NULL);
    el_source(editor, NULL);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt}, NULL);
}

pd_line_reader *pd_line_reader_new(void) {
    pd_line_reader *reader = calloc(1, sizeof *reader);
    if (!reader || !isatty(STDIN_FILENO)) return reader;
    /* The server takes UTF-8, and containers often set no locale. */
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0) setlocale(LC_CTYPE, "C.UTF-8");
    reader->history = history_init();
    reader->editor = el_init("paged", stdin, isatty(STDOUT_FILENO) ? stdout : stderr, stderr);
    if (!reader->history || !reader->editor) {
        pd_line_reader_free(reader);
        return NULL;
    }
    configure(reader);
    return reader;
}

void pd_line_reader_free(pd_line_reader *reader) {
    if (!reader) return;
    if (reader->editor) el_end(reader->editor);
    if (reader->history) history_end(reader->history);
    free(reader);
}

bool pd_line_reader_is_interactive(const pd_line_reader *reader) { return reader->editor != NULL; }

static bool drop_last(pd_buf *text, char byte) {
    bool is_last = text->size && text->data[text->size - 1] == byte;
    if (is_last) pd_buf_truncate(text, text->size - 1);
    return is_last;
}

static pd_line_result read_plain_line(pd_buf *message) {
    int byte = getchar();
    if (byte == EOF) return PD_LINE_END_OF_INPUT;
    for (; byte != EOF && byte != '\n'; byte = getchar()) pd_buf_putc(message, (char)byte);
    drop_last(message, '\r');
    return PD_LINE_READ;
}

static pd_line_result read_edited_line(pd_line_reader *reader, pd_buf *message) {
    int size = 0;
    errno = 0;
    const char *line = el_gets(reader->editor, &size);
    if (!line) {
        pd_line_result result = errno == EINTR ? PD_LINE_DISCARDED : PD_LINE_END_OF_INPUT;
        fputc('\n', stderr);
        return result;
    }
    pd_buf_append(message, line, strcspn(line, "\n"));
    return PD_LINE_READ;
}

/* Asks the terminal to put marks around pasted text. */
static void mark_pastes(const pd_line_reader *reader, bool on) {
    if (reader->editor && pd_terminal_takes_escapes(stderr)) fputs(on ? "\x1b[?2004h" : "\x1b[?2004l", stderr);
}

pd_line_result pd_line_reader_read(pd_line_reader *reader, pd_buf *message) {
    reader->is_continuation = reader->is_pasting = false;
    mark_pastes(reader, true);
    pd_line_result result;
    while ((result = reader->editor ? read_edited_line(reader, message) : read_plain_line(message)) == PD_LINE_READ) {
        if (!reader->is_pasting && !drop_last(message, '\\')) break;
        pd_buf_putc(message, '\n');
        reader->is_continuation = true;
    }
    mark_pastes(reader, false);
    if (result == PD_LINE_END_OF_INPUT && message->size) result = PD_LINE_READ;
    if (result == PD_LINE_READ && reader->editor && message->size)
        history(reader->history, &(HistEvent){0}, H_ENTER, message->data);
    return result;
}
