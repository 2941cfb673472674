#include "server/auth.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool fits_in_header(pd_str key) {
    for (size_t i = 0; i < key.size; i++)
        if ((uint8_t)key.data[i] < ' ' || key.data[i] == 0x7f) return false;
    return key.size && key.data[0] != ' ' && key.data[key.size - 1] != ' ';
}

pd_status pd_auth_init(pd_auth *auth, const char *const *keys, size_t n_keys, pd_error *err) {
    *auth = (pd_auth){0};
    if (sodium_init() < 0) return pd_fail(err, PD_INTERNAL, "libsodium failed to start");
    for (size_t i = 0; i < n_keys; i++)
        if (!fits_in_header(pd_str_of(keys[i])))
            return pd_fail(err, PD_INVALID, "API key %zu is empty, or has a control character or a space at one end",
                           i + 1);
    if (!n_keys) return PD_OK;
    auth->digests = calloc(n_keys, sizeof *auth->digests);
    if (!auth->digests) return pd_fail_no_memory(err);
    auth->n_keys = (uint32_t)n_keys;
    for (size_t i = 0; i < n_keys; i++)
        crypto_generichash(auth->digests[i], sizeof *auth->digests, (const uint8_t *)keys[i], strlen(keys[i]), NULL, 0);
    return PD_OK;
}

void pd_auth_free(pd_auth *auth) {
    free(auth->digests);
    *auth = (pd_auth){0};
}

pd_status pd_auth_check(const pd_auth *auth, pd_str authorization, uint32_t *tenant, pd_error *err) {
    *tenant = 0;
    if (!auth->n_keys) return PD_OK;
    static const char scheme[] = "Bearer ";
    size_t start = sizeof scheme - 1;
    if (authorization.size < start || strncasecmp(authorization.data, scheme, start) != 0)
        return pd_fail(err, PD_UNAUTHENTICATED, "an API key is needed, as \"Authorization: Bearer KEY\"");
    while (start < authorization.size && authorization.data[start] == ' ') start++;

    uint8_t digest[sizeof *auth->digests];
    crypto_generichash(digest, sizeof digest, (const uint8_t *)authorization.data + start, authorization.size - start,
                       NULL, 0);
    bool found = false;
    for (uint32_t i = auth->n_keys; i-- > 0;) {
        bool match = sodium_memcmp(digest, auth->digests[i], sizeof digest) == 0;
        *tenant = match ? i : *tenant;
        found |= match;
    }
    return found ? PD_OK : pd_fail(err, PD_UNAUTHENTICATED, "the API key is not valid");
}
