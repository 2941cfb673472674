/* The string methods that cut: strip, split, splitlines and partition. Their results are views, not copies. */
#include "text/jinja/builtins.h"
#include "text/jinja/unicode.h"

/* Whether the character from `start` to `end` is one of `chars`, which is white space if not given. */
static bool is_stripped(pd_jj_run *run, pd_str text, size_t start, size_t end, pd_jj_value chars) {
    pd_jj_spend(run, 1);
    if (!pd_jj_is_given(chars)) return pd_jj_is_space(pd_jj_next_char(text, &start));
    return pd_jj_find(run, pd_jj_text(chars), (pd_str){text.data + start, end - start}) != PD_JJ_NOT_FOUND;
}

static pd_jj_value strip(pd_jj_run *run, pd_jj_value string, pd_jj_value chars, int sides) {
    pd_str text = pd_jj_text(string);
    size_t start = 0, end = text.size;
    for (size_t next = start; sides & PD_JJ_FROM_LEFT && start < end; start = next) {
        pd_jj_next_char(text, &next);
        if (!is_stripped(run, text, start, next, chars)) break;
    }
    for (size_t next = end; sides & PD_JJ_FROM_RIGHT && start < end; end = next) {
        pd_jj_previous_char(text, &next);
        if (!is_stripped(run, text, next, end, chars)) break;
    }
    return pd_jj_part(string, start, end);
}

PD_JJ_BUILTIN(pd_jj_method_strip) {
    if (pd_jj_is_given(call->arg[0])) pd_jj_need_text(run, call->arg[0]);
    return strip(run, self, call->arg[0], call->variant);
}

typedef struct {
    size_t start, end; /* start is PD_JJ_NOT_FOUND if there is none */
} gap;

static gap find_space(pd_jj_run *run, pd_str text, int side) {
    for (size_t at = side == PD_JJ_FROM_LEFT ? 0 : text.size, next = at;
         side == PD_JJ_FROM_LEFT ? at < text.size : at > 0; at = next) {
        pd_jj_spend(run, 1);
        if (side == PD_JJ_FROM_LEFT && pd_jj_is_space(pd_jj_next_char(text, &next))) return (gap){at, next};
        if (side == PD_JJ_FROM_RIGHT && pd_jj_is_space(pd_jj_previous_char(text, &next))) return (gap){next, at};
    }
    return (gap){PD_JJ_NOT_FOUND, 0};
}

static gap find_separator(pd_jj_run *run, pd_str text, pd_jj_value separator, int side) {
    pd_str needle = pd_jj_need_text(run, separator);
    if (!needle.size) pd_jj_fail(run, "the separator is empty");
    size_t start = side == PD_JJ_FROM_LEFT ? pd_jj_find(run, text, needle) : pd_jj_find_last(run, text, needle);
    return (gap){start, start + needle.size};
}

PD_JJ_BUILTIN(pd_jj_method_split) {
    int side = call->variant;
    bool at_spaces = !pd_jj_is_given(call->arg[0]);
    uint64_t cuts_left = (uint64_t)pd_jj_need_int(run, pd_jj_or(call->arg[1], pd_jj_int(-1)));
    pd_jj_value pieces = pd_jj_empty(PD_JJ_LIST), rest = self;
    for (;; cuts_left--) {
        if (at_spaces) rest = strip(run, rest, pd_jj_none(), side);
        gap cut = at_spaces ? find_space(run, pd_jj_text(rest), side)
                            : find_separator(run, pd_jj_text(rest), call->arg[0], side);
        if (cut.start == PD_JJ_NOT_FOUND || !cuts_left) break;
        pd_jj_value before = pd_jj_part(rest, 0, cut.start), after = pd_jj_part(rest, cut.end, rest.size);
        pd_jj_push(run, &pieces, side == PD_JJ_FROM_LEFT ? before : after);
        rest = side == PD_JJ_FROM_LEFT ? after : before;
    }
    if (rest.size || !at_spaces) pd_jj_push(run, &pieces, rest);
    return side == PD_JJ_FROM_LEFT ? pieces : pd_jj_slice(run, pieces, pd_jj_none(), pd_jj_none(), pd_jj_int(-1));
}

PD_JJ_BUILTIN(pd_jj_method_splitlines) {
    pd_str text = pd_jj_text(self);
    pd_jj_spend(run, text.size);
    pd_jj_value lines = pd_jj_empty(PD_JJ_LIST);
    size_t start = 0;
    for (size_t at = 0, next = 0; at < text.size; at = next) {
        uint32_t code = pd_jj_next_char(text, &next);
        if (!pd_jj_is_line_break(code)) continue;
        next += code == '\r' && next < text.size && text.data[next] == '\n';
        pd_jj_push(run, &lines, pd_jj_part(self, start, pd_jj_is_true(call->arg[0]) ? next : at));
        start = next;
    }
    if (start < text.size) pd_jj_push(run, &lines, pd_jj_part(self, start, text.size));
    return lines;
}

PD_JJ_BUILTIN(pd_jj_method_partition) {
    gap cut = find_separator(run, pd_jj_text(self), call->arg[0], call->variant);
    if (cut.start == PD_JJ_NOT_FOUND) cut.start = cut.end = call->variant == PD_JJ_FROM_LEFT ? self.size : 0;
    pd_jj_value parts = pd_jj_pair(run, pd_jj_part(self, 0, cut.start), pd_jj_part(self, cut.start, cut.end));
    pd_jj_push(run, &parts, pd_jj_part(self, cut.end, self.size));
    return parts;
}
