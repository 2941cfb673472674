/* What the client reads from a server. The first part is "http", "grpc" or "library", and each further one, with %XX
 * escapes, answers one connection: the first asks what the server serves, and the next generates. */
#include "base/math.h"
#include "client/bench/target.h"
#include "tests/fuzz/fuzz.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

enum { N_ANSWERS = 2, TIMEOUT_MS = 60000 };
enum { HTTP, GRPC, LIBRARY };

static struct sockaddr_un address = {.sun_family = AF_UNIX};
static int listener = -1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pd_str answers[N_ANSWERS];
static size_t next_answer = N_ANSWERS;

/* Waits for the request to begin, answers, and waits for the client to leave. */
static void *answer_connections(void *context) {
    for (char ignored[4096];;) {
        const int fd = accept(listener, NULL, NULL);
        if (fd < 0) continue;
        const bool asked = recv(fd, ignored, sizeof ignored, 0) > 0;
        pthread_mutex_lock(&lock);
        if (asked && next_answer < N_ANSWERS) {
            send(fd, answers[next_answer].data, answers[next_answer].size, MSG_NOSIGNAL);
            next_answer++;
        }
        pthread_mutex_unlock(&lock);
        shutdown(fd, SHUT_WR);
        while (recv(fd, ignored, sizeof ignored, 0) > 0) continue;
        close(fd);
    }
    return context;
}

static void listen_once(void) {
    if (listener >= 0) return;
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", fuzz_folder());
    listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    pthread_t thread;
    PD_ASSERT(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 16) == 0 &&
              pthread_create(&thread, NULL, answer_connections, NULL) == 0 && pthread_detach(thread) == 0);
}

static void set_answers(pd_str input) {
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < N_ANSWERS; i++) answers[i] = fuzz_next_bytes(&input);
    next_answer = 0;
    pthread_mutex_unlock(&lock);
}

static const pd_client_request request = {.struct_size = sizeof request, .prompt = "a", .max_tokens = 4};

typedef struct {
    pd_target *target;
    pd_bench_reply reply;
    bool ended;
} generation;

static void on_data(void *context, pd_str data) {
    generation *g = context;
    pd_error err;
    PD_ASSERT(!g->ended);
    g->target->protocol->read(g->target, data, &g->reply, &err);
}

static void on_end(void *context, const pd_error *result) {
    generation *g = context;
    PD_ASSERT(!g->ended && result->status != PD_NO_MEMORY);
    g->ended = true;
}

static void benchmark(const char *url) {
    generation g = {0};
    pd_error err;
    if (pd_target_open(&(pd_target_options){.url = url, .timeout_ms = TIMEOUT_MS}, &g.target, &err) != PD_OK) return;
    PD_ASSERT(g.target->protocol->send(g.target, &request, (pd_call_handler){on_data, on_end, &g}));
    while (!g.ended) uv_run(&g.target->loop, UV_RUN_ONCE);
    pd_target_close(g.target);
}

static bool on_delta(void *context, const pd_client_delta *delta) {
    PD_ASSERT(!delta->text[delta->text_size] && !delta->reasoning[delta->reasoning_size]);
    size_t *sum = context;
    for (size_t i = 0; i < delta->n_token_ids; i++) *sum += delta->token_ids[i];
    return strcmp(delta->finish_reason, "cancel") != 0;
}

static void use_library(const char *url) {
    pd_client *client = pd_client_new(url, NULL);
    const pd_client_model *model;
    size_t sum = 0;
    PD_ASSERT(client);
    if (pd_client_info(client, &model) != PD_CLIENT_OK) PD_ASSERT(pd_client_error(client));
    if (pd_client_generate(client, &request, on_delta, &sum) != PD_CLIENT_OK) PD_ASSERT(pd_client_error(client));
    pd_client_free(client);
}

void fuzz_one(pd_str input) {
    static const char *const kinds[] = {[HTTP] = "http", [GRPC] = "grpc", [LIBRARY] = "library"};
    const size_t kind = fuzz_next_choice(&input, kinds, PD_COUNT(kinds));
    if (kind == PD_COUNT(kinds)) return;
    listen_once();
    set_answers(input);
    char url[sizeof address.sun_path + 16];
    snprintf(url, sizeof url, "%sunix:%s", kind == HTTP ? "http+" : "", address.sun_path);
    (kind == LIBRARY ? use_library : benchmark)(url);
    set_answers(pd_str_of(""));
}
