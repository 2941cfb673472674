/* The methods of str. Those of a string marked safe return such strings, and escape the text that they put in. */
#include "base/utf8.h"
#include "text/jinja/builtins.h"
#include "text/jinja/unicode.h"

#include <string.h>

enum { MUST_FIND = 4 };

static pd_jj_value take_like(pd_jj_run *run, size_t start, pd_jj_value self) {
    return pd_jj_marked(pd_jj_take(run, start), self.is_markup);
}

static pd_str inserted_text(pd_jj_run *run, pd_jj_value self, pd_jj_value text) {
    return pd_jj_need_text(run, self.is_markup ? pd_jj_escape(run, text) : text);
}

static PD_JJ_BUILTIN(change_case) { return pd_jj_change_case(run, self, (pd_jj_case)call->variant); }
static PD_JJ_BUILTIN(has_case) { return pd_jj_bool(pd_jj_has_case(run, pd_jj_text(self), (pd_jj_case)call->variant)); }

typedef enum { SPACES, LETTERS, DECIMALS, DIGITS, NUMERALS, ALPHANUMERICS, PRINTABLES, ASCII } character_class;

static bool is_ascii(uint32_t code) { return code < 0x80; }

static PD_JJ_BUILTIN(consists_of) {
    static bool (*const IS_MEMBER[])(uint32_t) = {
        [SPACES] = pd_jj_is_space,         [LETTERS] = pd_jj_is_alpha,
        [DECIMALS] = pd_jj_is_decimal,     [DIGITS] = pd_jj_is_digit,
        [NUMERALS] = pd_jj_is_numeric,     [ALPHANUMERICS] = pd_jj_is_alnum,
        [PRINTABLES] = pd_jj_is_printable, [ASCII] = is_ascii,
    };
    for (size_t at = 0; at < self.size; pd_jj_spend(run, 1))
        if (!IS_MEMBER[call->variant](pd_jj_next_char(pd_jj_text(self), &at))) return pd_jj_bool(false);
    return pd_jj_bool(self.size || call->variant == PRINTABLES || call->variant == ASCII);
}

/* The part that the arguments `start` and `end` select. Returns false if it begins after its end. */
static bool searched_part(pd_jj_run *run, pd_jj_value self, const pd_jj_call *call, pd_jj_value *part) {
    pd_jj_value start = call->arg[1], end = call->arg[2];
    *part = pd_jj_slice(run, self, start, end, pd_jj_none());
    if (part->size || !pd_jj_is_given(start)) return true;
    pd_jj_value head = pd_jj_slice(run, self, pd_jj_none(), end, pd_jj_none());
    return part->text <= head.text + head.size && start.integer <= (int64_t)pd_jj_length(run, self);
}

static bool has_affix(pd_jj_run *run, pd_jj_value string, pd_jj_value affix, int side) {
    size_t size = pd_jj_need_text(run, affix).size;
    pd_jj_spend_bytes(run, size);
    return size <= string.size &&
           memcmp(string.text + (side == PD_JJ_FROM_LEFT ? 0 : string.size - size), affix.text, size) == 0;
}

static PD_JJ_BUILTIN(starts_or_ends_with) {
    pd_jj_value part,
        affixes = call->arg[0].kind == PD_JJ_TUPLE ? call->arg[0] : pd_jj_sequence(PD_JJ_TUPLE, call->arg, 1);
    bool exists = searched_part(run, self, call, &part);
    pd_jj_spend(run, affixes.size);
    for (size_t i = 0; i < affixes.size; i++)
        if (has_affix(run, part, affixes.items[i], call->variant) && exists) return pd_jj_bool(true);
    return pd_jj_bool(false);
}

static PD_JJ_BUILTIN(remove_affix) {
    if (!has_affix(run, self, call->arg[0], call->variant)) return self;
    size_t size = call->arg[0].size;
    return call->variant == PD_JJ_FROM_LEFT ? pd_jj_part(self, size, self.size) : pd_jj_part(self, 0, self.size - size);
}

static PD_JJ_BUILTIN(find) {
    pd_str needle = pd_jj_need_text(run, call->arg[0]);
    pd_jj_value part;
    size_t at = PD_JJ_NOT_FOUND;
    if (searched_part(run, self, call, &part))
        at = call->variant & PD_JJ_FROM_LEFT ? pd_jj_find(run, pd_jj_text(part), needle)
                                             : pd_jj_find_last(run, pd_jj_text(part), needle);
    if (at != PD_JJ_NOT_FOUND)
        return pd_jj_int((int64_t)pd_jj_length(run, pd_jj_part(self, 0, (size_t)(part.text - self.text) + at)));
    if (call->variant & MUST_FIND) pd_jj_fail(run, "'%.*s' is not in the string", PD_JJ_BRIEF(needle));
    return pd_jj_int(-1);
}

static PD_JJ_BUILTIN(count) {
    pd_str needle = pd_jj_need_text(run, call->arg[0]);
    pd_jj_value rest;
    if (!searched_part(run, self, call, &rest)) return pd_jj_int(0);
    if (!needle.size) return pd_jj_int((int64_t)pd_jj_length(run, rest) + 1);
    int64_t found = 0;
    for (size_t at; (at = pd_jj_find(run, pd_jj_text(rest), needle)) != PD_JJ_NOT_FOUND; found++) {
        pd_jj_spend(run, 1);
        rest = pd_jj_part(rest, at + needle.size, rest.size);
    }
    return pd_jj_int(found);
}

static PD_JJ_BUILTIN(replace) {
    pd_str old = pd_jj_need_text(run, call->arg[0]), fresh = inserted_text(run, self, call->arg[1]);
    uint64_t limit = (uint64_t)pd_jj_need_int(run, pd_jj_or(call->arg[2], pd_jj_int(-1)));
    size_t start = run->out.size;
    pd_jj_value rest = self;
    for (uint64_t done = 0; done < limit; done++) {
        size_t at = pd_jj_find(run, pd_jj_text(rest), old);
        if (!old.size && done) at = rest.size ? pd_utf8_char_size(rest.text[0]) : PD_JJ_NOT_FOUND;
        if (at == PD_JJ_NOT_FOUND && !done) return self;
        if (at == PD_JJ_NOT_FOUND) break;
        pd_jj_put(run, (pd_str){rest.text, at});
        pd_jj_put(run, fresh);
        rest = pd_jj_part(rest, at + old.size, rest.size);
    }
    pd_jj_put_str(run, rest);
    return take_like(run, start, self);
}

static PD_JJ_BUILTIN(join) {
    pd_jj_value list = pd_jj_to_list(run, call->arg[0]);
    size_t start = run->out.size;
    for (size_t i = 0; i < list.size; i++) {
        if (i) pd_jj_put_str(run, self);
        pd_jj_put(run, inserted_text(run, self, list.items[i]));
    }
    return take_like(run, start, self);
}

static PD_JJ_BUILTIN(justify) {
    int64_t width = pd_jj_need_int(run, call->arg[0]);
    pd_str fill = inserted_text(run, self, pd_jj_or(call->arg[1], pd_jj_cstring(" ")));
    if (pd_utf8_count(fill) != 1) pd_jj_fail(run, "the fill must be one character");
    size_t start = run->out.size;
    /* Unlike format, center puts the odd character on the left if the width is odd. */
    if (call->variant == '^' && width % 2 && width > (int64_t)pd_jj_length(run, self) &&
        pd_jj_length(run, self) % 2 == 0) {
        pd_jj_put(run, fill);
        width--;
    }
    pd_jj_put_aligned(run, self, width, (char)call->variant, fill);
    return take_like(run, start, self);
}

static PD_JJ_BUILTIN(zfill) {
    int64_t width = pd_jj_need_int(run, call->arg[0]);
    size_t start = run->out.size, sign_size = self.size && (self.text[0] == '+' || self.text[0] == '-');
    pd_jj_put(run, (pd_str){self.text, sign_size});
    pd_jj_put_aligned(run, pd_jj_part(self, sign_size, self.size), width > 0 ? width - (int64_t)sign_size : 0, '>',
                      pd_str_of("0"));
    return take_like(run, start, self);
}

static PD_JJ_BUILTIN(expand_tabs) {
    int64_t tab = pd_jj_need_int(run, pd_jj_or(call->arg[0], pd_jj_int(8))), column = 0;
    size_t start = run->out.size;
    for (size_t at = 0; at < self.size; pd_jj_spend(run, 1)) {
        uint32_t code = pd_jj_next_char(pd_jj_text(self), &at);
        if (code != '\t')
            pd_jj_put_char(run, code);
        else if (tab > 0)
            pd_jj_put_repeated(run, pd_str_of(" "), tab - column % tab);
        column = code == '\t' || code == '\n' || code == '\r' ? 0 : column + 1;
    }
    return take_like(run, start, self);
}

const pd_jj_builtin pd_jj_string_methods[] = {
    {"split", pd_jj_method_split, "sep? maxsplit?", PD_JJ_FROM_LEFT},
    {"rsplit", pd_jj_method_split, "sep? maxsplit?", PD_JJ_FROM_RIGHT},
    {"splitlines", pd_jj_method_splitlines, "keepends?", 0},
    {"partition", pd_jj_method_partition, "sep", PD_JJ_FROM_LEFT},
    {"rpartition", pd_jj_method_partition, "sep", PD_JJ_FROM_RIGHT},
    {"strip", pd_jj_method_strip, "chars?", PD_JJ_FROM_LEFT | PD_JJ_FROM_RIGHT},
    {"lstrip", pd_jj_method_strip, "chars?", PD_JJ_FROM_LEFT},
    {"rstrip", pd_jj_method_strip, "chars?", PD_JJ_FROM_RIGHT},
    {"startswith", starts_or_ends_with, "prefix start? end?", PD_JJ_FROM_LEFT},
    {"endswith", starts_or_ends_with, "suffix start? end?", PD_JJ_FROM_RIGHT},
    {"removeprefix", remove_affix, "prefix", PD_JJ_FROM_LEFT},
    {"removesuffix", remove_affix, "suffix", PD_JJ_FROM_RIGHT},
    {"find", find, "sub start? end?", PD_JJ_FROM_LEFT},
    {"rfind", find, "sub start? end?", PD_JJ_FROM_RIGHT},
    {"index", find, "sub start? end?", PD_JJ_FROM_LEFT | MUST_FIND},
    {"rindex", find, "sub start? end?", PD_JJ_FROM_RIGHT | MUST_FIND},
    {"count", count, "sub start? end?", 0},
    {"replace", replace, "old new count?", 0},
    {"join", join, "iterable", 0},
    {"format", pd_jj_method_format, "*", 0},
    {"format_map", pd_jj_method_format, "mapping", 0},
    {"ljust", justify, "width fillchar?", '<'},
    {"rjust", justify, "width fillchar?", '>'},
    {"center", justify, "width fillchar?", '^'},
    {"zfill", zfill, "width", 0},
    {"expandtabs", expand_tabs, "tabsize?", 0},
    {"lower", change_case, "", PD_JJ_LOWER},
    {"upper", change_case, "", PD_JJ_UPPER},
    {"title", change_case, "", PD_JJ_TITLE},
    {"capitalize", change_case, "", PD_JJ_CAPITALIZE},
    {"swapcase", change_case, "", PD_JJ_SWAPCASE},
    {"casefold", change_case, "", PD_JJ_CASEFOLD},
    {"islower", has_case, "", PD_JJ_LOWER},
    {"isupper", has_case, "", PD_JJ_UPPER},
    {"istitle", has_case, "", PD_JJ_TITLE},
    {"isspace", consists_of, "", SPACES},
    {"isalpha", consists_of, "", LETTERS},
    {"isdecimal", consists_of, "", DECIMALS},
    {"isdigit", consists_of, "", DIGITS},
    {"isnumeric", consists_of, "", NUMERALS},
    {"isalnum", consists_of, "", ALPHANUMERICS},
    {"isprintable", consists_of, "", PRINTABLES},
    {"isascii", consists_of, "", ASCII},
    {0},
};
