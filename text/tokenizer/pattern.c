#include "text/tokenizer/pattern.h"

#include "base/utf8.h"
#include "text/tokenizer/regex_dialect.h"

#include <string.h>

/* Backtracking over a run of spaces takes a few steps for each, so this is ample for any text, and still ends a pattern
 * that has gone exponential. */
enum { MATCH_STEP_LIMIT = 500 * 1000 * 1000, MATCH_HEAP_LIMIT_KIB = 256 * 1024 };

static pd_status fail_with_code(int code, const char *context, pd_error *err) {
    if (code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED) return pd_fail_no_memory(err);
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(code, reason, sizeof reason);
    return pd_fail(err, PD_INVALID, "%s: %s", context, (const char *)reason);
}

pd_status pd_pattern_compile(pd_str regex, pd_pattern *out, pd_error *err) {
    *out = (pd_pattern){0};
    pd_buf translated = {0};
    pd_status status = pd_regex_translate(regex, &translated, err);
    if (status == PD_OK) {
        int code;
        size_t offset;
        out->regex = pcre2_compile((PCRE2_SPTR)pd_buf_str(&translated).data, translated.size,
                                   PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &code, &offset, NULL);
        if (!out->regex) status = fail_with_code(code, "bad regular expression", err);
    }
    /* Where executable memory is forbidden, the interpreter serves. */
    if (out->regex) out->jit = pcre2_jit_compile(out->regex, PCRE2_JIT_COMPLETE) == 0;
    pd_buf_free(&translated);
    return status;
}

pd_status pd_pattern_load(const json_t *stage, pd_pattern *out, pd_error *err) {
    const json_t *pattern = json_object_get(stage, "pattern");
    pd_str literal = pd_field_string(json_object_get(pattern, "String"));
    pd_str regex = literal.data ? literal : pd_field_string(json_object_get(pattern, "Regex"));
    if (!regex.data) return pd_fail(err, PD_INVALID, "\"pattern\" must hold a String or a Regex");
    if (!literal.size) return pd_pattern_compile(regex, out, err);
    *out = (pd_pattern){.literal = literal};
    return PD_OK;
}

void pd_pattern_free(pd_pattern *pattern) { pcre2_code_free(pattern->regex); }

void pd_search_memory_free(pd_search_memory *memory) {
    pcre2_match_data_free(memory->data);
    pcre2_match_context_free(memory->context);
}

void pd_rewrite_memory_free(pd_rewrite_memory *memory) {
    pd_buf_free(&memory->buffers[0]);
    pd_buf_free(&memory->buffers[1]);
    pd_search_memory_free(&memory->search);
}

static bool prepare(pd_search_memory *memory) {
    if (memory->context) return true;
    if (!memory->data) memory->data = pcre2_match_data_create(1, NULL);
    if (!memory->data || !(memory->context = pcre2_match_context_create(NULL))) return false;
    pcre2_set_match_limit(memory->context, MATCH_STEP_LIMIT);
    pcre2_set_heap_limit(memory->context, MATCH_HEAP_LIMIT_KIB);
    return true;
}

static void set_match(pd_search *search, bool found, size_t start, size_t end) {
    search->found = found;
    search->start = found ? start : search->text.size;
    search->end = found ? end : search->text.size;
}

static void find_literal(pd_search *search) {
    pd_str text = search->text, literal = search->pattern->literal;
    for (size_t at = search->end; text.size - at >= literal.size; at++) {
        const char *first = memchr(text.data + at, literal.data[0], text.size - at - literal.size + 1);
        if (!first) break;
        at = (size_t)(first - text.data);
        if (memcmp(first, literal.data, literal.size) != 0) continue;
        set_match(search, true, at, at + literal.size);
        return;
    }
    set_match(search, false, 0, 0);
}

static pd_status find_regex(pd_search *search, size_t from, pd_error *err) {
    pd_search_memory *memory = search->memory;
    if (!prepare(memory)) return pd_fail_no_memory(err);
    const pcre2_code *regex = search->pattern->regex;
    PCRE2_SPTR text = (PCRE2_SPTR)search->text.data;
    size_t size = search->text.size;

    /* A repeated group can outgrow the compiled code's small stack. The interpreter keeps its own on the heap. */
    int code = PCRE2_ERROR_JIT_STACKLIMIT;
    if (search->pattern->jit) code = pcre2_jit_match(regex, text, size, from, 0, memory->data, memory->context);
    if (code == PCRE2_ERROR_JIT_STACKLIMIT)
        code = pcre2_match(regex, text, size, from, PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT, memory->data, memory->context);
    if (code < 0 && code != PCRE2_ERROR_NOMATCH) return fail_with_code(code, "cannot split the text", err);

    const size_t *bounds = pcre2_get_ovector_pointer(memory->data);
    set_match(search, code >= 0, bounds[0], bounds[1]);
    return PD_OK;
}

pd_status pd_search_next(pd_search *search, pd_error *err) {
    if (!search->pattern->regex) {
        find_literal(search);
        return PD_OK;
    }
    size_t from = search->end;
    bool follows_match = search->found;
    PD_TRY(find_regex(search, from, err));
    if (!follows_match || !search->found || search->end > from) return PD_OK;

    /* An empty match right after another match does not count. */
    if (from < search->text.size) return find_regex(search, from + pd_utf8_char_size(search->text.data[from]), err);
    search->found = false;
    return PD_OK;
}

pd_status pd_pattern_replace(const pd_pattern *pattern, pd_search_memory *memory, pd_str text, pd_str content,
                             pd_buf *out, pd_error *err) {
    if (!text.size) return PD_OK;
    pd_search search = {.pattern = pattern, .memory = memory, .text = text};
    do {
        size_t from = search.end;
        PD_TRY(pd_search_next(&search, err));
        pd_buf_append(out, text.data + from, search.start - from);
        if (search.found) pd_buf_append(out, content.data, content.size);
    } while (search.found);
    return out->failed ? pd_fail_no_memory(err) : PD_OK;
}
