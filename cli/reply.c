#include "cli/reply.h"

#include "base/clock.h"
#include "cli/terminal.h"
#include "proto/grpc.h"

#include <errno.h>
#include <signal.h>
#include <string.h>

typedef struct {
    const pd_reply_options *options;
    uint64_t start_ns, first_token_ns, last_token_ns;
    size_t n_tokens, n_first_tokens;
    uint32_t prompt_tokens, cached_tokens;
    bool is_reasoning, line_is_open, hit_limit;
    int write_error;
} reply;

static void show_reasoning(reply *r, pd_str text) {
    pd_terminal_set_faint(stderr, true);
    if (!r->is_reasoning) fputs("Thinking: ", stderr);
    pd_terminal_print(stderr, text);
    pd_terminal_set_faint(stderr, false);
    r->is_reasoning = true;
}

static void end_reasoning(reply *r) {
    if (r->is_reasoning) fputs("\n\n", stderr);
    r->is_reasoning = false;
}

static void show_text(reply *r, const pd_client_delta *delta) {
    if (delta->reasoning_size) show_reasoning(r, (pd_str){delta->reasoning, delta->reasoning_size});
    if (!delta->text_size) return;
    end_reasoning(r);
    if (r->options->display == PD_DISPLAY_EXACT_TEXT) {
        fwrite(delta->text, 1, delta->text_size, stdout);
        return;
    }
    pd_terminal_print(stdout, (pd_str){delta->text, delta->text_size});
    r->line_is_open = delta->text[delta->text_size - 1] != '\n';
}

static void show_token_ids(reply *r, const pd_client_delta *delta) {
    for (size_t i = 0; i < delta->n_token_ids; i++) {
        printf("%s%u", r->line_is_open ? " " : "", delta->token_ids[i]);
        r->line_is_open = true;
    }
}

static bool on_delta(void *context, const pd_client_delta *delta) {
    reply *r = context;
    if (delta->n_token_ids) r->last_token_ns = pd_now_ns();
    if (!r->n_tokens) {
        r->first_token_ns = r->last_token_ns;
        r->n_first_tokens = delta->n_token_ids;
    }
    r->n_tokens += delta->n_token_ids;
    r->prompt_tokens = delta->prompt_tokens;
    r->cached_tokens = delta->cached_tokens;
    r->hit_limit = r->hit_limit || strcmp(delta->finish_reason, "length") == 0;

    if (r->options->answer) pd_buf_append(r->options->answer, delta->text, delta->text_size);
    if (r->options->display == PD_DISPLAY_TOKEN_IDS)
        show_token_ids(r, delta);
    else
        show_text(r, delta);
    if (fflush(stdout) != 0 || ferror(stdout)) r->write_error = errno ? errno : EIO;
    return !r->write_error;
}

static void show_figures(const reply *r, bool was_stopped) {
    pd_terminal_set_faint(stderr, true);
    fprintf(stderr, "[%s%zu token%s", was_stopped ? "stopped after " : "", r->n_tokens, r->n_tokens == 1 ? "" : "s");
    if (r->hit_limit) fputs(", cut off at the limit", stderr);
    if (r->last_token_ns > r->first_token_ns)
        fprintf(stderr, ", %.1f tokens/s",
                (double)(r->n_tokens - r->n_first_tokens) * 1e9 / (double)(r->last_token_ns - r->first_token_ns));
    if (r->n_tokens) fprintf(stderr, ", first in %.0f ms", (double)(r->first_token_ns - r->start_ns) * 1e-6);
    if (r->prompt_tokens) fprintf(stderr, "; prompt of %u, %u cached", r->prompt_tokens, r->cached_tokens);
    fputc(']', stderr);
    pd_terminal_set_faint(stderr, false);
    fputc('\n', stderr);
}

static pd_client *interruptible_client;

static void on_interrupt(int signal_number) {
    (void)signal_number;
    int saved = errno;
    pd_client_cancel(interruptible_client);
    errno = saved;
}

pd_status pd_client_failure(const pd_client *client, pd_client_code code, pd_error *err) {
    return pd_fail(err, pd_grpc_status_of((int)code), "%s", pd_client_error(client));
}

pd_status pd_reply_stream(pd_client *client, const pd_client_request *request, const pd_reply_options *options,
                          pd_error *err) {
    reply r = {.options = options, .start_ns = pd_now_ns()};
    struct sigaction action = {.sa_handler = on_interrupt, .sa_flags = SA_RESTART}, previous;
    interruptible_client = client;
    sigaction(SIGINT, &action, &previous);
    pd_client_code code = pd_client_generate(client, request, on_delta, &r);
    sigaction(SIGINT, &previous, NULL);

    end_reasoning(&r);
    if (r.line_is_open) putchar('\n');
    fflush(stdout);
    if (r.write_error) return pd_fail(err, PD_IO, "cannot write the reply: %s", strerror(r.write_error));
    bool was_stopped = code == PD_CLIENT_CANCELLED;
    if (options->show_figures && (code == PD_CLIENT_OK || was_stopped)) show_figures(&r, was_stopped);
    return code == PD_CLIENT_OK ? PD_OK : pd_client_failure(client, code, err);
}
