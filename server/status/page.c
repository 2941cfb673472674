#include "server/status/page.h"

#include <sodium.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    char base64[sodium_base64_ENCODED_LEN(crypto_hash_sha256_BYTES, sodium_base64_VARIANT_ORIGINAL)];
} digest;

static digest digest_between(const char *opening, const char *closing) {
    const pd_str html = pd_status_page_html;
    const char *start = memmem(html.data, html.size, opening, strlen(opening));
    const char *end = memmem(html.data, html.size, closing, strlen(closing));
    PD_ASSERT(start && end && start < end);
    start += strlen(opening);
    uint8_t hash[crypto_hash_sha256_BYTES];
    crypto_hash_sha256(hash, (const uint8_t *)start, (size_t)(end - start));
    digest result;
    sodium_bin2base64(result.base64, sizeof result.base64, hash, sizeof hash, sodium_base64_VARIANT_ORIGINAL);
    return result;
}

void pd_status_page_reply(pd_exchange *exchange) {
    /* Only our own script runs, it talks only to us, and no string can become markup. */
    char policy[384];
    snprintf(policy, sizeof policy,
             "default-src 'none'; script-src 'sha256-%s'; style-src 'sha256-%s'; connect-src 'self'; img-src data:; "
             "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
             digest_between("<script>", "</script>").base64, digest_between("<style>", "</style>").base64);
    pd_exchange_add_header(exchange, "content-security-policy", policy);
    pd_exchange_add_header(exchange, "x-content-type-options", "nosniff");
    pd_exchange_add_header(exchange, "referrer-policy", "no-referrer");
    pd_exchange_add_header(exchange, "cache-control", "no-cache");
    pd_exchange_reply(exchange, 200, "text/html; charset=utf-8", pd_status_page_html);
}
