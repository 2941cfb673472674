#include "text/tokenizer/bpe.h"

#include "base/math.h"
#include "base/utf8.h"
#include "text/tokenizer/scanner.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static pd_status check_options(const json_t *model, pd_error *err) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    pd_str type = pd_field_string(json_object_get(model, "type"));
    if (type.data && !pd_str_is(type, "BPE"))
        return pd_fail(err, PD_UNSUPPORTED, "%s is not supported, only BPE", type.data);
    /* Old files name no type. */
    if (!type.data && json_object_get(model, "vocab") && !json_object_get(model, "merges"))
        return pd_fail(err, PD_UNSUPPORTED, "a model without merges (Unigram, WordPiece) is not supported, only BPE");
    if (json_number_value(json_object_get(model, "dropout")) != 0)
        return pd_fail(err, PD_UNSUPPORTED, "dropout is not supported");
    for (size_t i = 0; i < PD_COUNT(affixes); i++)
        if (json_string_length(json_object_get(model, affixes[i])))
            return pd_fail(err, PD_UNSUPPORTED, "%s is not supported", affixes[i]);
    return PD_OK;
}

static pd_status add_token(pd_bpe *bpe, pd_str spelling, uint32_t id, pd_error *err) {
    if (id > PD_MAX_TOKEN_ID) return pd_fail(err, PD_INVALID, "vocab: the id %u is too large", id);
    bpe->id_bound = PD_MAX(bpe->id_bound, id + 1);
    bpe->longest_token = PD_MAX(bpe->longest_token, spelling.size);
    int32_t code;
    if (spelling.size && pd_utf8_decode(spelling.data, spelling.size, &code) == spelling.size && code >= 0 &&
        code < PD_BPE_TABLED_CHARS)
        bpe->char_ids[code] = (int32_t)id;
    return pd_string_map_put(&bpe->vocabulary, spelling, (int32_t)id, err);
}

static pd_status read_vocabulary(pd_bpe *bpe, pd_str json, pd_buf *spelling, pd_error *err) {
    pd_scanner scanner = pd_scanner_of(json);
    size_t index = 0;
    pd_scan_expect(&scanner, '{');
    for (; pd_scan_has_item(&scanner, index, '}'); index++) {
        pd_buf_truncate(spelling, 0);
        pd_scan_string(&scanner, spelling);
        pd_scan_expect(&scanner, ':');
        uint32_t id = pd_scan_unsigned(&scanner);
        if (scanner.failed) break;
        if (spelling->failed) return pd_fail_no_memory(err);
        PD_TRY(add_token(bpe, pd_buf_str(spelling), id, err));
    }
    if (scanner.failed) return pd_fail(err, PD_INVALID, "vocab must map strings to ids (after %zu entries)", index);
    return index ? PD_OK : pd_fail(err, PD_INVALID, "vocab is empty");
}

/* Reads ["left", "right"] or "left right" into `joined`, and returns the size of the left side. */
static size_t scan_merge(pd_scanner *scanner, pd_buf *joined) {
    pd_buf_truncate(joined, 0);
    bool is_pair = pd_scan_accept(scanner, '[');
    pd_scan_string(scanner, joined);
    size_t left_size = joined->size;
    if (is_pair) {
        pd_scan_expect(scanner, ',');
        pd_scan_string(scanner, joined);
        pd_scan_expect(scanner, ']');
        return left_size;
    }
    char *space = joined->size ? memchr(joined->data, ' ', joined->size) : NULL;
    if (!space) {
        scanner->failed = true;
        return 0;
    }
    left_size = (size_t)(space - joined->data);
    memmove(space, space + 1, joined->size - left_size - 1);
    pd_buf_truncate(joined, joined->size - 1);
    return left_size;
}

static void note_seam(pd_bpe *bpe, pd_str joined, size_t left_size) {
    size_t last = left_size - 1;
    while (pd_utf8_is_continuation(joined.data[last])) last--;
    int32_t before, after;
    pd_utf8_decode(joined.data + last, left_size - last, &before);
    pd_utf8_decode(joined.data + left_size, joined.size - left_size, &after);
    size_t bit = pd_bpe_hash_pair(before, after, PD_BPE_SEAM_BITS);
    bpe->seams[bit / 8] |= (uint8_t)(1U << bit % 8);
}

static pd_status find_token(const pd_bpe *bpe, const char *data, size_t size, int32_t *id, pd_error *err) {
    *id = pd_string_map_get(&bpe->vocabulary, (pd_str){data, size});
    if (*id >= 0) return PD_OK;
    return pd_fail(err, PD_INVALID, "merges: \"%.*s\" is not in the vocabulary", (int)size, data);
}

/* Appends a pd_merge to `list` for each. */
static pd_status read_merges(pd_bpe *bpe, pd_str json, pd_buf *scratch, pd_buf *list, pd_error *err) {
    pd_scanner scanner = pd_scanner_of(json);
    uint32_t index = 0;
    pd_scan_expect(&scanner, '[');
    for (; pd_scan_has_item(&scanner, index, ']'); index++) {
        size_t left_size = scan_merge(&scanner, scratch);
        if (scratch->failed) return pd_fail_no_memory(err);
        if (scanner.failed) break;
        pd_str joined = pd_buf_str(scratch);
        if (!index && !strncmp(joined.data, "#version:", 9)) continue; /* the heading of merges.txt */

        pd_merge merge = {.rank = index + 1};
        PD_TRY(find_token(bpe, joined.data, left_size, &merge.left, err));
        PD_TRY(find_token(bpe, joined.data + left_size, joined.size - left_size, &merge.right, err));
        PD_TRY(find_token(bpe, joined.data, joined.size, &merge.merged, err));
        if (left_size && left_size < joined.size) note_seam(bpe, joined, left_size);
        pd_buf_append(list, &merge, sizeof merge);
    }
    if (scanner.failed) return pd_fail(err, PD_INVALID, "merges must list pairs of tokens (after %u entries)", index);
    return list->failed ? pd_fail_no_memory(err) : PD_OK;
}

static pd_status index_merges(pd_bpe *bpe, const pd_merge *merges, size_t count, pd_error *err) {
    bpe->merge_bits = 4;
    while (((size_t)1 << bpe->merge_bits) < count * 2) bpe->merge_bits++;
    bpe->merges = calloc((size_t)1 << bpe->merge_bits, sizeof *bpe->merges);
    bpe->merges_to_itself = calloc(bpe->id_bound + 1, sizeof *bpe->merges_to_itself);
    if (!bpe->merges || !bpe->merges_to_itself) return pd_fail_no_memory(err);
    for (size_t i = 0; i < count; i++) *pd_bpe_merge_slot(bpe, merges[i].left, merges[i].right) = merges[i];
    return PD_OK;
}

static void read_fallbacks(pd_bpe *bpe, const json_t *model) {
    bool byte_fallback = pd_field_flag(model, "byte_fallback", false);
    for (unsigned byte = 0; byte < 256; byte++) {
        char spelling[8];
        snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        bpe->byte_ids[byte] = byte_fallback ? pd_string_map_get(&bpe->vocabulary, pd_str_of(spelling)) : -1;
    }
    pd_str unknown = pd_field_string(json_object_get(model, "unk_token"));
    bpe->unknown_id = unknown.data ? pd_string_map_get(&bpe->vocabulary, unknown) : -1;
    bpe->unknown_is_missing = unknown.data && bpe->unknown_id < 0;
    bpe->fuse_unknown = pd_field_flag(model, "fuse_unk", false);
}

pd_status pd_bpe_load(const json_t *model, pd_str vocabulary, pd_str merges, pd_bpe **out, pd_error *err) {
    PD_TRY(check_options(model, err));
    pd_bpe *bpe = calloc(1, sizeof *bpe);
    if (!bpe) return pd_fail_no_memory(err);
    memset(bpe->char_ids, 0xff, sizeof bpe->char_ids);
    bpe->ignore_merges = pd_field_flag(model, "ignore_merges", false);

    pd_buf scratch = {0}, list = {0};
    pd_status status = read_vocabulary(bpe, vocabulary, &scratch, err);
    if (status == PD_OK) status = read_merges(bpe, merges, &scratch, &list, err);
    if (status == PD_OK) status = index_merges(bpe, (const pd_merge *)list.data, list.size / sizeof(pd_merge), err);
    pd_buf_free(&scratch);
    pd_buf_free(&list);
    if (status != PD_OK) {
        pd_bpe_free(bpe);
        return status;
    }
    read_fallbacks(bpe, model);
    *out = bpe;
    return PD_OK;
}

void pd_bpe_free(pd_bpe *bpe) {
    if (!bpe) return;
    pd_string_map_free(&bpe->vocabulary);
    free(bpe->merges);
    free(bpe->merges_to_itself);
    free(bpe);
}
