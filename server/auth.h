/* API keys. The time that a check takes tells nothing about any key, not even its length. */
#ifndef PD_SERVER_AUTH_H
#define PD_SERVER_AUTH_H

#include "base/buffer.h"

#include <stdint.h>

typedef struct {
    uint8_t (*digests)[32];
    uint32_t n_keys;
} pd_auth;

/* Refuses a key that no client could send in a header. */
pd_status pd_auth_init(pd_auth *auth, const char *const *keys, size_t n_keys, pd_error *err);
void pd_auth_free(pd_auth *auth);

/* Takes the value of an Authorization header, with NULL `data` if there was none, and gives the index of its key.
 * Without keys, everyone is let in as tenant 0. */
pd_status pd_auth_check(const pd_auth *auth, pd_str authorization, uint32_t *tenant, pd_error *err);

#endif
