#include "kvcache/key.h"
#include "tests/support/check.h"

#include <sodium.h>

/* Keys name files that outlive a release, so they must not change. The value is from Python's hashlib.blake2b. */
TEST(keys_are_a_chain_of_keyed_blake2b) {
    CHECK_OK(pd_kv_keys_init(&check_error));
    pd_kv_key root = pd_kv_key_root(&(pd_kv_key){{7}}, pd_str_of("scope"), pd_str_of("salt"));
    pd_kv_key key = pd_kv_key_next(&root, (int32_t[]){1, 2, 70000}, 3);
    char hex[2 * PD_KV_KEY_BYTES + 1];
    CHECK_STR(sodium_bin2hex(hex, sizeof hex, key.bytes, sizeof key.bytes),
              "1624293eace955b580ccc8b3b154c1c5bf8c27de5face997ee344782dfaa7f37");
}
