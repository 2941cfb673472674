/* The name of a page's content, the same in every tier and across restarts.
 *
 * Keys form a chain of keyed BLAKE2b: each is the hash of one page's tokens under the key before it, so it stands for
 * the whole prefix, the model and the tenant. A hit is never compared token by token, which is why the hash has to be
 * a cryptographic one. */
#ifndef PD_KVCACHE_KEY_H
#define PD_KVCACHE_KEY_H

#include "base/buffer.h"

#include <stdint.h>
#include <string.h>

enum { PD_KV_KEY_BYTES = 32 };

typedef struct {
    uint8_t bytes[PD_KV_KEY_BYTES];
} pd_kv_key;

/* Picks the fastest code for this processor. */
pd_status pd_kv_keys_init(pd_error *err);

/* What comes before a sequence's first page. `model` stands for all that a page depends on, apart from its tokens. */
pd_kv_key pd_kv_key_root(const pd_kv_key *model, pd_str scope, pd_str salt);
pd_kv_key pd_kv_key_next(const pd_kv_key *parent, const int32_t *tokens, uint32_t n_tokens);

/* The same tokens fill one page in each group of layers. */
static inline pd_kv_key pd_kv_key_in_group(pd_kv_key key, uint32_t group) {
    key.bytes[0] ^= (uint8_t)group;
    return key;
}

static inline bool pd_kv_key_equal(const pd_kv_key *a, const pd_kv_key *b) { return memcmp(a, b, sizeof *a) == 0; }

#endif
