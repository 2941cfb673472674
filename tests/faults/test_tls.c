/* Whatever allocation fails in a TLS connection, ours or OpenSSL's, the text arrives whole or the connection fails. */
#include "proto/openssl.h"
#include "proto/tls.h"
#include "tests/faults/inject.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <dlfcn.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_TURNS = 4 };

/* OpenSSL's own calls of malloc are beyond the linker's reach. */
static void *allocate(size_t size, const char *file, int line) { return (void)file, (void)line, malloc(size); }
static void *resize(void *old, size_t size, const char *file, int line) {
    return (void)file, (void)line, realloc(old, size);
}
static void release(void *memory, const char *file, int line) { (void)file, (void)line, free(memory); }

static void take_over_allocation(void) {
    void *library = dlopen("libcrypto.so.3", RTLD_NOW);
    CHECK(library);
    __typeof__(CRYPTO_set_mem_functions) *set = dlsym(library, "CRYPTO_set_mem_functions");
    CHECK(set && set(allocate, resize, release));
}

static void make_identity(char path[PATH_MAX]) {
    snprintf(path, PATH_MAX, "%s/identity.pem", check_scratch_dir());
    static char script[] = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost "
                           "-keyout - >\"$0\" 2>/dev/null";
    char *command[] = {"sh", "-c", script, path, NULL};
    pid_t child;
    int status;
    CHECK(posix_spawnp(&child, *command, NULL, NULL, command, environ) == 0 && waitpid(child, &status, 0) == child);
    CHECK_EQ(status, 0);
}

typedef struct {
    pd_tls *tls;
    pd_buf to_say, wire, heard;
} peer;

/* Returns whether the connection is still sound. */
static bool take_turn(peer *self, peer *other) {
    char buffer[PD_TLS_RECORD_BYTES];
    pd_str input = pd_buf_str(&other->wire), text;
    do {
        if (pd_tls_read(self->tls, &input, buffer, &text, NULL) != PD_OK) return false;
        pd_buf_append(&self->heard, text.data, text.size);
    } while (text.size);
    pd_buf_free(&other->wire);
    pd_tls_write(self->tls, &self->to_say);
    return !self->wire.failed && !self->heard.failed;
}

static bool converse(pd_tls_context *client_context, pd_tls_context *server_context) {
    peer peers[2] = {0}, *client = peers, *server = peers + 1;
    pd_buf_puts(&client->to_say, "question");
    pd_buf_puts(&server->to_say, "answer");
    fault_expose(true);
    client->tls = pd_tls_connect(client_context, "localhost", "h2", &client->wire);
    server->tls = pd_tls_accept(server_context, &server->wire);
    bool sound = client->tls && server->tls;
    for (int i = 0; sound && i < MAX_TURNS; i++) sound = take_turn(server, client) && take_turn(client, server);
    fault_expose(false);
    if (sound) CHECK_STR(pd_buf_str(&client->heard).data, "answer");
    if (sound) CHECK_STR(pd_buf_str(&server->heard).data, "question");
    for (peer *p = peers; p <= server; p++) {
        pd_tls_free(p->tls);
        pd_buf_free(&p->to_say);
        pd_buf_free(&p->wire);
        pd_buf_free(&p->heard);
    }
    return sound;
}

TEST(any_one_allocation_may_fail) {
    char identity[PATH_MAX];
    pd_tls_context *client, *server;
    take_over_allocation();
    make_identity(identity);
    CHECK_OK(pd_tls_client_context(identity, &client, &check_error));
    CHECK_OK(pd_tls_server_context(identity, identity, &server, &check_error));
    CHECK(converse(client, server));
    for (fault_sweep sweep = {FAULT_MEMORY, "TLS", .stride = 29}; fault_next(&sweep);)
        CHECK(converse(client, server) || fault_fired());
    pd_tls_context_free(client);
    pd_tls_context_free(server);
}
