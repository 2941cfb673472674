#include "text/tokenizer/pretokenizer.h"

#include "base/math.h"
#include "text/tokenizer/metaspace.h"
#include "text/tokenizer/unicode.h"

#include <stdlib.h>
#include <string.h>

#define GPT2_WORDS "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define WORDS_OR_SYMBOLS "[\\w\\x{200c}\\x{200d}]+|[^\\w\\x{200c}\\x{200d}\\s]+"
#define PUNCTUATION "[\\p{P}!-/:-@\\[-`{-~]"

/* What becomes of a match. */
typedef enum { REMOVED, ISOLATED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, CONTIGUOUS } split_behavior;

/* Every type of pre-tokenizer is made of these. */
typedef struct {
    enum { SPLIT, MARK_SPACES, SPELL_BYTES } kind;
    pd_pattern pattern;
    split_behavior behavior;
    bool invert;
    pd_metaspace metaspace;
} stage;

struct pd_pretokenizer {
    stage stages[PD_MAX_STAGES];
    size_t n_stages;
};

/* Takes over the stage's pattern. */
static pd_status append(pd_pretokenizer *p, stage s, pd_error *err) {
    if (p->n_stages == PD_MAX_STAGES) {
        pd_pattern_free(&s.pattern);
        return pd_fail_too_many_stages(err);
    }
    p->stages[p->n_stages++] = s;
    return PD_OK;
}

static pd_status split_on_regex(pd_pretokenizer *p, const char *regex, split_behavior behavior, bool invert,
                                pd_error *err) {
    stage s = {.kind = SPLIT, .behavior = behavior, .invert = invert};
    PD_TRY(pd_pattern_compile(pd_str_of(regex), &s.pattern, err));
    return append(p, s, err);
}

static pd_status split_on_literal(pd_pretokenizer *p, pd_str literal, split_behavior behavior, pd_error *err) {
    return append(p, (stage){.kind = SPLIT, .pattern.literal = literal, .behavior = behavior}, err);
}

static pd_status read_behavior(const json_t *json, split_behavior *out, pd_error *err) {
    static const char *const names[] = {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"};
    pd_str name = pd_field_string(json_object_get(json, "behavior"));
    if (!name.data) name = pd_str_of(names[ISOLATED]);
    for (size_t i = 0; i < PD_COUNT(names); i++) {
        *out = (split_behavior)i;
        if (pd_str_is(name, names[i])) return PD_OK;
    }
    return pd_fail(err, PD_UNSUPPORTED, "the behavior \"%s\" is not supported", name.data);
}

static pd_status add_byte_level(pd_pretokenizer *p, const json_t *json, pd_error *err) {
    stage prefix_space = {.kind = MARK_SPACES, .metaspace = {pd_str_of(" "), PD_PREPEND_ALWAYS}};
    if (pd_field_flag(json, "add_prefix_space", true)) PD_TRY(append(p, prefix_space, err));
    if (pd_field_flag(json, "use_regex", true)) PD_TRY(split_on_regex(p, GPT2_WORDS, ISOLATED, false, err));
    return append(p, (stage){.kind = SPELL_BYTES}, err);
}

static pd_status add_metaspace(pd_pretokenizer *p, const json_t *json, pd_error *err) {
    stage s = {.kind = MARK_SPACES};
    PD_TRY(pd_metaspace_load(json, &s.metaspace, err));
    PD_TRY(append(p, s, err));
    return pd_field_flag(json, "split", true) ? split_on_literal(p, s.metaspace.mark, MERGED_WITH_NEXT, err) : PD_OK;
}

static pd_status add_stages(void *context, const char *type, const json_t *json, pd_error *err) {
    pd_pretokenizer *p = context;
    if (!strcmp(type, "ByteLevel")) return add_byte_level(p, json, err);
    if (!strcmp(type, "Metaspace")) return add_metaspace(p, json, err);
    if (!strcmp(type, "Whitespace")) return split_on_regex(p, WORDS_OR_SYMBOLS, REMOVED, true, err);
    if (!strcmp(type, "WhitespaceSplit")) return split_on_regex(p, "\\s", REMOVED, false, err);
    if (!strcmp(type, "Digits")) {
        bool individual = pd_field_flag(json, "individual_digits", false);
        return split_on_regex(p, "\\p{N}", individual ? ISOLATED : CONTIGUOUS, false, err);
    }
    if (!strcmp(type, "CharDelimiterSplit")) {
        pd_str delimiter;
        PD_TRY(pd_field_char(json, "delimiter", &delimiter, err));
        return split_on_literal(p, delimiter, REMOVED, err);
    }
    stage s = {.kind = SPLIT, .invert = pd_field_flag(json, "invert", false)};
    PD_TRY(read_behavior(json, &s.behavior, err));
    if (!strcmp(type, "Punctuation")) return split_on_regex(p, PUNCTUATION, s.behavior, false, err);
    if (strcmp(type, "Split") != 0) return pd_fail_unknown_stage(err);
    PD_TRY(pd_pattern_load(json, &s.pattern, err));
    return append(p, s, err);
}

pd_status pd_pretokenizer_load(const json_t *root, pd_pretokenizer **out, pd_error *err) {
    pd_pretokenizer *pretokenizer = calloc(1, sizeof *pretokenizer);
    if (!pretokenizer) return pd_fail_no_memory(err);
    pd_status status = pd_visit_stages(root, "pre_tokenizer", "pretokenizers", add_stages, pretokenizer, err);
    if (status == PD_OK)
        *out = pretokenizer;
    else
        pd_pretokenizer_free(pretokenizer);
    return status;
}

void pd_pretokenizer_free(pd_pretokenizer *pretokenizer) {
    for (size_t i = 0; pretokenizer && i < pretokenizer->n_stages; i++)
        pd_pattern_free(&pretokenizer->stages[i].pattern);
    free(pretokenizer);
}

void pd_word_sink_free(pd_word_sink *sink) {
    for (size_t i = 0; i < PD_MAX_STAGES; i++) pd_buf_free(&sink->buffers[i]);
    pd_search_memory_free(&sink->search);
}

typedef struct {
    const pd_pretokenizer *pretokenizer;
    pd_word_sink *sink;
    pd_error *err;
} walk;

static pd_status run_from(const walk *w, size_t index, pd_piece piece);

/* A split sees its text as spans that match and spans that do not, and gathers neighbouring spans into words. */
typedef struct {
    pd_piece piece;
    size_t start, end; /* the word so far */
    bool last_matched;
} gathering;

static bool joins(split_behavior behavior, bool last_matched, bool matched) {
    switch (behavior) {
    case MERGED_WITH_PREVIOUS: return matched && !last_matched;
    case MERGED_WITH_NEXT: return last_matched && !matched;
    case CONTIGUOUS: return matched == last_matched;
    default: return false;
    }
}

static pd_status add_span(const walk *w, size_t index, gathering *g, size_t end, bool matched) {
    const stage *s = &w->pretokenizer->stages[index];
    matched = matched != s->invert;
    if (!joins(s->behavior, g->last_matched, matched)) {
        PD_TRY(run_from(w, index + 1, pd_piece_slice(g->piece, g->start, g->end)));
        g->start = matched && s->behavior == REMOVED ? end : g->end;
    }
    g->end = end;
    g->last_matched = matched;
    return PD_OK;
}

static pd_status split(const walk *w, size_t index, pd_piece piece) {
    gathering g = {.piece = piece};
    pd_search search = {
        .pattern = &w->pretokenizer->stages[index].pattern, .memory = &w->sink->search, .text = piece.text};
    do {
        PD_TRY(pd_search_next(&search, w->err));
        if (search.start > g.end) PD_TRY(add_span(w, index, &g, search.start, false));
        if (search.found) PD_TRY(add_span(w, index, &g, search.end, true));
    } while (search.found);
    return run_from(w, index + 1, pd_piece_slice(piece, g.start, g.end));
}

static pd_status mark_spaces(const walk *w, const pd_metaspace *metaspace, pd_piece piece, pd_buf *out) {
    static const pd_pattern space = {.literal = {" ", 1}};
    pd_str text = piece.text, mark = metaspace->mark;
    bool wanted = metaspace->prepend == PD_PREPEND_ALWAYS || (metaspace->prepend == PD_PREPEND_FIRST && piece.at_start);
    bool present = text.data[0] == ' ' || (text.size >= mark.size && !memcmp(text.data, mark.data, mark.size));
    if (wanted && !present) pd_buf_append(out, mark.data, mark.size);
    return pd_pattern_replace(&space, &w->sink->search, text, mark, out, w->err);
}

static pd_status run_from(const walk *w, size_t index, pd_piece piece) {
    if (!piece.text.size) return PD_OK;
    if (index == w->pretokenizer->n_stages) return w->sink->take(w->sink->context, piece.text, w->err);
    const stage *s = &w->pretokenizer->stages[index];
    if (s->kind == SPLIT) return split(w, index, piece);

    pd_buf *out = &w->sink->buffers[index];
    pd_buf_truncate(out, 0);
    if (s->kind == MARK_SPACES)
        PD_TRY(mark_spaces(w, &s->metaspace, piece, out));
    else
        pd_spell_bytes(piece.text, out);
    if (out->failed) return pd_fail_no_memory(w->err);
    return run_from(w, index + 1, (pd_piece){pd_buf_str(out), piece.at_start});
}

pd_status pd_pretokenize(const pd_pretokenizer *pretokenizer, pd_piece piece, pd_word_sink *sink, pd_error *err) {
    return run_from(&(walk){pretokenizer, sink, err}, 0, piece);
}
