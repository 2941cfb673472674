#include "text/jinja/lexer.h"

#include "base/utf8.h"
#include "text/jinja/unicode.h"

#include <ctype.h>
#include <string.h>

/* Jinja reads every kind of line ending as "\n", and drops one from the end. */
pd_jj_lexer pd_jj_lexer_new(pd_jj_run *run, pd_str source) {
    size_t valid = pd_utf8_valid_prefix(source), size = 0;
    char *text = pd_jj_allocate(run, source.size, 1);
    for (size_t i = 0; i < valid; i++) {
        char byte = source.data[i];
        if (byte == '\n' && i && source.data[i - 1] == '\r') continue;
        text[size++] = (char)(byte == '\r' ? '\n' : byte);
        run->line += text[size - 1] == '\n';
    }
    if (valid < source.size) pd_jj_fail(run, "the text is not valid UTF-8");
    return (pd_jj_lexer){.source = {text, size - (size && text[size - 1] == '\n')}, .line = 1};
}

static char byte_at(const pd_jj_lexer *lexer, size_t at) {
    return (char)(at < lexer->source.size ? lexer->source.data[at] : '\0');
}
static bool is_one_of(char byte, const char *set) { return byte && strchr(set, byte); }

static bool skip_text(const pd_jj_lexer *lexer, size_t *at, const char *text) {
    size_t size = strlen(text);
    if (size > lexer->source.size - *at || memcmp(lexer->source.data + *at, text, size) != 0) return false;
    *at += size;
    return true;
}

static size_t find_text(const pd_jj_lexer *lexer, size_t at, const char *text) {
    const char *found = memmem(lexer->source.data + at, lexer->source.size - at, text, strlen(text));
    return found ? (size_t)(found - lexer->source.data) : lexer->source.size;
}

static uint32_t line_here(pd_jj_lexer *lexer) {
    while (lexer->counted < lexer->at) lexer->line += lexer->source.data[lexer->counted++] == '\n';
    return lexer->line;
}

static size_t after_opener(const pd_jj_lexer *lexer, size_t tag) {
    return tag + 2 + is_one_of(byte_at(lexer, tag + 2), "+-");
}

/* Also skips the white space that the closer removes: all of it after "-", else one newline unless "+" keeps that. */
static bool skip_closer(const pd_jj_lexer *lexer, size_t *at, const char *closer) {
    bool is_output = closer[0] == '}';
    char sign = byte_at(lexer, *at);
    size_t end = *at + (sign == '-' || (sign == '+' && !is_output));
    if (!skip_text(lexer, &end, closer)) return false;
    if (sign == '-')
        end = pd_jj_skip_space(lexer->source, end);
    else if (sign != '+' && !is_output)
        skip_text(lexer, &end, "\n");
    *at = end;
    return true;
}

/* The text from here to the tag at `tag`, less the white space that the tag's opener removes. */
static pd_str text_before(const pd_jj_lexer *lexer, size_t tag) {
    pd_str text = {lexer->source.data + lexer->at, tag - lexer->at};
    char sign = byte_at(lexer, tag + 2);
    if (sign == '-') return (pd_str){text.data, pd_jj_skip_space_back(text, text.size)};
    if (tag == lexer->source.size || sign == '+' || byte_at(lexer, tag + 1) == '{') return text;
    const char *newline = memrchr(text.data, '\n', text.size);
    size_t line_start = newline ? (size_t)(newline + 1 - text.data) : 0;
    bool starts_line = newline || lexer->at == 0 || text.data[-1] == '\n';
    if (starts_line && pd_jj_skip_space(text, line_start) == text.size) text.size = line_start;
    return text;
}

/* Moves past a tag that holds only `name`, if the one at `*at` is such. */
static bool skip_bare_tag(const pd_jj_lexer *lexer, size_t *at, const char *name) {
    size_t end = pd_jj_skip_space(lexer->source, after_opener(lexer, *at));
    if (!skip_text(lexer, &end, name)) return false;
    end = pd_jj_skip_space(lexer->source, end);
    bool keeps_newline = strcmp(name, "raw") == 0 && skip_text(lexer, &end, "%}");
    if (!keeps_newline && !skip_closer(lexer, &end, "%}")) return false;
    *at = end;
    return true;
}

static pd_str read_raw(pd_jj_run *run, pd_jj_lexer *lexer) {
    for (size_t tag = lexer->at; (tag = find_text(lexer, tag, "{%")) < lexer->source.size; tag += 2) {
        size_t end = tag;
        if (!skip_bare_tag(lexer, &end, "endraw")) continue;
        pd_str text = text_before(lexer, tag);
        lexer->at = end;
        return text;
    }
    pd_jj_fail(run, "the raw block is not closed");
}

static void skip_comment(pd_jj_run *run, pd_jj_lexer *lexer) {
    size_t start = after_opener(lexer, lexer->at), end = find_text(lexer, start, "#}");
    if (end == lexer->source.size) pd_jj_fail(run, "the comment is not closed");
    lexer->at = end - (end > start && is_one_of(byte_at(lexer, end - 1), "+-"));
    skip_closer(lexer, &lexer->at, "#}");
}

static pd_jj_token lex_outside_tags(pd_jj_run *run, pd_jj_lexer *lexer) {
    while (lexer->at < lexer->source.size) {
        pd_jj_token token = {.kind = PD_JJ_TOKEN_TEXT, .line = run->line = line_here(lexer)};
        size_t tag = find_text(lexer, lexer->at, "{");
        while (tag < lexer->source.size && !is_one_of(byte_at(lexer, tag + 1), "{%#"))
            tag = find_text(lexer, tag + 1, "{");
        char type = byte_at(lexer, tag + 1);
        if (tag > lexer->at) {
            token.text = text_before(lexer, tag);
            lexer->at = tag;
        } else if (type == '#') {
            skip_comment(run, lexer);
        } else if (type == '%' && skip_bare_tag(lexer, &lexer->at, "raw")) {
            token.text = read_raw(run, lexer);
        } else {
            token.kind = type == '{' ? PD_JJ_TOKEN_OUTPUT_BEGIN : PD_JJ_TOKEN_TAG_BEGIN;
            token.text = (pd_str){lexer->source.data + tag, 2};
            lexer->closer = type == '{' ? PD_JJ_TOKEN_OUTPUT_END : PD_JJ_TOKEN_TAG_END;
            lexer->at = after_opener(lexer, tag);
        }
        if (token.text.size) return token;
    }
    return (pd_jj_token){.kind = PD_JJ_TOKEN_END, .line = line_here(lexer), .text = pd_str_of("")};
}

static size_t name_size(pd_str text) {
    size_t size = 0;
    for (size_t next = 0; size < text.size && pd_jj_is_word(pd_jj_next_char(text, &next));) size = next;
    return size;
}

static size_t punctuation_size(pd_jj_run *run, pd_jj_lexer *lexer, pd_str text) {
    char first = text.data[0], second = byte_at(lexer, lexer->at + 1);
    if ((is_one_of(first, "/*") && second == first) || (is_one_of(first, "=!<>") && second == '=')) return 2;
    if (is_one_of(first, "([{"))
        lexer->open_brackets++;
    else if (is_one_of(first, ")]}") && lexer->open_brackets)
        lexer->open_brackets--;
    else if (!is_one_of(first, "+-*/%~=<>.:|,"))
        pd_jj_fail(run, "unexpected '%.*s'", (int)pd_utf8_char_size(first), text.data);
    return 1;
}

static pd_jj_token lex_inside_tag(pd_jj_run *run, pd_jj_lexer *lexer) {
    lexer->at = pd_jj_skip_space(lexer->source, lexer->at);
    pd_jj_token token = {.line = run->line = line_here(lexer), .text = {lexer->source.data + lexer->at, 0}};
    pd_str rest = {token.text.data, lexer->source.size - lexer->at};
    if (!rest.size) return token;
    const char *closer = lexer->closer == PD_JJ_TOKEN_OUTPUT_END ? "}}" : "%}";
    if (!lexer->open_brackets && skip_closer(lexer, &lexer->at, closer)) {
        token.kind = lexer->closer;
        token.text = pd_str_of(closer);
        lexer->closer = PD_JJ_TOKEN_END;
        return token;
    }
    token.kind = PD_JJ_TOKEN_LITERAL;
    if (is_one_of(rest.data[0], "'\"")) {
        token.value = pd_jj_read_string(run, rest, &token.text.size);
    } else if (isdigit((uint8_t)rest.data[0])) {
        token.value = pd_jj_read_number(run, rest, rest.data[-1] != '.', &token.text.size); /* x.0.1 is two indexes */
    } else {
        token.text.size = name_size(rest);
        token.kind = token.text.size ? PD_JJ_TOKEN_NAME : PD_JJ_TOKEN_PUNCTUATION;
        if (!token.text.size) token.text.size = punctuation_size(run, lexer, rest);
    }
    lexer->at += token.text.size;
    return token;
}

pd_jj_token pd_jj_lex(pd_jj_run *run, pd_jj_lexer *lexer) {
    return lexer->closer == PD_JJ_TOKEN_END ? lex_outside_tags(run, lexer) : lex_inside_tag(run, lexer);
}
