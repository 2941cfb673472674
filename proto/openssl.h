/* The system's OpenSSL 3, loaded when TLS is first asked for. So the program starts where there is none, and the copy
 * that it uses gets security updates. */
#ifndef PD_PROTO_OPENSSL_H
#define PD_PROTO_OPENSSL_H

#include "base/status.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#define PD_OPENSSL_FUNCTIONS(X)           \
    X(BIO_clear_flags)                    \
    X(BIO_get_data)                       \
    X(BIO_meth_free)                      \
    X(BIO_meth_new)                       \
    X(BIO_meth_set_ctrl)                  \
    X(BIO_meth_set_read_ex)               \
    X(BIO_meth_set_write_ex)              \
    X(BIO_new)                            \
    X(BIO_set_data)                       \
    X(BIO_set_flags)                      \
    X(ERR_clear_error)                    \
    X(ERR_get_error)                      \
    X(ERR_reason_error_string)            \
    X(SSL_CTX_check_private_key)          \
    X(SSL_CTX_ctrl)                       \
    X(SSL_CTX_free)                       \
    X(SSL_CTX_load_verify_file)           \
    X(SSL_CTX_new)                        \
    X(SSL_CTX_set_alpn_select_cb)         \
    X(SSL_CTX_set_cipher_list)            \
    X(SSL_CTX_set_default_passwd_cb)      \
    X(SSL_CTX_set_default_verify_paths)   \
    X(SSL_CTX_set_options)                \
    X(SSL_CTX_set_verify)                 \
    X(SSL_CTX_use_PrivateKey_file)        \
    X(SSL_CTX_use_certificate_chain_file) \
    X(SSL_ctrl)                           \
    X(SSL_free)                           \
    X(SSL_get0_param)                     \
    X(SSL_get_error)                      \
    X(SSL_get_verify_result)              \
    X(SSL_is_init_finished)               \
    X(SSL_new)                            \
    X(SSL_read_ex)                        \
    X(SSL_select_next_proto)              \
    X(SSL_set_accept_state)               \
    X(SSL_set_alpn_protos)                \
    X(SSL_set_bio)                        \
    X(SSL_set_connect_state)              \
    X(SSL_shutdown)                       \
    X(SSL_write_ex)                       \
    X(TLS_method)                         \
    X(X509_VERIFY_PARAM_set1_host)        \
    X(X509_VERIFY_PARAM_set1_ip_asc)      \
    X(X509_verify_cert_error_string)

typedef struct {
#define PD_OPENSSL_POINTER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
    PD_OPENSSL_FUNCTIONS(PD_OPENSSL_POINTER)
#undef PD_OPENSSL_POINTER
} pd_openssl_functions;

/* Filled once pd_openssl_load has succeeded. */
extern pd_openssl_functions pd_openssl;

/* For any thread, any number of times. */
pd_status pd_openssl_load(pd_error *err);
/* The first cause in this thread's queue of errors, which it empties. */
const char *pd_openssl_reason(void);

#endif
