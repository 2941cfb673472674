/* Python's two ways to format, `pattern % values` and `pattern.format(...)`, over one description of a field. */
#include "base/math.h"
#include "text/jinja/builtins.h"
#include "text/jinja/lexer.h"
#include "text/jinja/unicode.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { MAX_WIDTH = 1 << 20 };

typedef struct {
    pd_str fill;
    char align; /* '<', '>', '^', '=' (fill between sign and digits), or 0 for the type's own */
    char sign, grouping, type;
    bool is_alternate, is_zero_padded;
    int64_t width, min_digits;
    int64_t precision; /* -1 if not given */
} field;

void pd_jj_put_aligned(pd_jj_run *run, pd_jj_value text, int64_t width, char align, pd_str fill) {
    int64_t missing = width > 0 ? PD_MAX(width - (int64_t)pd_jj_length(run, text), 0) : 0;
    int64_t before = align == '<' ? 0 : align == '^' ? missing / 2 : missing;
    pd_jj_put_repeated(run, fill, before);
    pd_jj_put_str(run, text);
    pd_jj_put_repeated(run, fill, missing - before);
}

static bool is_one_of(char byte, const char *set) { return byte && strchr(set, byte); }

static void put_text_field(pd_jj_run *run, pd_jj_value text, const field *spec) {
    if (spec->precision >= 0) text = pd_jj_head(run, text, spec->precision);
    pd_jj_put_aligned(run, text, spec->width, (char)(spec->align ? spec->align : '<'), spec->fill);
}

static void put_integer_digits(pd_jj_run *run, int64_t value, char type) {
    uint64_t magnitude = value < 0 ? 0 - (uint64_t)value : (uint64_t)value;
    if (type != 'b')
        pd_buf_printf(&run->out,
                      type == 'x'   ? "%" PRIx64
                      : type == 'X' ? "%" PRIX64
                      : type == 'o' ? "%" PRIo64
                                    : "%" PRIu64,
                      magnitude);
    else
        for (int bit = 63 - __builtin_clzll(magnitude | 1); bit >= 0; bit--)
            pd_jj_put_char(run, '0' + (magnitude >> bit & 1));
}

static void put_real_digits(pd_jj_run *run, double magnitude, const field *spec) {
    int precision = spec->precision < 0 ? 6 : (int)spec->precision;
    pd_jj_spend(run, 64 + (uint64_t)precision);
    pd_buf *out = &run->out;
    size_t start = out->size;
    int type = tolower(spec->type);
    if (type == 'f' || type == '%') {
        pd_buf_printf(out, spec->is_alternate ? "%#.*f%s" : "%.*f%s", precision,
                      type == '%' ? magnitude * 100 : magnitude, type == '%' ? "%" : "");
    } else if (type == 'e') {
        pd_buf_printf(out, spec->is_alternate ? "%#.*e" : "%.*e", precision, magnitude);
    } else if (type || spec->precision >= 0) {
        pd_buf_printf(out, spec->is_alternate ? "%#.*g" : "%.*g", precision, magnitude);
    } else {
        pd_jj_put_repr(run, pd_jj_float(magnitude));
    }
    pd_jj_check_output(run);
    if (!type && strspn(out->data + start, "0123456789") == out->size - start) pd_jj_puts(run, ".0");
    for (size_t i = start; isupper(spec->type) && i < out->size; i++) out->data[i] = (char)toupper(out->data[i]);
}

/* Pads the leading run of digits with zeros and parts it into groups. */
static pd_jj_value group_digits(pd_jj_run *run, pd_jj_value digits, int64_t min_size, const field *spec) {
    bool is_decimal = !is_one_of(spec->type, "xXob");
    int64_t count = 0, group = spec->grouping ? (is_decimal ? 3 : 4) : INT64_MAX;
    while (count < digits.size && (!is_decimal || isdigit(digits.text[count]))) count++;
    int64_t padded = PD_MAX(count, spec->min_digits);
    while (padded + (padded - 1) / group + digits.size - count < min_size) padded++;
    size_t start = run->out.size;
    for (int64_t left = padded; left > 0; left--) {
        pd_jj_put_char(run, left > count ? '0' : (uint8_t)digits.text[count - left]);
        if (left > 1 && (left - 1) % group == 0) pd_jj_put_char(run, (uint8_t)spec->grouping);
    }
    pd_jj_put_str(run, pd_jj_part(digits, (size_t)count, digits.size));
    return pd_jj_take(run, start);
}

static void put_number_field(pd_jj_run *run, pd_jj_value number, const field *spec) {
    bool is_integer = is_one_of(spec->type, "dxXob");
    double real = pd_jj_need_real(run, number);
    size_t start = run->out.size;
    if (signbit(real) && !isnan(real))
        pd_jj_puts(run, "-");
    else if (is_one_of(spec->sign, "+ "))
        pd_jj_put_char(run, (uint8_t)spec->sign);
    if (spec->is_alternate && is_one_of(spec->type, "xXob")) pd_jj_put(run, (pd_str){(char[]){'0', spec->type}, 2});
    pd_jj_value prefix = pd_jj_take(run, start);
    if (is_integer)
        put_integer_digits(run, pd_jj_need_int(run, number), spec->type);
    else
        put_real_digits(run, fabs(real), spec);
    pd_jj_check_output(run);
    char align = (char)(spec->align ? spec->align : spec->is_zero_padded ? '=' : '>');
    int64_t width_left = spec->width - prefix.size;
    pd_jj_value digits =
        group_digits(run, pd_jj_take(run, start), align == '=' && pd_str_is(spec->fill, "0") ? width_left : 0, spec);
    if (align == '=') {
        pd_jj_put_str(run, prefix);
        pd_jj_put_aligned(run, digits, width_left, '>', spec->fill);
    } else {
        pd_jj_put_aligned(run, pd_jj_concat(run, prefix, digits), spec->width, align, spec->fill);
    }
}

static pd_jj_value character(pd_jj_run *run, pd_jj_value value) {
    if (value.kind == PD_JJ_STRING && pd_jj_length(run, value) == 1) return value;
    int64_t code = pd_jj_need_int(run, value);
    if (code < 0 || code > 0x10ffff) pd_jj_fail(run, "there is no character with that code");
    size_t start = run->out.size;
    pd_jj_put_char(run, (uint32_t)code);
    return pd_jj_take(run, start);
}

typedef struct {
    pd_str text;
    size_t at;
} cursor;

static char peek(const cursor *in) { return (char)(in->at < in->text.size ? in->text.data[in->at] : '\0'); }

/* The next byte if it is in `set`, else 0. */
static char take(cursor *in, const char *set) {
    return (char)(is_one_of(peek(in), set) ? in->text.data[in->at++] : '\0');
}

static pd_str take_until(cursor *in, const char *set) {
    size_t start = in->at;
    while (in->at < in->text.size && !is_one_of(peek(in), set)) in->at++;
    return (pd_str){in->text.data + start, in->at - start};
}

static int64_t checked_width(pd_jj_run *run, int64_t width) {
    if (width > MAX_WIDTH || width < -MAX_WIDTH) pd_jj_fail(run, "a format's width or precision is too large");
    return width;
}

static int64_t take_count(pd_jj_run *run, cursor *in) {
    int64_t count = 0;
    for (char digit; (digit = take(in, "0123456789"));) count = checked_width(run, count * 10 + digit - '0');
    return count;
}

static pd_jj_value next_value(pd_jj_run *run, pd_jj_value *unused) {
    if (!unused->size) pd_jj_fail(run, "the format needs more arguments");
    pd_jj_value value = unused->items[0];
    *unused = pd_jj_part(*unused, 1, unused->size);
    return value;
}

static pd_jj_value named_value(pd_jj_run *run, const pd_jj_dict *dict, pd_str name) {
    const pd_jj_value *found = dict ? pd_jj_dict_find(run, dict, pd_jj_string(name)) : NULL;
    if (!found) pd_jj_fail(run, "the format needs the argument '%.*s'", PD_JJ_BRIEF(name));
    return *found;
}

static int64_t take_percent_count(pd_jj_run *run, cursor *in, pd_jj_value *unused) {
    return take(in, "*") ? checked_width(run, pd_jj_need_int(run, next_value(run, unused))) : take_count(run, in);
}

static field read_percent_field(pd_jj_run *run, cursor *in, pd_jj_value *unused) {
    field spec = {.fill = pd_str_of(" "), .align = '>', .precision = -1};
    for (char flag; (flag = take(in, "-+ #0"));) {
        if (flag == '-') spec.align = '<';
        if (flag == '+' || (flag == ' ' && !spec.sign)) spec.sign = flag;
        spec.is_alternate |= flag == '#';
        spec.is_zero_padded |= flag == '0';
    }
    spec.width = take_percent_count(run, in, unused);
    if (spec.width < 0) {
        spec.width = -spec.width;
        spec.align = '<';
    }
    if (take(in, ".")) spec.precision = take_percent_count(run, in, unused);
    take(in, "hlL");
    spec.type = take(in, "srcdiuxXoeEfFgG");
    if (!spec.type) pd_jj_fail(run, "the format has an unknown conversion");
    return spec;
}

static void put_percent_field(pd_jj_run *run, pd_jj_value value, field spec, bool is_markup) {
    if (is_one_of(spec.type, "src")) {
        if (spec.type != 's') value = spec.type == 'r' ? pd_jj_to_repr(run, value) : character(run, value);
        put_text_field(run, is_markup ? pd_jj_escape(run, value) : pd_jj_to_string(run, value), &spec);
        return;
    }
    if (is_one_of(spec.type, "diu")) {
        spec.type = 'd';
        if (value.kind == PD_JJ_FLOAT) value = pd_jj_truncate(run, value.real);
    }
    if (is_one_of(spec.type, "dxXo")) spec.min_digits = spec.precision;
    if (spec.is_zero_padded && spec.align != '<') {
        spec.fill = pd_str_of("0");
        spec.align = '=';
    }
    put_number_field(run, value, &spec);
}

pd_jj_value pd_jj_percent_format(pd_jj_run *run, pd_jj_value pattern, pd_jj_value values) {
    pd_jj_value unused = values.kind == PD_JJ_TUPLE ? values : pd_jj_sequence(PD_JJ_TUPLE, &values, 1);
    size_t start = run->out.size;
    cursor in = {pd_jj_text(pattern), 0};
    pd_jj_spend(run, pattern.size);
    for (pd_jj_put(run, take_until(&in, "%")); take(&in, "%"); pd_jj_put(run, take_until(&in, "%"))) {
        if (take(&in, "%")) {
            pd_jj_puts(run, "%");
            continue;
        }
        pd_jj_value value = {.kind = PD_JJ_ABSENT};
        if (take(&in, "(")) {
            value = named_value(run, pd_jj_need_dict(run, values), take_until(&in, ")"));
            take(&in, ")");
        }
        field spec = read_percent_field(run, &in, &unused);
        put_percent_field(run, value.kind == PD_JJ_ABSENT ? next_value(run, &unused) : value, spec, pattern.is_markup);
    }
    /* Python takes anything else that has items for a mapping, which need not be used. */
    bool may_stay_unused = values.kind == PD_JJ_DICT || values.kind == PD_JJ_LIST || values.kind == PD_JJ_RANGE ||
                           values.kind == PD_JJ_UNDEFINED;
    if (unused.size && !may_stay_unused) pd_jj_fail(run, "the format leaves arguments unused");
    return pd_jj_marked(pd_jj_take(run, start), pattern.is_markup);
}

static field read_brace_spec(pd_jj_run *run, pd_str text) {
    field spec = {.precision = -1};
    cursor in = {text, 0};
    pd_jj_next_char(text, &in.at);
    if (is_one_of(peek(&in), "<>^="))
        spec.fill = (pd_str){text.data, in.at};
    else
        in.at = 0;
    spec.align = take(&in, "<>^=");
    spec.sign = take(&in, "+- ");
    spec.is_alternate = take(&in, "#");
    spec.is_zero_padded = take(&in, "0");
    if (!spec.fill.size) spec.fill = pd_str_of(spec.is_zero_padded ? "0" : " ");
    spec.width = take_count(run, &in);
    spec.grouping = take(&in, ",_");
    if (take(&in, ".")) spec.precision = take_count(run, &in);
    spec.type = take(&in, "scdxXobeEfFgG%");
    if (in.at < text.size) pd_jj_fail(run, "'%.*s' is not a valid format", PD_JJ_BRIEF(text));
    return spec;
}

static pd_jj_value format_by_spec(pd_jj_run *run, pd_jj_value value, pd_str text) {
    if (!text.size) return pd_jj_to_string(run, value);
    field spec = read_brace_spec(run, text);
    size_t start = run->out.size;
    if (spec.type == 'c') {
        value = character(run, pd_jj_int(pd_jj_need_int(run, value)));
        spec.type = 's';
        if (!spec.align) spec.align = '>';
    }
    if (!spec.type && value.kind != PD_JJ_FLOAT) spec.type = value.kind == PD_JJ_STRING ? 's' : 'd';
    if (spec.type == 's')
        put_text_field(run, pd_jj_string(pd_jj_need_text(run, value)), &spec);
    else
        put_number_field(run, value, &spec);
    return pd_jj_take(run, start);
}

typedef struct {
    pd_jj_arguments arguments;
    pd_jj_value unused; /* by fields without a name */
    bool is_markup;
} brace_values;

static pd_jj_value key_or_index(pd_jj_run *run, pd_str name) {
    return pd_jj_or(name.size && isdigit((uint8_t)name.data[0]) ? pd_jj_parse_int(run, name, 10) : pd_jj_none(),
                    pd_jj_string(name));
}

static pd_jj_value read_brace_value(pd_jj_run *run, cursor *in, brace_values *values) {
    pd_str name = take_until(in, ".[!:}");
    pd_jj_value key = key_or_index(run, name), list = values->arguments.list, value;
    if (key.kind == PD_JJ_INT) {
        list = pd_jj_slice(run, list, key, pd_jj_none(), pd_jj_none());
        value = next_value(run, &list);
    } else {
        value = name.size ? named_value(run, values->arguments.named, name) : next_value(run, &values->unused);
    }
    for (char step; (step = take(in, ".[")); take(in, "]"))
        value = step == '.' ? pd_jj_get_attribute(run, value, pd_jj_string(take_until(in, ".[!:}")))
                            : pd_jj_get_item(run, value, key_or_index(run, take_until(in, "]")));
    if (take(in, "!"))
        value = take(in, "r") ? pd_jj_to_repr(run, value) : take(in, "s") ? pd_jj_to_string(run, value) : value;
    return value;
}

static void put_brace_field(pd_jj_run *run, cursor *in, brace_values *values) {
    pd_jj_enter(run);
    pd_jj_value value = read_brace_value(run, in, values);
    size_t start = run->out.size;
    if (take(in, ":"))
        for (pd_jj_put(run, take_until(in, "{}")); take(in, "{"); pd_jj_put(run, take_until(in, "{}")))
            put_brace_field(run, in, values);
    if (!take(in, "}")) pd_jj_fail(run, "the format has a malformed field");
    pd_jj_value text = format_by_spec(run, value, pd_jj_text(pd_jj_take(run, start)));
    pd_jj_put_str(run, values->is_markup ? pd_jj_escape(run, text) : text);
    pd_jj_leave(run);
}

PD_JJ_BUILTIN(pd_jj_method_format) {
    brace_values values = {call->rest, call->rest.list, self.is_markup};
    if (call->arg[0].kind != PD_JJ_ABSENT) values.arguments.named = pd_jj_need_dict(run, call->arg[0]);
    size_t start = run->out.size;
    cursor in = {pd_jj_text(self), 0};
    pd_jj_spend(run, self.size);
    for (pd_jj_put(run, take_until(&in, "{}")); in.at < self.size; pd_jj_put(run, take_until(&in, "{}"))) {
        char brace = take(&in, "{}");
        if (take(&in, brace == '{' ? "{" : "}"))
            pd_jj_put_char(run, (uint8_t)brace);
        else if (brace == '{')
            put_brace_field(run, &in, &values);
        else
            pd_jj_fail(run, "the format has a single '}'");
    }
    return pd_jj_marked(pd_jj_take(run, start), self.is_markup);
}
