/* TLS 1.2 and 1.3 for client and server. It turns bytes into bytes and leaves the socket to its caller. */
#ifndef PD_PROTO_TLS_H
#define PD_PROTO_TLS_H

#include "base/buffer.h"

typedef struct pd_tls_context pd_tls_context; /* certificates and settings */
typedef struct pd_tls pd_tls;                 /* one connection */

/* Both files are PEM, and may be the same one. Offers HTTP/2 and HTTP/1.1 by ALPN. */
pd_status pd_tls_server_context(const char *chain_file, const char *key_file, pd_tls_context **out, pd_error *err);
/* Trusts the authorities in the PEM file `ca_file` alone or, if that is NULL, the system's. */
pd_status pd_tls_client_context(const char *ca_file, pd_tls_context **out, pd_error *err);
/* Takes NULL. Its connections must be freed first. */
void pd_tls_context_free(pd_tls_context *context);

/* All that is to be sent is appended to `wire`, which is borrowed. Both return NULL if memory has run out. */
pd_tls *pd_tls_accept(pd_tls_context *context, pd_buf *wire);
/* The server must prove that it is `host`, a name or an address. `protocol` is "h2" or "http/1.1". */
pd_tls *pd_tls_connect(pd_tls_context *context, const char *host, const char *protocol, pd_buf *wire);
/* Takes NULL. */
void pd_tls_free(pd_tls *tls);

/* Takes from the front of `input` and gives the next text, which lies in `buffer`. Call it until `text` is empty: then
 * all input is used. It also drives the handshake. PD_CANCELLED if the peer has said that it sends no more. After any
 * other failure `wire` may have an alert for the peer, and nothing more is added to it. */
enum { PD_TLS_RECORD_BYTES = 16 << 10 };
pd_status pd_tls_read(pd_tls *tls, pd_str *input, char buffer[PD_TLS_RECORD_BYTES], pd_str *text, pd_error *err);
/* Whether the handshake has succeeded, and nothing has failed since. */
bool pd_tls_is_open(const pd_tls *tls);
/* Encrypts and empties `text`, unless the connection is not open. A failure sets wire->failed. */
void pd_tls_write(pd_tls *tls, pd_buf *text);
/* Tells the peer that nothing more follows, if the connection is open. Then it no longer is. */
void pd_tls_close(pd_tls *tls);

#endif
