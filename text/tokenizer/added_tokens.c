#include "text/tokenizer/added_tokens.h"

#include "base/math.h"
#include "text/tokenizer/unicode.h"

#include <stdlib.h>
#include <string.h>

pd_status pd_added_token_read(const json_t *json, pd_added_token *out, pd_error *err) {
    bool special = pd_field_flag(json, "special", json_is_string(json));
    *out = (pd_added_token){
        .content = pd_field_string(json),
        .special = special,
        .normalized = pd_field_flag(json, "normalized", !special),
        .single_word = pd_field_flag(json, "single_word", false),
        .lstrip = pd_field_flag(json, "lstrip", false),
        .rstrip = pd_field_flag(json, "rstrip", false),
    };
    return out->content.data ? PD_OK : pd_field_text(json, "content", &out->content, err);
}

pd_added_token *pd_added_find(const pd_added_tokens *added, pd_str content) {
    int32_t index = pd_string_map_get(&added->indexes, content);
    return index < 0 ? NULL : pd_added_at(added, (size_t)index);
}

pd_status pd_added_put(pd_added_tokens *added, const pd_bpe *bpe, pd_added_token token, pd_error *err) {
    if (!token.content.size) return PD_OK;
    pd_added_token *known = pd_added_find(added, token.content);
    if (known) {
        token.id = known->id;
        token.special = token.special || known->special;
        *known = token;
        return PD_OK;
    }
    token.id = pd_string_map_get(&bpe->vocabulary, token.content);
    if (token.id < 0) token.id = PD_MAX(added->id_bound, (int32_t)bpe->vocabulary.count);
    if (token.id > PD_MAX_TOKEN_ID) return pd_fail(err, PD_INVALID, "there are too many tokens");
    added->id_bound = PD_MAX(added->id_bound, token.id + 1);

    int32_t index = (int32_t)pd_added_count(added);
    pd_buf_append(&added->list, &token, sizeof token);
    return added->list.failed ? pd_fail_no_memory(err) : pd_string_map_put(&added->indexes, token.content, index, err);
}

static pd_status fill_texts(pd_added_tokens *added, const pd_normalizer *normalizer, pd_rewrite_memory *memory,
                            pd_error *err) {
    for (size_t i = 0; i < pd_added_count(added); i++) {
        pd_added_token *token = pd_added_at(added, i);
        pd_piece piece = {.text = token->content};
        if (token->normalized) {
            PD_TRY(pd_normalize(normalizer, memory, &piece, err));
            pd_buf_append(&added->normalized_texts, piece.text.data, piece.text.size);
        }
        token->text = piece.text;
    }
    if (added->normalized_texts.failed) return pd_fail_no_memory(err);

    /* Only now has the buffer stopped moving. */
    const char *at = added->normalized_texts.data;
    for (size_t i = 0; i < pd_added_count(added); i++) {
        pd_added_token *token = pd_added_at(added, i);
        if (!token->normalized) continue;
        token->text.data = at;
        at += token->text.size;
    }
    return PD_OK;
}

static int compare_texts(const void *a, const void *b) {
    const pd_added_token *left = *(const pd_added_token *const *)a, *right = *(const pd_added_token *const *)b;
    int order = memcmp(left->text.data, right->text.data, PD_MIN(left->text.size, right->text.size));
    if (!order) order = (left->text.size > right->text.size) - (left->text.size < right->text.size);
    return order ? order : left->id - right->id;
}

static void add_to_set(pd_added_set *set, const pd_added_token *token) {
    set->tokens[set->count++] = token;
    set->first_bytes[(uint8_t)token->text.data[0]] = true;
}

static pd_status fill_set(const pd_added_tokens *added, bool normalized, pd_added_set *set, pd_error *err) {
    set->tokens = calloc(pd_added_count(added) + 1, sizeof *set->tokens);
    if (!set->tokens) return pd_fail_no_memory(err);
    for (size_t i = 0; i < pd_added_count(added); i++) {
        const pd_added_token *token = pd_added_at(added, i);
        if (token->normalized == normalized && token->text.size) add_to_set(set, token);
    }
    qsort(set->tokens, set->count, sizeof *set->tokens, compare_texts);
    return PD_OK;
}

static pd_status fill_specials(pd_added_tokens *added, pd_error *err) {
    pd_added_set *set = &added->specials;
    set->tokens = calloc(pd_added_count(added) + 1, sizeof *set->tokens);
    added->special_copies = calloc(pd_added_count(added) + 1, sizeof *added->special_copies);
    if (!set->tokens || !added->special_copies) return pd_fail_no_memory(err);
    for (size_t i = 0; i < pd_added_count(added); i++) {
        pd_added_token *copy = &added->special_copies[i];
        *copy = *pd_added_at(added, i);
        copy->text = copy->content;
        if (copy->special) add_to_set(set, copy);
    }
    qsort(set->tokens, set->count, sizeof *set->tokens, compare_texts);
    return PD_OK;
}

pd_status pd_added_finish(pd_added_tokens *added, const pd_normalizer *normalizer, pd_error *err) {
    pd_rewrite_memory memory = {0};
    pd_status status = fill_texts(added, normalizer, &memory, err);
    pd_rewrite_memory_free(&memory);
    PD_TRY(status);
    PD_TRY(fill_specials(added, err));
    PD_TRY(fill_set(added, false, &added->raw, err));
    return fill_set(added, true, &added->normalized, err);
}

void pd_added_free(pd_added_tokens *added) {
    pd_buf_free(&added->list);
    pd_string_map_free(&added->indexes);
    pd_buf_free(&added->normalized_texts);
    free(added->raw.tokens);
    free(added->normalized.tokens);
    free(added->specials.tokens);
    free(added->special_copies);
}

/* Among tokens that share their first `depth` bytes, the first whose next byte is at least `byte`. */
static size_t lower_bound(const pd_added_set *set, size_t low, size_t high, size_t depth, int byte) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        pd_str text = set->tokens[middle]->text;
        if (text.size <= depth || (uint8_t)text.data[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* `*is_cut` says whether the text ends where a token could still go on. */
static const pd_added_token *longest_at(const pd_added_set *set, pd_str text, size_t start, bool *is_cut) {
    const pd_added_token *longest = NULL;
    size_t low = 0, high = set->count;
    for (size_t depth = 0; start + depth < text.size; depth++) {
        int byte = (uint8_t)text.data[start + depth];
        low = lower_bound(set, low, high, depth, byte);
        high = lower_bound(set, low, high, depth, byte + 1);
        if (low == high) break;
        if (set->tokens[low]->text.size == depth + 1) longest = set->tokens[low];
    }
    *is_cut = low < high;
    return longest;
}

bool pd_added_may_start(const pd_added_set *set, pd_str text, size_t start) {
    bool is_cut;
    return longest_at(set, text, start, &is_cut) || is_cut;
}

static const pd_added_token *search(pd_added_walk *walk) {
    pd_str text = walk->piece.text;
    for (size_t at = walk->searched; walk->set->count && at < text.size; at++) {
        if (!walk->set->first_bytes[(uint8_t)text.data[at]]) continue;
        bool is_cut;
        const pd_added_token *token = longest_at(walk->set, text, at, &is_cut);
        if (!token) continue;
        walk->searched = at + token->text.size;
        return token;
    }
    return NULL;
}

int32_t pd_added_next(pd_added_walk *walk, pd_piece *plain) {
    pd_str text = walk->piece.text;
    for (const pd_added_token *token; (token = search(walk));) {
        size_t end = walk->searched, start = end - token->text.size;
        pd_str after = {text.data + end, text.size - end};
        if (token->special && walk->special_as_text) continue;
        if (token->single_word && (pd_ends_with_word((pd_str){text.data, start}) || pd_starts_with_word(after)))
            continue;

        /* A token can begin inside the white space that the one before it took. */
        start = PD_MAX(start, walk->given);
        if (token->lstrip) start -= pd_trailing_space((pd_str){text.data + walk->given, start - walk->given});
        if (token->rstrip && end > walk->space_end) walk->space_end = end + pd_leading_space(after);
        if (token->rstrip) end = walk->space_end;
        if (token->lstrip && start >= end) continue;

        *plain = pd_piece_slice(walk->piece, walk->given, start);
        walk->given = end;
        return token->id;
    }
    *plain = pd_piece_slice(walk->piece, walk->given, text.size);
    return -1;
}
