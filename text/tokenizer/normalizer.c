#include "text/tokenizer/normalizer.h"

#include "base/math.h"
#include "base/utf8.h"
#include "text/tokenizer/unicode.h"

#include <stdlib.h>
#include <string.h>

typedef enum { NFC, NFD, NFKC, NFKD, LOWERCASE, STRIP_ACCENTS, BYTE_LEVEL, STRIP, PREPEND, REPLACE } stage_kind;

static const char *const type_names[] = {
    [NFC] = "NFC",
    [NFD] = "NFD",
    [NFKC] = "NFKC",
    [NFKD] = "NFKD",
    [LOWERCASE] = "Lowercase",
    [STRIP_ACCENTS] = "StripAccents",
    [BYTE_LEVEL] = "ByteLevel",
    [STRIP] = "Strip",
    [PREPEND] = "Prepend",
    [REPLACE] = "Replace",
};

typedef struct {
    stage_kind kind;
    bool strip_left, strip_right;
    pd_str content;
    pd_pattern pattern;
} stage;

struct pd_normalizer {
    stage stages[PD_MAX_STAGES];
    size_t n_stages;
};

static pd_status add_stage(void *context, const char *type, const json_t *json, pd_error *err) {
    pd_normalizer *normalizer = context;
    size_t kind = 0;
    while (kind < PD_COUNT(type_names) && strcmp(type, type_names[kind]) != 0) kind++;
    if (kind == PD_COUNT(type_names)) return pd_fail_unknown_stage(err);
    if (normalizer->n_stages == PD_MAX_STAGES) return pd_fail_too_many_stages(err);

    stage *s = &normalizer->stages[normalizer->n_stages++];
    s->kind = (stage_kind)kind;
    s->strip_left = pd_field_flag(json, "strip_left", true);
    s->strip_right = pd_field_flag(json, "strip_right", true);
    if (kind == PREPEND) return pd_field_text(json, "prepend", &s->content, err);
    if (kind != REPLACE) return PD_OK;
    PD_TRY(pd_field_text(json, "content", &s->content, err));
    return pd_pattern_load(json, &s->pattern, err);
}

pd_status pd_normalizer_load(const json_t *root, pd_normalizer **out, pd_error *err) {
    pd_normalizer *normalizer = calloc(1, sizeof *normalizer);
    if (!normalizer) return pd_fail_no_memory(err);
    pd_status status = pd_visit_stages(root, "normalizer", "normalizers", add_stage, normalizer, err);
    if (status == PD_OK)
        *out = normalizer;
    else
        pd_normalizer_free(normalizer);
    return status;
}

void pd_normalizer_free(pd_normalizer *normalizer) {
    for (size_t i = 0; normalizer && i < normalizer->n_stages; i++) pd_pattern_free(&normalizer->stages[i].pattern);
    free(normalizer);
}

static void strip(const stage *s, pd_piece *piece, pd_buf *out) {
    if (s->strip_left) *piece = pd_piece_slice(*piece, pd_leading_space(piece->text), piece->text.size);
    pd_buf_append(out, piece->text.data, piece->text.size - (s->strip_right ? pd_trailing_space(piece->text) : 0));
}

static void strip_accents(pd_piece *piece, pd_buf *out) {
    size_t first = pd_utf8_char_size(piece->text.data[0]);
    pd_strip_marks((pd_str){piece->text.data, first}, out);
    piece->at_start = piece->at_start && out->size;
    pd_strip_marks((pd_str){piece->text.data + first, piece->text.size - first}, out);
}

static pd_status replace(const stage *s, pd_search_memory *memory, pd_piece *piece, pd_buf *out, pd_error *err) {
    if (piece->at_start) {
        /* `tokenizers` places a replacement at the last character that it replaces. */
        pd_search first = {.pattern = &s->pattern, .memory = memory, .text = piece->text};
        PD_TRY(pd_search_next(&first, err));
        size_t kept = s->content.size ? pd_utf8_char_size(piece->text.data[0]) : 0;
        piece->at_start = first.start > 0 || first.end <= kept;
    }
    return pd_pattern_replace(&s->pattern, memory, piece->text, s->content, out, err);
}

static pd_status apply(const stage *s, pd_search_memory *memory, pd_piece *piece, pd_buf *out, pd_error *err) {
    switch (s->kind) {
    case NFC:
    case NFD:
    case NFKC:
    case NFKD:
        pd_normal_form(piece->text, s->kind == NFKC || s->kind == NFKD, s->kind == NFC || s->kind == NFKC, out);
        break;
    case LOWERCASE: pd_lowercase(piece->text, out); break;
    case STRIP_ACCENTS: strip_accents(piece, out); break;
    case BYTE_LEVEL: pd_spell_bytes(piece->text, out); break;
    case STRIP: strip(s, piece, out); break;
    case PREPEND:
        pd_buf_append(out, s->content.data, s->content.size);
        pd_buf_append(out, piece->text.data, piece->text.size);
        break;
    case REPLACE: return replace(s, memory, piece, out, err);
    }
    return out->failed ? pd_fail_no_memory(err) : PD_OK;
}

pd_status pd_normalize(const pd_normalizer *normalizer, pd_rewrite_memory *memory, pd_piece *piece, pd_error *err) {
    for (size_t i = 0; i < normalizer->n_stages && piece->text.size; i++) {
        pd_buf *out = &memory->buffers[i % 2];
        pd_buf_truncate(out, 0);
        PD_TRY(apply(&normalizer->stages[i], &memory->search, piece, out, err));
        piece->text = pd_buf_str(out);
    }
    return PD_OK;
}
