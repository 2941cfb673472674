/* A whole reply: reasoning, then content or tool calls. It must mean here what it will mean to reply_parser.c, so
 * content that the parser would take for a marker or a call is ruled out. */
#include "text/grammar/reply.h"

#include "text/grammar/regex.h"
#include "text/grammar/schema.h"

#include <stdio.h>

#define ANYTHING "[\\x00-\\u{10ffff}]"
#define SPACE "[ \\t\\r\\n]"

typedef struct {
    const char *opener, *closer, *separator; /* patterns */
    bool may_be_bare;
} call_form;

static const call_form call_forms[] = {
    [PD_TOOLS_HERMES] = {"<tool_call>", "[ \\n]{0,2}</tool_call>", "[ \\n]{0,2}<tool_call>[ \\n]{0,2}", false},
    [PD_TOOLS_LLAMA3_JSON] = {"<\\|python_tag\\|>", "", "[;,\\n][ \\n]?", true},
};

typedef struct {
    const char *field;
    uint32_t start;
} part;

typedef struct {
    pd_nfa *nfa;
    const pd_grammar_spec *spec;
    pd_schemas schemas;
    const call_form *form; /* NULL without tools */
    uint32_t end;
    PD_VECTOR(part) parts; /* each must be possible, even if the reply can do without it */
} builder;

bool pd_grammar_enforces_tool(const json_t *tool, bool must_call) {
    const json_t *strict = json_object_get(json_object_get(tool, "function"), "strict");
    return json_is_true(strict) || (must_call && !json_is_false(strict));
}

static pd_language language_of(builder *b, const char *before, const char *middle, const char *after) {
    char pattern[160];
    snprintf(pattern, sizeof pattern, "%s%s%s", before, middle, after);
    return pd_regex_whole(&b->nfa->languages, pd_str_of(pattern));
}

static uint32_t matching(builder *b, const char *pattern, uint32_t next) {
    return pd_spell_utf8(b->nfa, language_of(b, "", pattern, ""), next);
}

/* Texts that end with the marker's first appearance. */
static pd_language through_first(builder *b, const char *marker) {
    return pd_language_without(&b->nfa->languages, language_of(b, ANYTHING "*", marker, ""),
                               language_of(b, ANYTHING "*", marker, ANYTHING "+"));
}

static uint32_t noted(builder *b, uint32_t start) {
    PD_PUSH(b->nfa->work, b->parts, {b->nfa->work->field, start});
    return start;
}

/* Tool calls */

static uint32_t spaced_text(pd_nfa *nfa, const char *text, uint32_t next) {
    return pd_nfa_spaced(nfa, pd_nfa_text(nfa, text, next));
}

static uint32_t arguments_of(builder *b, size_t index) {
    pd_work *work = b->nfa->work;
    const json_t *tool = json_array_get(b->spec->tools, index);
    const json_t *schema = json_object_get(json_object_get(tool, "function"), "parameters");
    char field[64];
    work->field =
        pd_work_copy(work, field, (size_t)snprintf(field, sizeof field, "tools[%zu].function.parameters", index));
    if (!pd_grammar_enforces_tool(tool, b->spec->must_call))
        schema = json_true();
    else if (!schema || json_is_null(schema))
        schema = pd_work_keep(work, json_pack("{s:{}}", "properties"));
    return pd_schema_compile(&b->schemas, schema, pd_work_keep(work, json_pack("{s:s}", "type", "object")));
}

/* One rule for {"name": ..., "arguments": ...}, in which the name leads to its own tool's arguments. */
static uint32_t build_call_object(builder *b) {
    pd_nfa *nfa = b->nfa;
    const char *key = b->form->may_be_bare ? "\"parameters\"" : "\"arguments\"";
    uint32_t closing = pd_nfa_spaced(nfa, pd_nfa_new_rule(nfa)), value = pd_nfa_new_state(nfa, 0);
    pd_nfa_add_bytes(nfa, closing, "}", PD_MOVE_RETURN, closing);
    pd_ids names = {0};
    for (size_t i = 0; i < json_array_size(b->spec->tools); i++) {
        const json_t *name = json_object_get(json_object_get(json_array_get(b->spec->tools, i), "function"), "name");
        if (b->spec->tool_name.size && !pd_str_equal(pd_json_text(name), b->spec->tool_name)) continue;
        uint32_t state = noted(b, pd_nfa_spaced(nfa, pd_nfa_call(nfa, arguments_of(b, i), closing)));
        state = pd_nfa_text(nfa, "\"", spaced_text(nfa, ",", spaced_text(nfa, key, spaced_text(nfa, ":", state))));
        PD_PUSH(nfa->work, names, pd_language_word(&nfa->languages, pd_json_text(name), state));
    }
    nfa->work->field = "tools";
    uint32_t state = pd_spell_escaped(nfa, pd_language_any_of(&nfa->languages, &names), closing);
    state = spaced_text(nfa, "\"name\"", spaced_text(nfa, ":", spaced_text(nfa, "\"", state)));
    pd_nfa_add_bytes(nfa, value, "{", PD_MOVE_CALL, state);
    return value;
}

/* Returns the state before the first call's object. */
static uint32_t build_calls(builder *b) {
    uint32_t after = pd_nfa_new_state(b->nfa, 0), object = build_call_object(b);
    uint32_t call = pd_nfa_call(b->nfa, object, matching(b, b->form->closer, after));
    pd_nfa_add_free(b->nfa, after, b->end);
    if (!b->spec->single_call) pd_nfa_add_free(b->nfa, after, matching(b, b->form->separator, call));
    return call;
}

/* Content */

static pd_language listed_choices(builder *b, const json_t *choices) {
    pd_languages *pool = &b->nfa->languages;
    pd_ids words = {0};
    for (size_t i = 0; i < json_array_size(choices); i++) {
        if (!json_is_string(json_array_get(choices, i))) break;
        PD_PUSH(pool->work, words, pd_language_word(pool, pd_json_text(json_array_get(choices, i)), PD_ACCEPTED));
    }
    if (!words.n || words.n < json_array_size(choices))
        pd_work_fail(pool->work, PD_INVALID, "must be a non-empty array of strings");
    return pd_language_any_of(pool, &words);
}

static pd_language plain_content(builder *b) {
    const pd_content_spec *content = &b->spec->content;
    if (content->kind == PD_CONTENT_CHOICE) return listed_choices(b, content->value);
    if (content->kind != PD_CONTENT_REGEX) return PD_ANY_TEXT;
    if (!json_is_string(content->value)) pd_work_fail(b->nfa->work, PD_INVALID, "must be a string");
    return pd_regex_whole(&b->nfa->languages, pd_json_text(content->value));
}

static pd_language without_beginning(builder *b, pd_language language, const char *pattern) {
    return pd_language_without(&b->nfa->languages, language, language_of(b, "", pattern, ANYTHING "*"));
}

/* Of texts that the parser passes on unchanged. */
static pd_language as_content(builder *b, pd_language language, bool follows_reasoning) {
    if (follows_reasoning && b->spec->content.kind != PD_CONTENT_FREE) language = without_beginning(b, language, "\\n");
    if (!follows_reasoning && b->spec->format.reasoning != PD_REASONING_NONE)
        language = without_beginning(b, language, SPACE "*<think>");
    return b->form && b->form->may_be_bare ? without_beginning(b, language, SPACE "*\\{") : language;
}

/* The parser takes a bare object for a call only if it has one of these keys. */
static uint32_t json_content(builder *b) {
    const char *others = "^(?!(parameters|arguments)$)";
    const json_t *no_call = NULL;
    if (b->form && b->form->may_be_bare)
        no_call = pd_work_keep(b->nfa->work, json_pack("{s:{s:s}}", "propertyNames", "pattern", others));
    return pd_schema_compile(&b->schemas, b->spec->content.value, no_call);
}

typedef struct {
    uint32_t json, calls; /* states, or PD_NO_STATE */
    pd_language text;
} answers;

static uint32_t build_answer(builder *b, const answers *a, bool follows_reasoning) {
    pd_nfa *nfa = b->nfa;
    uint32_t start = pd_nfa_new_state(nfa, 0);
    pd_language text = as_content(b, a->text, follows_reasoning);
    if (a->json) pd_nfa_add_free(nfa, start, a->json);
    if (a->calls) {
        bool is_free = a->text == PD_ANY_TEXT;
        pd_language opening = is_free ? pd_language_and(&nfa->languages, through_first(b, b->form->opener), text)
                                      : language_of(b, "", b->form->opener, "");
        pd_nfa_add_free(nfa, start, pd_spell_utf8(nfa, opening, matching(b, "[ \\n]{0,2}", a->calls)));
        if (b->form->may_be_bare) pd_nfa_add_free(nfa, start, matching(b, is_free ? "[ \\n]{0,2}" : "", a->calls));
        text = pd_language_without(&nfa->languages, text, language_of(b, ANYTHING "*", b->form->opener, ANYTHING "*"));
    }
    pd_nfa_add_free(nfa, start, pd_spell_utf8(nfa, text, b->end));
    return start;
}

static answers build_answers(builder *b) {
    const pd_grammar_spec *spec = b->spec;
    answers a = {.calls = b->form ? build_calls(b) : PD_NO_STATE};
    if (b->form && spec->must_call) return a;
    if (spec->content.field) b->nfa->work->field = spec->content.field;
    if (spec->content.kind == PD_CONTENT_SCHEMA)
        a.json = noted(b, pd_nfa_call(b->nfa, json_content(b), b->end));
    else
        a.text = plain_content(b);
    return a;
}

static uint32_t build_reply(builder *b) {
    pd_nfa *nfa = b->nfa;
    answers a = build_answers(b);
    if (b->spec->thinking == PD_THINKING_NEVER) return build_answer(b, &a, false);
    uint32_t answer = matching(b, "\\n{0,2}", build_answer(b, &a, true));
    uint32_t reasoning = pd_spell_utf8(nfa, through_first(b, "</think>"), answer);
    if (b->spec->thinking == PD_THINKING_STARTED) return reasoning;
    uint32_t start = build_answer(b, &a, false);
    pd_nfa_add_free(nfa, start, pd_nfa_text(nfa, "<think>", reasoning));
    return start;
}

uint32_t pd_reply_build(pd_nfa *nfa, const pd_grammar_spec *spec, const bool writable[256]) {
    builder b = {.nfa = nfa, .spec = spec, .schemas = {.nfa = nfa, .is_closed = spec->content.is_closed}};
    b.form = spec->format.tools == PD_TOOLS_NONE ? NULL : &call_forms[spec->format.tools];
    nfa->work->field = spec->content.field ? spec->content.field : "tools";
    b.end = pd_nfa_new_state(nfa, 0);
    /* Reading the end leads to a state that is live, and reads nothing but the end again. */
    uint32_t ended = pd_nfa_new_state(nfa, 0);
    pd_nfa_add_bytes(nfa, ended, "\xff", PD_MOVE_RETURN, ended);
    pd_nfa_add_bytes(nfa, b.end, "\xff", PD_MOVE_PLAIN, ended);
    uint32_t start = noted(&b, build_reply(&b));
    pd_nfa_prune(nfa, writable);
    for (uint32_t i = 0; i < b.parts.n; i++) {
        if (nfa->states.at[b.parts.at[i].start].first_edge) continue;
        nfa->work->field = b.parts.at[i].field;
        pd_work_fail(nfa->work, PD_INVALID, "no output can meet it");
    }
    return start;
}
