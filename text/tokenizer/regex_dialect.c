#include "text/tokenizer/regex_dialect.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdio.h>
#include <string.h>

#define WORD_CHARACTERS "\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}"

typedef struct {
    const char *at, *end; /* the pattern; a NUL follows it */
    int class_depth;
    pd_buf *out;
} translation;

static pd_status refuse(const char *what, pd_error *err) {
    return pd_fail(err, PD_UNSUPPORTED, "%s in a regular expression is not supported", what);
}

static void copy(translation *t, size_t size) {
    pd_buf_append(t->out, t->at, size);
    t->at += size;
}

static void rewrite(translation *t, size_t size, const char *replacement) {
    pd_buf_puts(t->out, replacement);
    t->at += size;
}

static bool compiles(const char *pattern) {
    int error;
    size_t offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF, &error, &offset, NULL);
    bool valid = code;
    pcre2_code_free(code);
    return valid;
}

/* To PCRE2 a bare script name also takes in the characters that several scripts share. */
static void translate_property(translation *t) {
    size_t size = strcspn(t->at, "}");
    if (t->at[2] != '{' || !t->at[size] || size > 48) {
        copy(t, 2);
        return;
    }
    int opening = t->at[3] == '^' ? 4 : 3;
    char script[64];
    snprintf(script, sizeof script, "%.*ssc:%.*s}", opening, t->at, (int)size - opening, t->at + opening);
    if (compiles(script))
        rewrite(t, size + 1, script);
    else
        copy(t, size + 1);
}

static pd_status translate_escape(translation *t, pd_error *err) {
    char letter = t->at[1];
    if (t->at + 1 == t->end) return pd_fail(err, PD_INVALID, "a regular expression ends in a backslash");
    if (letter == 's' || letter == 'S') { /* PCRE2 counts U+180E as a space */
        rewrite(t, 2, letter == 's' ? "\\p{White_Space}" : "\\P{White_Space}");
    } else if (letter == 'w') {
        rewrite(t, 2, t->class_depth ? WORD_CHARACTERS : "[" WORD_CHARACTERS "²³¹¼½¾]");
    } else if (letter == 'W' && !t->class_depth) {
        rewrite(t, 2, "[^" WORD_CHARACTERS "²³¹¼½¾]");
    } else if (letter == 'v') {
        rewrite(t, 2, "\\x0b");
    } else if (letter == 'p' || letter == 'P') {
        translate_property(t);
    } else if (letter == 'u' && strspn(t->at + 2, "0123456789abcdefABCDEF") >= 4) {
        pd_buf_printf(t->out, "\\x{%.4s}", t->at + 2);
        t->at += 6;
    } else if (letter == 'x' && t->at[2] == '{') {
        copy(t, strcspn(t->at, "}"));
    } else if (isalnum((unsigned char)letter) && !strchr("AzZdDtnrfaex", letter)) {
        return refuse((char[]){'\\', letter, '\0'}, err);
    } else {
        copy(t, 2);
    }
    return PD_OK;
}

/* Oniguruma nests classes. A plain class inside another only adds its members. */
static pd_status translate_in_class(translation *t, pd_error *err) {
    if (t->at[0] == '&' && t->at[1] == '&') return refuse("&& (intersection)", err);
    if (t->at[0] == '[' && (t->at[1] == '^' || t->at[1] == ':')) return refuse("[^ or [: inside a class", err);
    t->class_depth += (t->at[0] == '[') - (t->at[0] == ']');
    if (t->at[0] == '[' || (t->at[0] == ']' && t->class_depth))
        t->at++;
    else
        copy(t, 1);
    return PD_OK;
}

static pd_status translate_outside_class(translation *t, pd_error *err) {
    const char *at = t->at;
    size_t size = 1;
    if (at[0] == '[') {
        t->class_depth = 1;
        size += at[size] == '^';
        size += at[size] == ']';
    } else if (at[0] == '{') {
        size_t bounds = strspn(at + 1, "0123456789,");
        if (bounds && at[bounds + 1] == '}' && (at[1] == ',' || at[bounds + 2] == '+'))
            return refuse("{,n} or {n,m}+", err);
    } else if (at[0] == '(' && at[1] == '?' && memchr(at + 2, 'm', strspn(at + 2, "imx-"))) {
        return refuse("the option m", err);
    }
    copy(t, size);
    return PD_OK;
}

pd_status pd_regex_translate(pd_str pattern, pd_buf *out, pd_error *err) {
    translation t = {.at = pattern.data, .end = pattern.data + pattern.size, .out = out};
    while (t.at < t.end) {
        PD_TRY(*t.at == '\\'   ? translate_escape(&t, err)
               : t.class_depth ? translate_in_class(&t, err)
                               : translate_outside_class(&t, err));
    }
    return out->failed ? pd_fail_no_memory(err) : PD_OK;
}
