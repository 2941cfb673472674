#include "model/hub/digest.h"

#include <inttypes.h>
#include <sodium/utils.h>
#include <stdio.h>
#include <string.h>

/* SHA-1 as FIPS 180-4 defines it; libsodium has none. Only files of a few megabytes come this way. */

static uint32_t rotate(uint32_t word, int bits) { return word << bits | word >> (32 - bits); }

static uint32_t round_term(int round, uint32_t b, uint32_t c, uint32_t d) {
    if (round < 20) return ((b & c) | (~b & d)) + 0x5a827999;
    if (round < 40) return (b ^ c ^ d) + 0x6ed9eba1;
    if (round < 60) return ((b & c) | (b & d) | (c & d)) + 0x8f1bbcdc;
    return (b ^ c ^ d) + 0xca62c1d6;
}

static void sha1_absorb_block(pd_sha1 *sha1) {
    uint32_t schedule[80] = {0}, v[5];
    for (int i = 0; i < 64; i++) schedule[i / 4] = schedule[i / 4] << 8 | sha1->block[i];
    for (int i = 16; i < 80; i++)
        schedule[i] = rotate(schedule[i - 3] ^ schedule[i - 8] ^ schedule[i - 14] ^ schedule[i - 16], 1);
    memcpy(v, sha1->words, sizeof v);
    for (int i = 0; i < 80; i++) {
        uint32_t fresh = rotate(v[0], 5) + round_term(i, v[1], v[2], v[3]) + v[4] + schedule[i];
        v[4] = v[3];
        v[3] = v[2];
        v[2] = rotate(v[1], 30);
        v[1] = v[0];
        v[0] = fresh;
    }
    for (int i = 0; i < 5; i++) sha1->words[i] += v[i];
}

static void sha1_add(pd_sha1 *sha1, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) {
        sha1->block[sha1->size++ % 64] = ((const uint8_t *)data)[i];
        if (sha1->size % 64 == 0) sha1_absorb_block(sha1);
    }
}

static void sha1_finish(pd_sha1 *sha1, uint8_t hash[20]) {
    uint64_t n_bits = sha1->size * 8;
    sha1_add(sha1, "\x80", 1);
    while (sha1->size % 64 != 56) sha1_add(sha1, "", 1);
    for (int shift = 56; shift >= 0; shift -= 8) sha1_add(sha1, &(uint8_t){(uint8_t)(n_bits >> shift)}, 1);
    for (int i = 0; i < 20; i++) hash[i] = (uint8_t)(sha1->words[i / 4] >> (24 - i % 4 * 8));
}

bool pd_hub_is_hex(const char *text, size_t n_digits) {
    return strspn(text, "0123456789abcdef") == n_digits && !text[n_digits];
}

void pd_hub_digest_start(pd_hub_digest *digest, const char *tag, uint64_t file_size) {
    *digest = (pd_hub_digest){.tag = tag};
    if (pd_hub_is_hex(tag, PD_SHA256_DIGITS)) {
        digest->kind = PD_DIGEST_SHA256;
        crypto_hash_sha256_init(&digest->sha256);
    } else if (pd_hub_is_hex(tag, PD_GIT_ID_DIGITS)) {
        digest->kind = PD_DIGEST_GIT;
        digest->sha1 = (pd_sha1){.words = {0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476, 0xc3d2e1f0}};
        char header[32];
        sha1_add(&digest->sha1, header, (size_t)snprintf(header, sizeof header, "blob %" PRIu64, file_size) + 1);
    }
}

void pd_hub_digest_add(pd_hub_digest *digest, const void *data, size_t size) {
    if (digest->kind == PD_DIGEST_SHA256) crypto_hash_sha256_update(&digest->sha256, data, size);
    if (digest->kind == PD_DIGEST_GIT) sha1_add(&digest->sha1, data, size);
}

bool pd_hub_digest_matches(pd_hub_digest *digest) {
    if (digest->kind == PD_DIGEST_NONE) return true;
    uint8_t hash[PD_SHA256_DIGITS / 2];
    char hex[PD_SHA256_DIGITS + 1];
    if (digest->kind == PD_DIGEST_SHA256)
        crypto_hash_sha256_final(&digest->sha256, hash);
    else
        sha1_finish(&digest->sha1, hash);
    return strcmp(sodium_bin2hex(hex, sizeof hex, hash, strlen(digest->tag) / 2), digest->tag) == 0;
}
