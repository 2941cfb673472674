/* Checks a file against its name in the hub's cache. That is its SHA-256 if it is large, and otherwise its git object
 * id, a SHA-1. A mirror may use some other tag; then there is nothing to check. */
#ifndef PD_MODEL_HUB_DIGEST_H
#define PD_MODEL_HUB_DIGEST_H

#include <sodium/crypto_hash_sha256.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint32_t words[5];
    uint8_t block[64];
    uint64_t size;
} pd_sha1;

typedef struct {
    const char *tag;
    enum { PD_DIGEST_NONE, PD_DIGEST_GIT, PD_DIGEST_SHA256 } kind;
    union {
        pd_sha1 sha1;
        crypto_hash_sha256_state sha256;
    };
} pd_hub_digest;

/* Borrows `tag`. */
void pd_hub_digest_start(pd_hub_digest *digest, const char *tag, uint64_t file_size);
void pd_hub_digest_add(pd_hub_digest *digest, const void *data, size_t size);
/* Ends the digest. */
bool pd_hub_digest_matches(pd_hub_digest *digest);

/* Whether `text` is exactly that many lower-case hexadecimal digits. */
bool pd_hub_is_hex(const char *text, size_t n_digits);
enum { PD_GIT_ID_DIGITS = 40, PD_SHA256_DIGITS = 64 };

#endif
