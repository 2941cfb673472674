/* Values as text, the way Python writes them. */
#include "base/json_writer.h"
#include "text/jinja/unicode.h"

#include <inttypes.h>
#include <string.h>

void pd_jj_put_code_escape(pd_jj_run *run, uint32_t code) {
    pd_buf_printf(&run->out, code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", code);
    pd_jj_check_output(run);
}

static void put_quoted(pd_jj_run *run, pd_str text) {
    uint32_t quote = memchr(text.data, '\'', text.size) && !memchr(text.data, '"', text.size) ? '"' : '\'';
    pd_jj_spend(run, text.size);
    pd_jj_put_char(run, quote);
    for (size_t at = 0; at < text.size;) {
        uint32_t code = pd_jj_next_char(text, &at);
        if (code == quote || code == '\\') pd_jj_puts(run, "\\");
        if (pd_jj_is_printable(code))
            pd_jj_put_char(run, code);
        else if (code == '\n' || code == '\t' || code == '\r')
            pd_jj_puts(run, code == '\n' ? "\\n" : code == '\t' ? "\\t" : "\\r");
        else
            pd_jj_put_code_escape(run, code);
    }
    pd_jj_put_char(run, quote);
}

static void put_items(pd_jj_run *run, pd_jj_value sequence) {
    bool is_tuple = sequence.kind == PD_JJ_TUPLE;
    pd_jj_puts(run, is_tuple ? "(" : "[");
    for (size_t i = 0; i < sequence.size; i++) {
        if (i) pd_jj_puts(run, ", ");
        pd_jj_put_repr(run, sequence.items[i]);
    }
    pd_jj_puts(run, !is_tuple ? "]" : sequence.size == 1 ? ",)" : ")");
}

static void put_entries(pd_jj_run *run, const pd_jj_dict *dict) {
    pd_jj_puts(run, "{");
    for (size_t i = 0; i < dict->count; i++) {
        if (i) pd_jj_puts(run, ", ");
        pd_jj_put_repr(run, dict->keys[i]);
        pd_jj_puts(run, ": ");
        pd_jj_put_repr(run, dict->values[i]);
    }
    pd_jj_puts(run, "}");
}

static void put_wrapped(pd_jj_run *run, const char *name, const char *open, pd_jj_value inner, const char *close) {
    pd_jj_puts(run, name);
    pd_jj_puts(run, open);
    pd_jj_put_repr(run, inner);
    pd_jj_puts(run, close);
}

void pd_jj_put_repr(pd_jj_run *run, pd_jj_value value) {
    pd_jj_enter(run);
    switch (value.kind) {
    case PD_JJ_UNDEFINED:
    case PD_JJ_NONE: pd_jj_puts(run, pd_jj_type_name(value)); break;
    case PD_JJ_BOOL: pd_jj_puts(run, value.integer ? "True" : "False"); break;
    case PD_JJ_INT: pd_json_int(&(pd_json){.out = &run->out}, value.integer); break;
    case PD_JJ_FLOAT:
        pd_jj_spend(run, 64);
        pd_buf_put_double(&run->out, value.real);
        break;
    case PD_JJ_STRING:
        if (value.is_markup)
            put_wrapped(run, "Markup", "(", pd_jj_marked(value, false), ")");
        else
            put_quoted(run, pd_jj_text(value));
        break;
    case PD_JJ_LIST:
    case PD_JJ_TUPLE: put_items(run, value); break;
    case PD_JJ_RANGE:
        pd_buf_printf(&run->out, "range(%" PRId64 ", %" PRId64, value.bounds[0], value.bounds[1]);
        if (value.bounds[2] != 1) pd_buf_printf(&run->out, ", %" PRId64, value.bounds[2]);
        pd_buf_putc(&run->out, ')');
        break;
    case PD_JJ_KEYS:
    case PD_JJ_VALUES:
    case PD_JJ_ITEMS: put_wrapped(run, pd_jj_type_name(value), "(", pd_jj_to_list(run, value), ")"); break;
    case PD_JJ_DICT: put_entries(run, value.dict); break;
    case PD_JJ_NAMESPACE:
        put_wrapped(run, "<Namespace", " ", (pd_jj_value){.kind = PD_JJ_DICT, .dict = value.dict}, ">");
        break;
    default: pd_buf_printf(&run->out, "<%s>", pd_jj_type_name(value)); /* Python would give an address */
    }
    pd_jj_check_output(run);
    pd_jj_leave(run);
}

void pd_jj_put_str(pd_jj_run *run, pd_jj_value value) {
    if (value.kind == PD_JJ_STRING)
        pd_jj_put(run, pd_jj_text(value));
    else if (value.kind != PD_JJ_UNDEFINED)
        pd_jj_put_repr(run, value);
}

pd_jj_value pd_jj_to_repr(pd_jj_run *run, pd_jj_value value) {
    size_t start = run->out.size;
    pd_jj_put_repr(run, value);
    return pd_jj_take(run, start);
}

pd_jj_value pd_jj_to_string(pd_jj_run *run, pd_jj_value value) {
    if (value.kind == PD_JJ_STRING) return value;
    return value.kind == PD_JJ_UNDEFINED ? pd_jj_scanned_string(pd_str_of("")) : pd_jj_to_repr(run, value);
}

pd_jj_value pd_jj_escape(pd_jj_run *run, pd_jj_value value) {
    static const char *const ENTITIES[256] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['\''] = "&#39;", ['"'] = "&#34;"};
    if (value.is_markup) return value;
    pd_str text = pd_jj_text(pd_jj_to_string(run, value));
    size_t start = run->out.size;
    for (size_t i = 0; i < text.size; i++) {
        const char *entity = ENTITIES[(uint8_t)text.data[i]];
        pd_jj_put(run, entity ? pd_str_of(entity) : (pd_str){text.data + i, 1});
    }
    return pd_jj_marked(pd_jj_take(run, start), true);
}
