#include "engine/sessions/sessions.h"

#include "base/clock.h"
#include "base/math.h"
#include "engine/sessions/check.h"
#include "engine/sessions/worker.h"
#include "engine/stats.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_VARIANTS = 256 }; /* on a GPU, each holds compiled kernels */
enum { N_BUCKETS = 4096 };

struct pd_sessions {
    pd_sessions_config config;
    uint32_t max_pages;
    pd_kv_lender *lender;
    pd_session_worker *worker;

    pd_list buckets[N_BUCKETS]; /* the sessions that can be found, by id */
    pd_list by_use;             /* the same, least recently used first */
    pd_list variants;
    uint32_t n_variants;
    uint8_t hash_key[crypto_shorthash_KEYBYTES];
    atomic_uint n_sessions; /* those that are opening or closing included */
    atomic_ullong n_expired, n_stateless;
};

pd_status pd_sessions_new(const pd_sessions_config *config, uint32_t n_pool_pages, pd_sessions **out, pd_error *err) {
    PD_ASSERT(config->pool_share > 0 && config->pool_share <= 1);
    if (sodium_init() < 0) return pd_fail(err, PD_INTERNAL, "cannot start libsodium");
    pd_sessions *sessions = calloc(1, sizeof *sessions);
    if (!sessions) return pd_fail_no_memory(err);
    sessions->config = *config;
    sessions->max_pages = (uint32_t)(n_pool_pages * config->pool_share);
    crypto_shorthash_keygen(sessions->hash_key);
    sessions->lender = pd_kv_lender_new(sessions->max_pages);
    if (sessions->lender)
        sessions->worker = pd_session_worker_new(config->attender, sessions->lender, n_pool_pages, sessions->max_pages);
    if (!sessions->worker) {
        pd_kv_lender_free(sessions->lender);
        free(sessions);
        return pd_fail_no_memory(err);
    }
    *out = sessions;
    return PD_OK;
}

pd_kv_lender *pd_sessions_lender(pd_sessions *sessions) { return sessions->lender; }

const pd_sessions_config *pd_sessions_get_config(const pd_sessions *sessions) { return &sessions->config; }

uint32_t pd_sessions_max_tokens(const pd_sessions *sessions) {
    const pd_attender *attender = sessions->config.attender;
    uint64_t in_share =
        (uint64_t)(sessions->max_pages / attender->geometry.n_groups) * attender->geometry.kv.page_tokens;
    return (uint32_t)PD_MIN(in_share, attender->limits.max_keys);
}

void pd_sessions_set_wake(pd_sessions *sessions, void (*wake)(void *context), void *context) {
    pd_session_worker_set_wake(sessions->worker, wake, context);
}

void pd_sessions_refuse_all(pd_sessions *sessions) { pd_session_worker_refuse_all(sessions->worker); }

void pd_sessions_note_stateless(pd_sessions *sessions, const pd_error *result) {
    if (result->status == PD_OK) sessions->n_stateless++;
    if (result->status == PD_DEVICE) pd_session_worker_fail(sessions->worker, result);
}

/* ---------------------------------------------------------------- variants */

static pd_session_variant *find_variant(const pd_sessions *sessions, const pd_attend_options *wanted) {
    for (pd_link *link = sessions->variants.first; link; link = link->next) {
        pd_session_variant *variant = PD_OWNER(link, pd_session_variant, link);
        if (pd_attend_options_equal(&variant->options, wanted)) return variant;
    }
    return NULL;
}

static void use_variant(pd_session *session, pd_session_variant *variant) {
    session->variant = variant;
    if (variant) variant->n_sessions++;
}

static void free_built(const pd_sessions *sessions, pd_attend_variant *built) {
    sessions->config.attender->ops->free_variant(sessions->config.attender, built);
}

/* Another OPEN may have built the same meanwhile. */
static pd_status adopt_variant(pd_sessions *sessions, pd_session_call *call, pd_error *err) {
    pd_session_variant *variant = find_variant(sessions, &call->options);
    if (variant || sessions->n_variants == MAX_VARIANTS) free_built(sessions, call->variant);
    if (!variant && sessions->n_variants == MAX_VARIANTS)
        return pd_fail(err, PD_BUSY, "the open sessions already have %d different sets of options", MAX_VARIANTS);
    if (!variant) {
        variant = malloc(sizeof *variant);
        if (!variant) {
            free_built(sessions, call->variant);
            return pd_fail_no_memory(err);
        }
        *variant = (pd_session_variant){.options = call->options, .built = call->variant};
        pd_list_append(&sessions->variants, &variant->link);
        sessions->n_variants++;
    }
    use_variant(call->child, variant);
    return PD_OK;
}

static void leave_variant(pd_sessions *sessions, pd_session_variant *variant) {
    if (!variant || --variant->n_sessions) return;
    pd_list_remove(&sessions->variants, &variant->link);
    sessions->n_variants--;
    free_built(sessions, variant->built);
    free(variant);
}

/* ---------------------------------------------------------------- a session's life */

static pd_status new_session(pd_sessions *sessions, pd_session_call *call, pd_session_variant *variant, bool rolling,
                             pd_error *err) {
    if (sessions->n_sessions >= sessions->config.max_sessions)
        return pd_fail(err, PD_BUSY, "the server has its limit of %u sessions open", sessions->config.max_sessions);
    uint32_t n_layers = sessions->config.attender->geometry.n_layers;
    pd_session *session = calloc(1, sizeof *session + n_layers * sizeof *session->lengths);
    if (!session) return pd_fail_no_memory(err);
    session->tenant = call->tenant;
    session->rolling = rolling;
    session->cache.lengths = session->lengths;
    use_variant(session, variant);
    sessions->n_sessions++;
    call->child = session;
    return PD_OK;
}

static void free_session(pd_sessions *sessions, pd_session *session) {
    leave_variant(sessions, session->variant);
    pd_session_cache_free(&session->cache);
    free(session);
    sessions->n_sessions--;
}

/* An id is a secret, so neither its bucket nor the comparison may tell how near a guess was. */
static pd_list *bucket_of(pd_sessions *sessions, const char *id) {
    uint64_t hash;
    crypto_shorthash((uint8_t *)&hash, (const uint8_t *)id, PD_SESSION_ID_SIZE, sessions->hash_key);
    return &sessions->buckets[hash % N_BUCKETS];
}

static pd_session *find_session(pd_sessions *sessions, pd_str id, uint32_t tenant) {
    if (id.size != PD_SESSION_ID_SIZE) return NULL;
    for (pd_link *link = bucket_of(sessions, id.data)->first; link; link = link->next) {
        pd_session *session = PD_OWNER(link, pd_session, bucket_link);
        if (sodium_memcmp(session->id, id.data, id.size) == 0 && session->tenant == tenant) return session;
    }
    return NULL;
}

static void list_session(pd_sessions *sessions, pd_session *session, char id[PD_SESSION_ID_SIZE + 1]) {
    uint8_t bytes[PD_SESSION_ID_SIZE / 2];
    randombytes_buf(bytes, sizeof bytes);
    sodium_bin2hex(id, PD_SESSION_ID_SIZE + 1, bytes, sizeof bytes);
    memcpy(session->id, id, sizeof session->id);
    session->is_listed = true;
    session->used_ns = pd_now_ns();
    pd_list_append(bucket_of(sessions, id), &session->bucket_link);
    pd_list_append(&sessions->by_use, &session->use_link);
}

static void unlist_session(pd_sessions *sessions, pd_session *session) {
    session->is_listed = false;
    pd_list_remove(bucket_of(sessions, session->id), &session->bucket_link);
    pd_list_remove(&sessions->by_use, &session->use_link);
}

static void touch(pd_sessions *sessions, pd_session *session, uint64_t now_ns) {
    session->used_ns = now_ns;
    pd_list_remove(&sessions->by_use, &session->use_link);
    pd_list_append(&sessions->by_use, &session->use_link);
}

/* ---------------------------------------------------------------- calls */

static void post(pd_sessions *sessions, pd_session *session, pd_session_call *call) {
    call->session = session;
    session->n_calls++;
    if (call->verb == PD_SESSION_CLOSE) unlist_session(sessions, session);
    pd_session_worker_post(sessions->worker, call);
}

static void close_unasked(pd_sessions *sessions, pd_session *session) {
    session->closing.verb = PD_SESSION_CLOSE;
    post(sessions, session, &session->closing);
}

static pd_status submit_open(pd_sessions *sessions, pd_session_call *call, pd_error *err) {
    PD_TRY(pd_session_check_open(call, err));
    if (call->options.scale == 0) call->options.scale = pd_attend_default_scale(sessions->config.attender);
    PD_TRY(pd_session_worker_start(sessions->worker, err));
    PD_TRY(new_session(sessions, call, find_variant(sessions, &call->options), call->rolling, err));
    pd_session_worker_post(sessions->worker, call);
    return PD_OK;
}

pd_status pd_sessions_submit(pd_sessions *sessions, pd_session_call *call, pd_error *err) {
    if (call->verb == PD_SESSION_OPEN) return submit_open(sessions, call, err);
    pd_session *session = find_session(sessions, call->session_id, call->tenant);
    if (!session)
        return pd_fail(err, PD_NOT_FOUND, "there is no such session; it may have been closed or have expired");
    touch(sessions, session, pd_now_ns());
    if (call->verb == PD_SESSION_ATTEND)
        PD_TRY(pd_session_check_attend(call, &sessions->config.attender->geometry, err));
    if (call->stats && !sessions->config.attender->ops->gives_stats(session->variant->built))
        return pd_fail(err, PD_UNSUPPORTED,
                       "return_stats needs cuDNN, which cannot serve this session: on a GPU it excludes "
                       "--kv-cache-dtype fp8, --deterministic and --attention-backend native");
    if (call->verb == PD_SESSION_FORK) PD_TRY(new_session(sessions, call, session->variant, session->rolling, err));
    post(sessions, session, call);
    return PD_OK;
}

static void take_child(pd_sessions *sessions, pd_session_call *call) {
    if (call->variant) adopt_variant(sessions, call, &call->error);
    if (call->error.status == PD_OK)
        list_session(sessions, call->child, call->new_id);
    else
        free_session(sessions, call->child);
}

pd_session_call *pd_sessions_next_done(pd_sessions *sessions) {
    for (pd_session_call *call; (call = pd_session_worker_next_done(sessions->worker));) {
        if (call->child) take_child(sessions, call);
        pd_session *session = call->session;
        if (!session) return call;
        bool is_callers = call != &session->closing;
        session->n_calls--;
        if (session->is_listed)
            touch(sessions, session, pd_now_ns());
        else if (!session->n_calls)
            free_session(sessions, session);
        if (is_callers) return call;
    }
    return NULL;
}

void pd_sessions_abandon(pd_sessions *sessions, const pd_session_call *call) {
    pd_session *session = find_session(sessions, pd_str_of(call->new_id), call->tenant);
    if (session) close_unasked(sessions, session);
}

void pd_sessions_expire(pd_sessions *sessions, uint64_t now_ns) {
    while (sessions->by_use.first) {
        pd_session *oldest = PD_OWNER(sessions->by_use.first, pd_session, use_link);
        if (now_ns <= oldest->used_ns || (double)(now_ns - oldest->used_ns) <= sessions->config.idle_timeout_s * 1e9)
            return;
        if (oldest->n_calls) {
            touch(sessions, oldest, now_ns);
        } else {
            sessions->n_expired++;
            close_unasked(sessions, oldest);
        }
    }
}

void pd_sessions_free(pd_sessions *sessions) {
    if (!sessions) return;
    pd_session_worker_set_wake(sessions->worker, NULL, NULL);
    pd_session_worker_stop(sessions->worker);
    PD_ASSERT(!pd_sessions_next_done(sessions));
    for (pd_link *link; (link = pd_list_pop(&sessions->by_use));)
        free_session(sessions, PD_OWNER(link, pd_session, use_link));
    pd_session_worker_free(sessions->worker);
    pd_kv_lender_free(sessions->lender);
    free(sessions);
}

/* ---------------------------------------------------------------- for any thread */

void pd_sessions_add_stats(pd_sessions *sessions, struct pd_engine_stats *stats) {
    pd_session_worker_state state = pd_session_worker_get_state(sessions->worker);
    stats->sessions = state.stats;
    stats->sessions.n_sessions = sessions->n_sessions;
    stats->sessions.expired_sessions = sessions->n_expired;
    stats->sessions.stateless_calls = sessions->n_stateless;

    /* The engine learns of returned pages only between steps, and a client that has closed a session should not. */
    stats->n_held_pages = PD_MIN(stats->n_held_pages - stats->n_lent_pages + state.stats.n_pages, stats->n_pages);
    stats->n_cached_pages = PD_MIN(stats->n_cached_pages, stats->n_pages - stats->n_held_pages);
    stats->n_free_pages = stats->n_pages - stats->n_held_pages - stats->n_cached_pages;

    if (state.has_work && (!stats->has_work || state.progress_ns < stats->progress_ns))
        stats->progress_ns = state.progress_ns;
    stats->has_work |= state.has_work;
}

const pd_error *pd_sessions_failure(pd_sessions *sessions) {
    return pd_session_worker_get_state(sessions->worker).failure;
}
