#include "text/grammar/regex.h"

#include "base/math.h"
#include "base/utf8.h"

#include <ctype.h>
#include <string.h>

enum { MAX_DEPTH = 64, MAX_COUNT = 100000000, NOT_ONE_CHARACTER = -1 };

typedef struct {
    pd_work *work;
    pd_str pattern;
    size_t at;
    uint32_t depth;
    bool is_negated; /* within an odd number of negative lookaheads */
} parser;

static _Noreturn void malformed(const parser *p, const char *what) {
    pd_work_fail(p->work, PD_INVALID, "the pattern \"%.*s\" has %s", PD_QUOTED(p->pattern), what);
}

static _Noreturn void unsupported(const parser *p, const char *what) {
    pd_work_fail(p->work, PD_UNSUPPORTED, "the pattern \"%.*s\" has %s, which is not supported", PD_QUOTED(p->pattern),
                 what);
}

/* -1 beyond the end. */
static int peek(const parser *p, size_t ahead) {
    return p->at + ahead < p->pattern.size ? (uint8_t)p->pattern.data[p->at + ahead] : -1;
}

static bool take(parser *p, const char *text) {
    size_t size = strlen(text);
    bool is_next = p->pattern.size - p->at >= size && memcmp(p->pattern.data + p->at, text, size) == 0;
    p->at += is_next ? size : 0;
    return is_next;
}

static int32_t take_character(parser *p) {
    int32_t code;
    if (peek(p, 0) < 0) malformed(p, "an unfinished class or escape");
    p->at += pd_utf8_decode(p->pattern.data + p->at, p->pattern.size - p->at, &code);
    if (code < 0) malformed(p, "invalid UTF-8");
    return code;
}

static pd_str take_until(parser *p, char closer) {
    const char *start = p->pattern.data + p->at, *end = memchr(start, closer, p->pattern.size - p->at);
    if (!end) malformed(p, "an unfinished name");
    p->at += (size_t)(end - start) + 1;
    return (pd_str){start, (size_t)(end - start)};
}

/* Characters and classes */

static int32_t take_hex(parser *p, int n_digits) {
    bool is_braced = take(p, "{");
    int32_t code = 0;
    for (int i = 0; is_braced ? !i || !take(p, "}") : i < n_digits; i++, p->at++) {
        int digit = peek(p, 0);
        if (!isxdigit(digit)) malformed(p, "a bad hexadecimal escape");
        code = code * 16 + (isdigit(digit) ? digit - '0' : tolower(digit) - 'a' + 10);
        if (code > PD_MAX_CODE) malformed(p, "an escape beyond U+10FFFF");
    }
    return code;
}

static int32_t take_utf16(parser *p) {
    int32_t high = take_hex(p, 4);
    size_t after_high = p->at;
    int32_t low = high >> 10 == 0xd800 >> 10 && take(p, "\\u") ? take_hex(p, 4) : 0;
    if (low >> 10 == 0xdc00 >> 10) return 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
    p->at = after_high;
    return high;
}

static void add_named_class(parser *p, int letter, pd_dialect dialect, pd_charset *set) {
    pd_charset members = {0};
    if (tolower(letter) != 'p')
        pd_charset_add_shorthand(p->work, &members, (char)tolower(letter), dialect);
    else if (!take(p, "{") || !pd_charset_add_category(p->work, &members, take_until(p, '}')))
        unsupported(p, "a Unicode property other than a general category");
    if (isupper(letter)) pd_charset_invert(p->work, &members);
    pd_charset_absorb(p->work, set, members);
}

/* Returns a single character, or adds a class such as \d to the set. */
static int32_t take_member(parser *p, pd_dialect dialect, pd_charset *set) {
    static const char letters[] = "nrtfv", controls[] = "\n\r\t\f\v";
    if (!take(p, "\\")) return take_character(p);
    int32_t code = take_character(p);
    if (code >= 0x80 || !isalnum(code)) return code;
    if (strchr(letters, code)) return controls[strchr(letters, code) - letters];
    if (code == 'x' || code == 'U') return take_hex(p, code == 'x' ? 2 : 8);
    if (code == 'u') return take_utf16(p);
    if (code == '0' && !isdigit(peek(p, 0))) return 0;
    if (isdigit(code) || code == 'k') unsupported(p, "a backreference or an octal escape");
    if (tolower(code) == 'b') unsupported(p, "a word boundary");
    if (!strchr("dwsp", tolower(code))) unsupported(p, (char[]){'\\', (char)code, 0});
    add_named_class(p, code, dialect, set);
    return NOT_ONE_CHARACTER;
}

static void take_bracketed(parser *p, pd_dialect dialect, pd_charset *set) {
    bool is_inverted = take(p, "^");
    if (peek(p, 0) == ']') unsupported(p, "a class that is empty or begins with an unescaped ]");
    while (!take(p, "]")) {
        if (peek(p, 0) == '[' && peek(p, 1) == ':' && isalpha(peek(p, 2))) unsupported(p, "a POSIX class");
        int32_t low = take_member(p, dialect, set), high = low;
        if (low == NOT_ONE_CHARACTER) continue;
        if (peek(p, 1) != ']' && take(p, "-")) high = take_member(p, dialect, set);
        if (high < low) malformed(p, "a bad range in a class");
        pd_charset_add(p->work, set, (uint32_t)low, (uint32_t)high);
    }
    if (is_inverted) pd_charset_invert(p->work, set);
}

static pd_charset take_set_in(parser *p, pd_dialect dialect) {
    pd_charset set = {0};
    if (take(p, "[")) {
        take_bracketed(p, dialect, &set);
    } else if (take(p, ".")) {
        pd_charset_add_shorthand(p->work, &set, '.', dialect);
    } else {
        int32_t code = take_member(p, dialect, &set);
        if (code != NOT_ONE_CHARACTER) pd_charset_add(p->work, &set, (uint32_t)code, (uint32_t)code);
    }
    return set;
}

/* What both dialects put in it or, where a match forbids the text, what either does. */
static pd_charset take_set(parser *p) {
    size_t start = p->at;
    pd_charset set = take_set_in(p, PD_DIALECT_NARROW);
    if (set.n == 1 && p->at == start + 1) return set;
    p->at = start;
    pd_charset wide = take_set_in(p, PD_DIALECT_WIDE);
    if (!p->is_negated) pd_charset_invert(p->work, &set), pd_charset_invert(p->work, &wide);
    pd_charset_absorb(p->work, &set, wide);
    (p->is_negated ? pd_charset_merge : pd_charset_invert)(p->work, &set);
    return set;
}

/* Structure */

static pd_regex_node *new_node(parser *p, pd_regex_kind kind, pd_regex_node *child) {
    pd_work_spend(p->work, 40);
    return pd_work_copy(p->work, &(pd_regex_node){.kind = kind, .last_child = child}, sizeof(pd_regex_node));
}

static void adopt(pd_regex_node *parent, pd_regex_node *child) {
    child->previous = parent->last_child;
    parent->last_child = child;
}

static pd_regex_node *take_alternatives(parser *p);

static pd_regex_node *take_group(parser *p) {
    if (take(p, "?<=") || take(p, "?<!")) unsupported(p, "a lookbehind");
    bool is_ahead = take(p, "?="), is_not_ahead = !is_ahead && take(p, "?!");
    if (!is_ahead && !is_not_ahead) {
        if (take(p, "?<") || take(p, "?P<"))
            take_until(p, '>');
        else if (!take(p, "?:") && take(p, "?"))
            unsupported(p, "flags or a special group");
    }
    if (++p->depth > MAX_DEPTH) unsupported(p, "groups nested more than 64 deep");
    p->is_negated ^= is_not_ahead;
    pd_regex_node *inside = take_alternatives(p);
    p->is_negated ^= is_not_ahead;
    p->depth--;
    if (!take(p, ")")) malformed(p, "an unclosed group");
    return is_ahead || is_not_ahead ? new_node(p, is_ahead ? PD_REGEX_AHEAD : PD_REGEX_NOT_AHEAD, inside) : inside;
}

static uint32_t take_count(parser *p, uint32_t if_absent) {
    if (!isdigit(peek(p, 0))) return if_absent;
    uint32_t count = 0;
    for (; isdigit(peek(p, 0)); p->at++) count = PD_MIN(count * 10 + (uint32_t)(peek(p, 0) - '0'), MAX_COUNT);
    return count;
}

/* A brace that begins no count is an ordinary character. */
static bool take_quantifier(parser *p, uint32_t *min, uint32_t *max) {
    int first = peek(p, 0);
    *min = first == '+';
    *max = first == '?' ? 1 : PD_REGEX_UNBOUNDED;
    if (take(p, "*") || take(p, "+") || take(p, "?")) return true;
    size_t start = p->at;
    if (!(isdigit(peek(p, 1)) || peek(p, 1) == ',') || !take(p, "{")) return false;
    *min = take_count(p, 0);
    *max = take(p, ",") ? take_count(p, PD_REGEX_UNBOUNDED) : *min;
    if (take(p, "}")) return true;
    p->at = start;
    return false;
}

static pd_regex_node *take_atom(parser *p) {
    uint32_t min, max;
    if (take_quantifier(p, &min, &max)) malformed(p, "a quantifier with nothing to repeat");
    if (take(p, "(")) return take_group(p);
    if (take(p, "^") || take(p, "\\A")) return new_node(p, PD_REGEX_START, NULL);
    if (take(p, "$") || take(p, "\\Z") || take(p, "\\z")) return new_node(p, PD_REGEX_END, NULL);
    pd_regex_node *node = new_node(p, PD_REGEX_SET, NULL);
    node->set = take_set(p);
    return node;
}

static pd_regex_node *take_repeated(parser *p) {
    pd_regex_node *node = take_atom(p);
    uint32_t min, max;
    if (!take_quantifier(p, &min, &max)) return node;
    if (min > max) malformed(p, "a count whose minimum is above its maximum");
    if (take(p, "+")) unsupported(p, "a possessive quantifier");
    take(p, "?"); /* laziness does not change which texts match */
    node = new_node(p, PD_REGEX_REPEAT, node);
    node->min = min;
    node->max = max;
    return node;
}

static pd_regex_node *take_alternatives(parser *p) {
    pd_regex_node *alternatives = new_node(p, PD_REGEX_ALTERNATIVES, NULL);
    do {
        pd_regex_node *sequence = new_node(p, PD_REGEX_SEQUENCE, NULL);
        while (peek(p, 0) >= 0 && peek(p, 0) != '|' && peek(p, 0) != ')') adopt(sequence, take_repeated(p));
        adopt(alternatives, sequence);
    } while (take(p, "|"));
    return alternatives;
}

pd_regex_node *pd_regex_parse(pd_work *work, pd_str pattern) {
    parser p = {.work = work, .pattern = pattern};
    pd_work_spend(work, pattern.size * 4);
    pd_regex_node *root = take_alternatives(&p);
    if (p.at < pattern.size) malformed(&p, "a ) that closes no group");
    return root;
}
