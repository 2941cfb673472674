/* The filters that make or change text. */
#include "text/jinja/builtins.h"
#include "text/jinja/unicode.h"

#include <ctype.h>
#include <string.h>

static PD_JJ_BUILTIN(string) { return pd_jj_to_string(run, self); }
static PD_JJ_BUILTIN(safe) { return pd_jj_marked(pd_jj_to_string(run, self), true); }
static PD_JJ_BUILTIN(escape) { return pd_jj_escape(run, call->variant ? pd_jj_marked(self, false) : self); }
static PD_JJ_BUILTIN(trim) { return pd_jj_method_strip(run, pd_jj_to_string(run, self), call); }
static PD_JJ_BUILTIN(change_case) {
    return pd_jj_change_case(run, pd_jj_to_string(run, self), (pd_jj_case)call->variant);
}

static PD_JJ_BUILTIN(fall_back) {
    if (self.kind != PD_JJ_UNDEFINED && (!pd_jj_is_true(call->arg[1]) || pd_jj_is_true(self))) return self;
    return call->arg[0].kind == PD_JJ_ABSENT ? pd_jj_cstring("") : call->arg[0];
}

static PD_JJ_BUILTIN(center) {
    return pd_jj_call_method(run, pd_jj_to_string(run, self), "center",
                             (pd_jj_call){.arg = {pd_jj_or(call->arg[0], pd_jj_int(80))}});
}

static PD_JJ_BUILTIN(replace) {
    pd_jj_call texts = {.arg = {pd_jj_to_string(run, call->arg[0]), pd_jj_to_string(run, call->arg[1]), call->arg[2]}};
    return pd_jj_call_method(run, pd_jj_marked(pd_jj_to_string(run, self), false), "replace", texts);
}

static PD_JJ_BUILTIN(format) {
    pd_jj_value values = pd_jj_sequence(PD_JJ_TUPLE, call->rest.list.items, call->rest.list.size);
    if (call->rest.named && values.size) pd_jj_fail(run, "format takes its arguments by position or by name, not both");
    if (call->rest.named) values = (pd_jj_value){.kind = PD_JJ_DICT, .dict = call->rest.named};
    return pd_jj_percent_format(run, pd_jj_to_string(run, self), values);
}

static bool precedes_word(uint32_t code) {
    return pd_jj_is_space(code) || (code && code < 0x80 && strchr("-({[<", (int)code));
}

/* Jinja's words, unlike those of str.title, go on after digits and apostrophes. */
static PD_JJ_BUILTIN(title) {
    self = pd_jj_to_string(run, self);
    pd_str text = pd_jj_text(self);
    size_t start = run->out.size;
    for (size_t at = 0, end = 0; at < text.size; at = end) {
        bool is_word = !precedes_word(pd_jj_next_char(text, &end));
        size_t second = end;
        for (size_t next = end; is_word && end < text.size && !precedes_word(pd_jj_next_char(text, &next));) end = next;
        pd_jj_put_str(run, pd_jj_change_case(run, pd_jj_part(self, at, second), PD_JJ_UPPER));
        pd_jj_put_str(run, pd_jj_change_case(run, pd_jj_part(self, second, end), PD_JJ_LOWER));
    }
    return pd_jj_take(run, start);
}

pd_str pd_jj_indentation(pd_jj_run *run, pd_jj_value width) {
    return pd_jj_need_text(
        run, width.kind == PD_JJ_STRING ? width : pd_jj_operate(run, PD_JJ_MULTIPLY, pd_jj_cstring(" "), width));
}

static PD_JJ_BUILTIN(indent) {
    pd_str indentation = pd_jj_indentation(run, pd_jj_or(call->arg[0], pd_jj_int(4)));
    pd_jj_need_text(run, self);
    pd_jj_value lines =
        pd_jj_call_method(run, pd_jj_concat(run, self, pd_jj_cstring("\n")), "splitlines", (pd_jj_call){0});
    size_t start = run->out.size;
    for (size_t i = 0; i < lines.size; i++) {
        if (i) pd_jj_puts(run, "\n");
        if (i ? lines.items[i].size || pd_jj_is_true(call->arg[2]) : pd_jj_is_true(call->arg[1]))
            pd_jj_put(run, indentation);
        pd_jj_put_str(run, lines.items[i]);
    }
    return pd_jj_marked(pd_jj_take(run, start), self.is_markup);
}

static PD_JJ_BUILTIN(shorten) {
    pd_jj_value ellipsis = pd_jj_or(call->arg[2], pd_jj_cstring("..."));
    int64_t length = pd_jj_need_int(run, pd_jj_or(call->arg[0], pd_jj_int(255))),
            leeway = pd_jj_need_int(run, pd_jj_or(call->arg[3], pd_jj_int(5)));
    int64_t ellipsis_length = (int64_t)pd_jj_length(run, ellipsis);
    if (length < ellipsis_length || leeway < 0) pd_jj_fail(run, "truncate was given too short a length or leeway");
    if ((int64_t)pd_jj_length(run, self) - length <= leeway) return self;
    pd_jj_need_text(run, self);
    pd_jj_value kept = pd_jj_head(run, self, length - ellipsis_length);
    size_t space =
        pd_jj_is_true(call->arg[1]) ? PD_JJ_NOT_FOUND : pd_jj_find_last(run, pd_jj_text(kept), pd_str_of(" "));
    return pd_jj_operate(run, PD_JJ_ADD, space == PD_JJ_NOT_FOUND ? kept : pd_jj_part(kept, 0, space), ellipsis);
}

static PD_JJ_BUILTIN(count_words) {
    pd_str text = pd_jj_text(pd_jj_to_string(run, self));
    pd_jj_spend(run, text.size);
    int64_t count = 0;
    bool in_word = false;
    for (size_t at = 0; at < text.size;) {
        bool is_word = pd_jj_is_word(pd_jj_next_char(text, &at));
        count += is_word && !in_word;
        in_word = is_word;
    }
    return pd_jj_int(count);
}

static void put_url_quoted(pd_jj_run *run, pd_jj_value value, bool in_query) {
    pd_str text = pd_jj_text(pd_jj_to_string(run, value));
    pd_jj_spend(run, text.size * 4);
    for (size_t i = 0; i < text.size; i++) {
        uint8_t byte = (uint8_t)text.data[i];
        if ((byte < 0x80 && isalnum(byte)) || (byte && strchr(in_query ? "_.-~ " : "_.-~/", byte)))
            pd_buf_putc(&run->out, (char)(byte == ' ' ? '+' : byte));
        else
            pd_buf_printf(&run->out, "%%%02X", byte);
    }
    pd_jj_check_output(run);
}

static PD_JJ_BUILTIN(url_encode) {
    size_t start = run->out.size;
    if (self.kind == PD_JJ_STRING || !pd_jj_is_iterable(self)) {
        put_url_quoted(run, self, false);
        return pd_jj_take(run, start);
    }
    pd_jj_value pairs = self.kind == PD_JJ_DICT ? pd_jj_dict_pairs(run, self.dict) : pd_jj_to_list(run, self);
    for (size_t i = 0; i < pairs.size; i++) {
        pd_jj_value pair = pd_jj_unpack(run, pairs.items[i], 2);
        if (i) pd_jj_puts(run, "&");
        put_url_quoted(run, pair.items[0], true);
        pd_jj_puts(run, "=");
        put_url_quoted(run, pair.items[1], true);
    }
    return pd_jj_take(run, start);
}

const pd_jj_builtin pd_jj_text_filters[] = {
    {"string", string, "", 0},
    {"tojson", pd_jj_filter_tojson, "ensure_ascii? indent? separators? sort_keys?", 0},
    {"default", fall_back, "default_value? boolean?", 0},
    {"d", fall_back, "default_value? boolean?", 0},
    {"safe", safe, "", 0},
    {"escape", escape, "", false},
    {"e", escape, "", false},
    {"forceescape", escape, "", true},
    {"trim", trim, "chars?", PD_JJ_FROM_LEFT | PD_JJ_FROM_RIGHT},
    {"lower", change_case, "", PD_JJ_LOWER},
    {"upper", change_case, "", PD_JJ_UPPER},
    {"capitalize", change_case, "", PD_JJ_CAPITALIZE},
    {"title", title, "", 0},
    {"center", center, "width?", 0},
    {"replace", replace, "old new count?", 0},
    {"format", format, "*", 0},
    {"indent", indent, "width? first? blank?", 0},
    {"truncate", shorten, "length? killwords? end? leeway?", 0},
    {"wordcount", count_words, "", 0},
    {"urlencode", url_encode, "", 0},
    {0},
};
