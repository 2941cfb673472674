#include "kvcache/key.h"

#include <sodium.h>

pd_status pd_kv_keys_init(pd_error *err) {
    return sodium_init() < 0 ? pd_fail(err, PD_INTERNAL, "libsodium could not start") : PD_OK;
}

static pd_kv_key hash_under(const pd_kv_key *key, const void *data, size_t size) {
    pd_kv_key out;
    crypto_generichash_blake2b(out.bytes, sizeof out.bytes, data, size, key->bytes, sizeof key->bytes);
    return out;
}

/* Scope and salt are always one link each, so no choice of salt or tokens can stand in for another scope. */
pd_kv_key pd_kv_key_root(const pd_kv_key *model, pd_str scope, pd_str salt) {
    pd_kv_key scoped = hash_under(model, scope.data, scope.size);
    return hash_under(&scoped, salt.data, salt.size);
}

pd_kv_key pd_kv_key_next(const pd_kv_key *parent, const int32_t *tokens, uint32_t n_tokens) {
    return hash_under(parent, tokens, n_tokens * sizeof *tokens);
}
