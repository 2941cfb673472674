#include "engine/sessions/batcher.h"

#include "base/math.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_LENGTH = INT32_MAX };

bool pd_batcher_init(pd_batcher *batcher, const pd_attender *attender, uint32_t n_pool_pages, uint32_t max_pages) {
    *batcher = (pd_batcher){
        .pages = {.geometry = &attender->geometry,
                  .references = calloc((size_t)n_pool_pages + 1, sizeof(uint32_t)),
                  .spare.pages = calloc((size_t)max_pages + 1, sizeof(int32_t))},
        .stats.max_pages = max_pages,
        .limits = attender->limits,
        .pieces = calloc(attender->limits.max_pieces, sizeof(pd_attend_piece)),
        .callers = calloc(attender->limits.max_pieces, sizeof(pd_session_call *)),
    };
    return batcher->pages.references && batcher->pages.spare.pages && batcher->pieces && batcher->callers;
}

void pd_batcher_free(pd_batcher *batcher) {
    pd_buf_free(&batcher->pages.copies);
    free(batcher->pages.references);
    free(batcher->pages.spare.pages);
    free(batcher->pieces);
    free(batcher->callers);
}

static void end_call(pd_batcher *batcher, pd_session_call *call) {
    if (call->error.status != PD_OK && call->chain) atomic_store(&call->chain->is_broken, true);
    pd_list_remove(&batcher->queue, &call->link);
    pd_list_append(&batcher->done, &call->link);
}

static uint32_t page_tokens(const pd_batcher *batcher) { return batcher->pages.geometry->kv.page_tokens; }

/* The first position that the layer still holds. */
static uint32_t held_from(const pd_batcher *batcher, const pd_session *session, uint32_t layer) {
    return pd_session_table_of(&batcher->pages, &session->cache, layer)->first * page_tokens(batcher);
}

static uint32_t first_visible(const pd_session *session, uint32_t position) {
    uint32_t window = session->variant->options.left_bound;
    return window && position >= window ? position - window + 1 : 0;
}

/* ---------------------------------------------------------------- calls that need no device */

static pd_status truncate_session(pd_batcher *batcher, pd_session *session, uint32_t length, pd_error *err) {
    uint32_t longest = 0;
    for (uint32_t layer = 0; layer < batcher->pages.geometry->n_layers; layer++) {
        longest = PD_MAX(longest, session->lengths[layer]);
        if (length && first_visible(session, length) < held_from(batcher, session, layer))
            return pd_fail(err, PD_INVALID, "cannot truncate to %u tokens: the session has rolled past the first %u",
                           length, held_from(batcher, session, layer));
    }
    if (length > longest)
        return pd_fail(err, PD_INVALID, "cannot truncate to %u tokens: the session has %u", length, longest);
    pd_session_cache_truncate(&batcher->pages, &session->cache, length);
    return PD_OK;
}

static void settle(pd_batcher *batcher, pd_session_call *call) {
    pd_session *session = call->session;
    switch (call->verb) {
    case PD_SESSION_FORK:
        if (!pd_session_cache_fork(&batcher->pages, &call->child->cache, &session->cache))
            pd_error_set(&call->error, PD_NO_MEMORY, "out of memory");
        break;
    case PD_SESSION_TRUNCATE: truncate_session(batcher, session, call->length, &call->error); break;
    case PD_SESSION_DESCRIBE:
        memcpy(call->lengths, session->lengths, batcher->pages.geometry->n_layers * sizeof *call->lengths);
        break;
    default: pd_session_cache_truncate(&batcher->pages, &session->cache, 0);
    }
    end_call(batcher, call);
}

/* ---------------------------------------------------------------- beginning to attend */

static pd_status check_lengths(const pd_batcher *batcher, const pd_session_call *call, pd_error *err) {
    uint32_t from = held_from(batcher, call->session, call->layer), n_queries = call->q.n_tokens;
    uint64_t length = (uint64_t)call->session->lengths[call->layer] + call->k.n_tokens;
    if (length - from > batcher->limits.max_keys || length > MAX_LENGTH)
        return pd_fail(err, PD_BUSY, "the session is full: it can have %u tokens",
                       length > MAX_LENGTH ? MAX_LENGTH : batcher->limits.max_keys);
    if (n_queries > length)
        return pd_fail(err, PD_INVALID, "q has %u tokens, but layer %u has only %u", n_queries, call->layer,
                       (uint32_t)length);
    if (first_visible(call->session, (uint32_t)length - n_queries) < from)
        return pd_fail(err, PD_INVALID, "q reaches back to the first %u tokens, which the session has rolled past",
                       from);
    return PD_OK;
}

/* Leaves the call as it is if it must wait for pages. Those are handed out in order, so that none starves. */
static pd_status begin(pd_batcher *batcher, pd_session_call *call, pd_error *err) {
    pd_session_pages *pages = &batcher->pages;
    pd_session_cache *cache = &call->session->cache;
    PD_TRY(check_lengths(batcher, call, err));
    uint32_t n_needed = pd_session_cache_pages_to_append(pages, cache, call->layer, call->k.n_tokens);
    uint32_t n_left = batcher->stats.max_pages - pages->n_held;
    if (n_needed > n_left) {
        batcher->stats.refused_calls++;
        return pd_fail(
            err, PD_BUSY,
            "the KV pool is full: the call needs %u more pages, and sessions hold %u of the %u that they may", n_needed,
            pages->n_held, batcher->stats.max_pages);
    }
    if (n_needed && (batcher->n_wanted || n_needed > pages->spare.count)) {
        batcher->n_wanted = PD_MIN(batcher->n_wanted + n_needed, n_left);
        return PD_OK;
    }
    if (!pd_session_cache_append(pages, cache, call->layer, call->k.n_tokens)) return pd_fail_no_memory(err);
    call->length = cache->lengths[call->layer];
    call->has_begun = true;
    return PD_OK;
}

/* ---------------------------------------------------------------- a call's piece of the round */

static uint32_t rows_left(const pd_session_call *call) {
    return PD_MAX(call->k.n_tokens - call->n_stored, call->q.n_tokens - call->n_attended);
}

static bool is_complete(const pd_session_call *call) { return rows_left(call) == 0; }

/* Each piece has one row set aside, so a decode never waits for room. A long call leaves half to those behind it. */
static uint32_t rows_on_offer(const pd_batcher *batcher, const pd_session_call *call) {
    return 1 + (call->link.next ? batcher->n_rows_left / 2 : batcher->n_rows_left);
}

static pd_host_rows rows_from(const pd_session_tensor *tensor, uint32_t token) {
    size_t row_bytes = (size_t)tensor->n_heads * tensor->head_dim * pd_dtype_size(tensor->rows.type);
    return (pd_host_rows){(const char *)tensor->rows.data + token * row_bytes, tensor->rows.type};
}

/* Positions are the session's here, and `pages` is unset: a later call of this round may still move the table. */
static void add_piece(pd_batcher *batcher, pd_session_call *call, uint32_t n_rows) {
    bool bidirectional = call->session->variant->options.bidirectional;
    uint32_t first_new = call->length - call->k.n_tokens + call->n_stored;
    uint32_t n_new = PD_MIN(n_rows, call->length - first_new), n_present = first_new + n_new;
    uint32_t first_query = call->length - call->q.n_tokens + call->n_attended;
    uint32_t n_queries = PD_MIN(n_rows, n_present - PD_MIN(n_present, first_query));
    if (bidirectional && n_present < call->length) n_queries = 0;

    pd_host_rows q = rows_from(&call->q, call->n_attended);
    batcher->callers[batcher->n_pieces] = call;
    batcher->pieces[batcher->n_pieces++] = (pd_attend_piece){
        .variant = call->session->variant->built,
        .layer = call->layer,
        .k = rows_from(&call->k, call->n_stored),
        .v = rows_from(&call->v, call->n_stored),
        .first_new = first_new,
        .n_new = n_new,
        .q = q,
        .n_queries = n_queries,
        .n_keys = bidirectional || !n_queries ? n_present : first_query + n_queries,
        .o = (char *)call->o + ((const char *)q.data - (const char *)call->q.rows.data),
        .stats = call->stats ? call->stats + (size_t)call->n_attended * call->q.n_heads : NULL,
    };
    call->n_stored += n_new;
    call->n_attended += n_queries;
    call->session->runs_in = batcher->round;
    batcher->n_rows_left -= PD_MAX(n_new, n_queries) - 1;
}

/* Leaves out the pages that lie before both the window and the new keys. */
static void point_at_pages(const pd_batcher *batcher, const pd_session *session, pd_attend_piece *piece) {
    const pd_session_table *table = pd_session_table_of(&batcher->pages, &session->cache, piece->layer);
    uint32_t first_read = first_visible(session, piece->n_keys - piece->n_queries);
    uint32_t first_page = PD_MIN(first_read, piece->first_new) / page_tokens(batcher);
    piece->pages = table->pages + (first_page - table->first);
    piece->first_new -= first_page * page_tokens(batcher);
    piece->n_keys -= first_page * page_tokens(batcher);
}

/* ---------------------------------------------------------------- the round */

/* Returns false if the call stays in the way of those that follow it on its session. */
static bool advance(pd_batcher *batcher, pd_session_call *call) {
    bool follows_a_piece = call->session->runs_in == batcher->round;
    if (call->verb != PD_SESSION_ATTEND) {
        if (!follows_a_piece) settle(batcher, call);
        return !follows_a_piece;
    }
    /* It joins an earlier call of its session only as a whole, so that the session can roll when the round is over. */
    uint32_t n_rows = rows_on_offer(batcher, call);
    if (batcher->n_pieces == batcher->limits.max_pieces || (follows_a_piece && rows_left(call) > n_rows)) return false;
    if (!call->has_begun && begin(batcher, call, &call->error) != PD_OK) {
        end_call(batcher, call);
        return true;
    }
    if (call->has_begun) add_piece(batcher, call, n_rows);
    return is_complete(call);
}

static void offer(pd_batcher *batcher, pd_session_call *call) {
    pd_session_chain *chain = call->has_begun ? NULL : call->chain;
    if (chain && atomic_load(&chain->is_broken)) {
        pd_error_set(&call->error, PD_CANCELLED, "an earlier call has failed, or its client has left");
        end_call(batcher, call);
        return;
    }
    bool must_wait = call->session->held_up_in == batcher->round || (chain && chain->held_up_in == batcher->round);
    if (!must_wait && advance(batcher, call)) return;
    call->session->held_up_in = batcher->round;
    if (chain && !call->has_begun) chain->held_up_in = batcher->round;
}

pd_attend_round pd_batcher_plan(pd_batcher *batcher) {
    batcher->round++;
    batcher->n_pieces = batcher->n_wanted = 0;
    batcher->n_rows_left = batcher->limits.max_rows - batcher->limits.max_pieces;
    for (pd_link *link = batcher->queue.first, *next; link; link = next) {
        next = link->next;
        offer(batcher, PD_OWNER(link, pd_session_call, link));
    }
    for (uint32_t i = 0; i < batcher->n_pieces; i++)
        point_at_pages(batcher, batcher->callers[i]->session, &batcher->pieces[i]);
    batcher->stats.n_pages = batcher->pages.n_held;
    const pd_buf *copies = &batcher->pages.copies;
    return (pd_attend_round){(const pd_page_copy *)copies->data, (uint32_t)(copies->size / sizeof(pd_page_copy)),
                             batcher->pieces, batcher->n_pieces};
}

void pd_batcher_commit(pd_batcher *batcher) {
    batcher->stats.rounds++;
    batcher->stats.copied_pages += batcher->pages.copies.size / sizeof(pd_page_copy);
    pd_buf_truncate(&batcher->pages.copies, 0);
    for (uint32_t i = 0; i < batcher->n_pieces; i++) {
        pd_session_call *call = batcher->callers[i];
        pd_session *session = call->session;
        batcher->stats.keys += batcher->pieces[i].n_new;
        batcher->stats.queries += batcher->pieces[i].n_queries;
        if (!is_complete(call)) continue;
        batcher->stats.calls++;
        end_call(batcher, call);
        /* A page more than the window is kept, so that a few drafted tokens can always be taken back. */
        uint64_t n_kept = (uint64_t)session->variant->options.left_bound + page_tokens(batcher);
        if (session->rolling) pd_session_cache_roll(&batcher->pages, &session->cache, n_kept);
    }
    batcher->stats.n_pages = batcher->pages.n_held;
}

void pd_batcher_fail_all(pd_batcher *batcher, const pd_error *error) {
    batcher->n_wanted = 0;
    while (batcher->queue.first) {
        pd_session_call *call = PD_OWNER(batcher->queue.first, pd_session_call, link);
        call->error = *error;
        end_call(batcher, call);
    }
}
