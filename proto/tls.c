#include "proto/tls.h"

#include "base/math.h"
#include "proto/openssl.h"

#include <arpa/inet.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct pd_tls_context {
    SSL_CTX *ssl;
    BIO_METHOD *transport;
};

struct pd_tls {
    SSL *ssl;
    pd_str *input; /* while pd_tls_read lasts */
    pd_buf *wire;
    enum { SHAKING_HANDS, OPEN, ENDED } state;
};

/* The transport. OpenSSL's own memory BIOs would copy every byte again, and keep their largest size for ever. */

static int take_input(BIO *bio, char *out, size_t room, size_t *size) {
    pd_str *input = ((pd_tls *)pd_openssl.BIO_get_data(bio))->input;
    pd_openssl.BIO_clear_flags(bio, BIO_FLAGS_RWS | BIO_FLAGS_SHOULD_RETRY);
    *size = input ? PD_MIN(room, input->size) : 0;
    if (!*size) {
        pd_openssl.BIO_set_flags(bio, BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY);
        return 0;
    }
    memcpy(out, input->data, *size);
    *input = (pd_str){input->data + *size, input->size - *size};
    return 1;
}

static int give_output(BIO *bio, const char *data, size_t size, size_t *taken) {
    pd_buf *wire = ((pd_tls *)pd_openssl.BIO_get_data(bio))->wire;
    pd_buf_append(wire, data, size);
    *taken = wire->failed ? 0 : size;
    return !wire->failed;
}

static long control(BIO *bio, int command, long number, void *pointer) {
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

/* Contexts. */

static bool set_up(pd_tls_context *context) {
    SSL_CTX *ssl = context->ssl = pd_openssl.SSL_CTX_new(pd_openssl.TLS_method());
    BIO_METHOD *transport = context->transport = pd_openssl.BIO_meth_new(BIO_TYPE_SOURCE_SINK, "paged");
    if (!ssl || !transport) return false;
    pd_openssl.BIO_meth_set_read_ex(transport, take_input);
    pd_openssl.BIO_meth_set_write_ex(transport, give_output);
    pd_openssl.BIO_meth_set_ctrl(transport, control);
    pd_openssl.SSL_CTX_set_options(ssl, SSL_OP_NO_RENEGOTIATION);
    pd_openssl.SSL_CTX_ctrl(ssl, SSL_CTRL_MODE, SSL_MODE_RELEASE_BUFFERS, NULL);
    pd_openssl.SSL_CTX_ctrl(ssl, SSL_CTRL_SET_SESS_CACHE_MODE, SSL_SESS_CACHE_OFF, NULL); /* tickets need no memory */
    /* HTTP/2 forbids the other ciphers of TLS 1.2. */
    return pd_openssl.SSL_CTX_ctrl(ssl, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_2_VERSION, NULL) &&
           pd_openssl.SSL_CTX_set_cipher_list(ssl, "ECDHE+AESGCM:ECDHE+CHACHA20");
}

static pd_status new_context(pd_tls_context **out, pd_error *err) {
    PD_TRY(pd_openssl_load(err));
    *out = calloc(1, sizeof **out);
    if (!*out) return pd_fail_no_memory(err);
    return set_up(*out) ? PD_OK : pd_fail(err, PD_INTERNAL, "OpenSSL does not start: %s", pd_openssl_reason());
}

static pd_status hand_over(pd_status status, pd_tls_context *context, pd_tls_context **out) {
    if (status == PD_OK)
        *out = context;
    else
        pd_tls_context_free(context);
    return status;
}

static int choose_protocol(SSL *ssl, const uint8_t **chosen, uint8_t *size, const uint8_t *offered,
                           unsigned offered_size, void *context) {
    (void)ssl, (void)context;
    static const uint8_t ours[] = "\2h2\10http/1.1\10http/1.0";
    int result =
        pd_openssl.SSL_select_next_proto((uint8_t **)chosen, size, ours, sizeof ours - 1, offered, offered_size);
    return result == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_ALERT_FATAL;
}

/* OpenSSL would ask at the terminal, where nobody is. */
static int refuse_password(char *out, int room, int writing, void *context) { /* NOLINT(*-non-const-parameter) */
    (void)out, (void)room, (void)writing, (void)context;
    return -1;
}

static pd_status load_identity(SSL_CTX *ssl, const char *chain_file, const char *key_file, pd_error *err) {
    pd_openssl.SSL_CTX_set_alpn_select_cb(ssl, choose_protocol, NULL);
    pd_openssl.SSL_CTX_set_default_passwd_cb(ssl, refuse_password);
    if (pd_openssl.SSL_CTX_use_certificate_chain_file(ssl, chain_file) != 1)
        return pd_fail(err, PD_INVALID, "cannot read a PEM certificate from %s: %s", chain_file, pd_openssl_reason());
    if (pd_openssl.SSL_CTX_use_PrivateKey_file(ssl, key_file, SSL_FILETYPE_PEM) != 1 ||
        pd_openssl.SSL_CTX_check_private_key(ssl) != 1)
        return pd_fail(err, PD_INVALID, "cannot read the certificate's key, as PEM without a password, from %s: %s",
                       key_file, pd_openssl_reason());
    return PD_OK;
}

pd_status pd_tls_server_context(const char *chain_file, const char *key_file, pd_tls_context **out, pd_error *err) {
    pd_tls_context *context = NULL;
    pd_status status = new_context(&context, err);
    if (status == PD_OK) status = load_identity(context->ssl, chain_file, key_file, err);
    return hand_over(status, context, out);
}

static pd_status load_authorities(SSL_CTX *ssl, const char *ca_file, pd_error *err) {
    pd_openssl.SSL_CTX_set_verify(ssl, SSL_VERIFY_PEER, NULL);
    if (ca_file ? pd_openssl.SSL_CTX_load_verify_file(ssl, ca_file) : pd_openssl.SSL_CTX_set_default_verify_paths(ssl))
        return PD_OK;
    return pd_fail(err, PD_INVALID, "cannot read certificate authorities from %s: %s", ca_file ? ca_file : "the system",
                   pd_openssl_reason());
}

pd_status pd_tls_client_context(const char *ca_file, pd_tls_context **out, pd_error *err) {
    pd_tls_context *context = NULL;
    pd_status status = new_context(&context, err);
    if (status == PD_OK) status = load_authorities(context->ssl, ca_file, err);
    return hand_over(status, context, out);
}

void pd_tls_context_free(pd_tls_context *context) {
    if (!context) return;
    pd_openssl.SSL_CTX_free(context->ssl);
    pd_openssl.BIO_meth_free(context->transport);
    free(context);
}

/* Connections. */

static pd_tls *new_connection(pd_tls_context *context, pd_buf *wire) {
    pd_tls *tls = malloc(sizeof *tls);
    if (!tls) return NULL;
    *tls = (pd_tls){.ssl = pd_openssl.SSL_new(context->ssl), .wire = wire};
    BIO *bio = tls->ssl ? pd_openssl.BIO_new(context->transport) : NULL;
    if (!bio) {
        pd_tls_free(tls);
        return NULL;
    }
    pd_openssl.BIO_set_data(bio, tls);
    pd_openssl.SSL_set_bio(tls->ssl, bio, bio);
    return tls;
}

pd_tls *pd_tls_accept(pd_tls_context *context, pd_buf *wire) {
    pd_tls *tls = new_connection(context, wire);
    if (tls) pd_openssl.SSL_set_accept_state(tls->ssl);
    return tls;
}

/* An address is checked against the certificate too, but may not be sent as the server's name. */
static bool expect_host(SSL *ssl, const char *host) {
    X509_VERIFY_PARAM *checks = pd_openssl.SSL_get0_param(ssl);
    struct in6_addr address;
    if (inet_pton(AF_INET, host, &address) == 1 || inet_pton(AF_INET6, host, &address) == 1)
        return pd_openssl.X509_VERIFY_PARAM_set1_ip_asc(checks, host);
    return pd_openssl.X509_VERIFY_PARAM_set1_host(checks, host, 0) &&
           pd_openssl.SSL_ctrl(ssl, SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name, (void *)host);
}

pd_tls *pd_tls_connect(pd_tls_context *context, const char *host, const char *protocol, pd_buf *wire) {
    PD_ASSERT(*host); /* an empty name would turn the check off */
    pd_tls *tls = new_connection(context, wire);
    if (!tls) return NULL;
    pd_openssl.SSL_set_connect_state(tls->ssl);
    char offer[16];
    int size = snprintf(offer, sizeof offer, "%c%s", (int)strlen(protocol), protocol);
    pd_str nothing = {0}, text;
    char buffer[PD_TLS_RECORD_BYTES];
    if (expect_host(tls->ssl, host) &&
        pd_openssl.SSL_set_alpn_protos(tls->ssl, (uint8_t *)offer, (unsigned)size) == 0 &&
        pd_tls_read(tls, &nothing, buffer, &text, NULL) == PD_OK) /* writes the greeting */
        return tls;
    pd_tls_free(tls);
    return NULL;
}

void pd_tls_free(pd_tls *tls) {
    if (!tls) return;
    pd_openssl.SSL_free(tls->ssl);
    free(tls);
}

static pd_status explain_failure(pd_tls *tls, pd_error *err) {
    tls->state = ENDED;
    const char *reason = pd_openssl_reason();
    long verdict = pd_openssl.SSL_get_verify_result(tls->ssl);
    if (verdict == X509_V_OK) return pd_fail(err, PD_UNAVAILABLE, "%s", reason);
    return pd_fail(err, PD_UNAVAILABLE, "the certificate is not trusted: %s",
                   pd_openssl.X509_verify_cert_error_string(verdict));
}

pd_status pd_tls_read(pd_tls *tls, pd_str *input, char buffer[PD_TLS_RECORD_BYTES], pd_str *text, pd_error *err) {
    *text = (pd_str){buffer, 0};
    if (tls->state == ENDED) return pd_fail(err, PD_UNAVAILABLE, "the connection has ended");
    tls->input = input;
    pd_openssl.ERR_clear_error(); /* SSL_get_error looks at the thread's queue */
    int result = pd_openssl.SSL_read_ex(tls->ssl, buffer, PD_TLS_RECORD_BYTES, &text->size);
    tls->input = NULL;
    if (pd_openssl.SSL_is_init_finished(tls->ssl)) tls->state = OPEN;
    switch (pd_openssl.SSL_get_error(tls->ssl, result)) {
    case SSL_ERROR_NONE:
    case SSL_ERROR_WANT_READ: return PD_OK;
    case SSL_ERROR_ZERO_RETURN: return pd_fail(err, PD_CANCELLED, "the peer has closed the connection");
    default: return explain_failure(tls, err);
    }
}

bool pd_tls_is_open(const pd_tls *tls) { return tls->state == OPEN; }

void pd_tls_write(pd_tls *tls, pd_buf *text) {
    if (tls->state != OPEN || !text->size) return;
    size_t written;
    if (text->failed || !pd_openssl.SSL_write_ex(tls->ssl, text->data, text->size, &written)) {
        tls->wire->failed = true;
        tls->state = ENDED;
    }
    pd_buf_free(text);
}

void pd_tls_close(pd_tls *tls) {
    if (tls->state == OPEN) pd_openssl.SSL_shutdown(tls->ssl);
    tls->state = ENDED;
}
