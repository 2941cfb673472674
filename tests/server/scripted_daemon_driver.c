/* The real server and engine on a model that does what a test tells it, with one letter on standard input each:
 *
 *   l  loading succeeds      x  loading fails
 *   h  steps hang            s  steps crawl        r  steps run again      f  the device fails
 *
 * Every token that it samples is 7. Usage: scripted_daemon_driver WATCHDOG_SECONDS DRAIN_SECONDS */
#include "base/log.h"
#include "base/thread.h"
#include "server/server.h"

#include <stdlib.h>
#include <unistd.h>

enum { MAX_SEQS = 64, PAGE_TOKENS = 64, N_PAGES = 1 << 15, VOCAB_SIZE = 100, POLL_US = 1000, CRAWL_US = 100000 };

static atomic_char order;

static void *read_orders(void *context) {
    (void)context;
    for (char letter; read(STDIN_FILENO, &letter, 1) == 1;) order = letter;
    return NULL;
}

static pd_status submit(pd_stepper *stepper, const pd_step *step, pd_error *err) {
    (void)stepper, (void)step, (void)err;
    return PD_OK;
}

static pd_status collect(pd_stepper *stepper, const pd_seq_result **out, pd_error *err) {
    (void)stepper;
    static const pd_sample_result seven = {.token = 7};
    static pd_seq_result results[MAX_SEQS];
    do usleep(order == 's' ? CRAWL_US : POLL_US);
    while (order == 'h');
    if (order == 'f') return pd_fail(err, PD_DEVICE, "the device is on fire");
    for (size_t i = 0; i < MAX_SEQS; i++) results[i].rows = &seven;
    *out = results;
    return PD_OK;
}

static pd_stepper_stats no_stats(const pd_stepper *stepper) {
    (void)stepper;
    return (pd_stepper_stats){0};
}

static pd_status load(void *context, pd_generator_config *out, pd_error *err) {
    static const pd_stepper_ops ops = {submit, submit, collect, .stats = no_stats};
    static pd_stepper stepper = {&ops,
                                 {.page_tokens = PAGE_TOKENS, .n_pages = N_PAGES, .n_groups = 1, .page_bytes = 64},
                                 {MAX_SEQS, 512, MAX_SEQS, .max_seq_tokens = 1 << 20, .vocab_size = VOCAB_SIZE}};
    static const char *const names[] = {"scripted"};
    while (!order) usleep(POLL_US);
    if (order == 'x') return pd_fail(err, PD_INVALID, "the checkpoint is damaged");
    pd_engine **engine = context;
    pd_engine_config config = pd_engine_default_config();
    PD_TRY(pd_engine_new(&stepper, &config, engine, err));
    *out = (pd_generator_config){.engine = *engine,
                                 .defaults = {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
                                 .names = names,
                                 .n_names = 1,
                                 .root = names[0],
                                 .vocab_size = VOCAB_SIZE,
                                 .kv_type_name = "none"};
    return PD_OK;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    pd_server_config config = pd_server_default_config();
    config.port = 0;
    config.limits.watchdog_s = strtod(argv[1], NULL);
    config.limits.drain_timeout_s = strtod(argv[2], NULL);
    /* It must take no signal: ThreadSanitizer would hold that back until read() returns. */
    pthread_t reader;
    if (pd_thread_start(&reader, "orders", read_orders, NULL, NULL) != PD_OK) return 2;

    pd_server *server = NULL;
    pd_engine *engine = NULL;
    pd_error err;
    pd_status status = pd_server_new(&config, &server, &err);
    if (status == PD_OK) status = pd_server_run(server, load, &engine, &err);
    if (status != PD_OK) pd_log_error("%s", err.message);
    if (status == PD_CANCELLED || status == PD_TIMEOUT) _Exit(status == PD_TIMEOUT);
    pd_server_free(server);
    pd_engine_free(engine);
    return status != PD_OK;
}
