/* What Split and Replace look for: a literal string or a regular expression. All text is valid UTF-8. */
#ifndef PD_TEXT_TOKENIZER_PATTERN_H
#define PD_TEXT_TOKENIZER_PATTERN_H

#include "text/tokenizer/fields.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

typedef struct {
    pd_str literal; /* borrowed */
    pcre2_code *regex;
    bool jit;
} pd_pattern;

/* Reads a stage's "pattern", and borrows from it. */
pd_status pd_pattern_load(const json_t *stage, pd_pattern *out, pd_error *err);
pd_status pd_pattern_compile(pd_str regex, pd_pattern *out, pd_error *err);
void pd_pattern_free(pd_pattern *pattern);

/* One thread's working memory, which searches may share even when they are nested. Zero-initialise it. */
typedef struct {
    pcre2_match_data *data;
    pcre2_match_context *context;
} pd_search_memory;

void pd_search_memory_free(pd_search_memory *memory);

/* For a chain of rewrites, each of which reads one buffer and writes the other. Zero-initialise it. */
typedef struct {
    pd_buf buffers[2];
    pd_search_memory search;
} pd_rewrite_memory;

void pd_rewrite_memory_free(pd_rewrite_memory *memory);

/* Walks through the matches in a text. Set the first three fields and zero the rest. */
typedef struct {
    const pd_pattern *pattern;
    pd_search_memory *memory;
    pd_str text;
    bool found;
    size_t start, end; /* of the match; both are the text's size once there are no more */
} pd_search;

pd_status pd_search_next(pd_search *search, pd_error *err);
/* Appends `text` with `content` in place of every match. */
pd_status pd_pattern_replace(const pd_pattern *pattern, pd_search_memory *memory, pd_str text, pd_str content,
                             pd_buf *out, pd_error *err);

#endif
