/* The names of the reply formats. */
#include "text/reply_parser.h"

#include <string.h>

typedef struct {
    const char *name;
    int format;
} spelling;

/* The first row of a format gives its own name. */
static const spelling TOOL_SPELLINGS[] = {
    {"hermes", PD_TOOLS_HERMES},
    {"llama3_json", PD_TOOLS_LLAMA3_JSON},
    {"llama4_json", PD_TOOLS_LLAMA3_JSON},
    {"none", PD_TOOLS_NONE},
    {0},
};
static const spelling REASONING_SPELLINGS[] = {
    {"qwen3", PD_REASONING_THINK_TAGS},
    {"deepseek_r1", PD_REASONING_THINK_TAGS},
    {"deepseek_v3", PD_REASONING_THINK_TAGS},
    {"glm45", PD_REASONING_THINK_TAGS},
    {"none", PD_REASONING_NONE},
    {0},
};

static const spelling *find_name(const spelling *table, const char *what, const char *name, pd_error *err) {
    for (const spelling *row = table; row->name; row++)
        if (strcmp(row->name, name) == 0) return row;
    pd_buf known = {0};
    for (const spelling *row = table; row->name; row++)
        pd_buf_printf(&known, "%s%s", row == table ? "" : ", ", row->name);
    pd_error_set(err, PD_UNSUPPORTED, "there is no %s parser named '%.80s' (known: %s)", what, name,
                 pd_buf_str(&known).data);
    pd_buf_free(&known);
    return NULL;
}

static const char *name_of(const spelling *row, int format) {
    while (row->name && row->format != format) row++;
    return row->name;
}

pd_status pd_tool_format_parse(const char *name, pd_tool_format *out, pd_error *err) {
    const spelling *row = find_name(TOOL_SPELLINGS, "tool-call", name, err);
    if (row) *out = (pd_tool_format)row->format;
    return row ? PD_OK : PD_UNSUPPORTED;
}

pd_status pd_reasoning_format_parse(const char *name, pd_reasoning_format *out, pd_error *err) {
    const spelling *row = find_name(REASONING_SPELLINGS, "reasoning", name, err);
    if (row) *out = (pd_reasoning_format)row->format;
    return row ? PD_OK : PD_UNSUPPORTED;
}

const char *pd_tool_format_name(pd_tool_format format) { return name_of(TOOL_SPELLINGS, format); }
const char *pd_reasoning_format_name(pd_reasoning_format format) { return name_of(REASONING_SPELLINGS, format); }
