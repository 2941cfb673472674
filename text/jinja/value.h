/* Python's values, as far as templates see them. They are passed by value and never change; only a namespace, a loop
 * and a generator have state. Strings are valid UTF-8. Integers have 64 bits, and overflow is an error. */
#ifndef PD_TEXT_JINJA_VALUE_H
#define PD_TEXT_JINJA_VALUE_H

#include "text/jinja/run.h"

typedef enum {
    PD_JJ_ABSENT, /* an optional argument that was not given; templates never see it */
    PD_JJ_UNDEFINED,
    PD_JJ_NONE,
    PD_JJ_BOOL,
    PD_JJ_INT,
    PD_JJ_FLOAT,
    PD_JJ_STRING,
    PD_JJ_LIST, /* this and the next five have `items` */
    PD_JJ_TUPLE,
    PD_JJ_RANGE,
    PD_JJ_KEYS,
    PD_JJ_VALUES,
    PD_JJ_ITEMS,
    PD_JJ_GENERATOR, /* computed at once but, as in Python, always true, without a length, and used up by reading */
    PD_JJ_DICT,
    PD_JJ_NAMESPACE,
    PD_JJ_LOOP,
    PD_JJ_MACRO,
    PD_JJ_FUNCTION,
} pd_jj_kind;

typedef struct pd_jj_dict pd_jj_dict;

typedef struct pd_jj_value {
    pd_jj_kind kind : 8;
    bool is_markup : 1;  /* a string marked safe: adding plain text to it escapes that text */
    bool is_ascii : 1;   /* a string in which bytes are known to be characters */
    bool is_lasting : 1; /* part of the template or its input, which no rewind frees */
    bool is_group : 1;   /* a tuple from groupby, whose items have names */
    uint32_t size;       /* bytes of `text`, or the number of `items` */
    union {
        int64_t integer; /* also a bool */
        double real;
        const char *text; /* a string, or the name that was undefined */
        const struct pd_jj_value *items;
        struct pd_jj_value *remaining; /* a generator's unread items, as a list */
        pd_jj_dict *dict;              /* also a namespace */
        struct pd_jj_loop *loop;
        const struct pd_jj_macro *macro;
        const struct pd_jj_function *function;
    };
    union {
        struct pd_jj_room *room; /* a string or list: the space around it, if any (see concat.c) */
        const int64_t *bounds;   /* a range: start, stop and step */
        const char *complaint;   /* undefined: what follows the name in an error */
    };
} pd_jj_value;

static inline pd_jj_value pd_jj_none(void) { return (pd_jj_value){.kind = PD_JJ_NONE}; }
static inline pd_jj_value pd_jj_bool(bool truth) { return (pd_jj_value){.kind = PD_JJ_BOOL, .integer = truth}; }
static inline pd_jj_value pd_jj_int(int64_t integer) { return (pd_jj_value){.kind = PD_JJ_INT, .integer = integer}; }
static inline pd_jj_value pd_jj_float(double real) { return (pd_jj_value){.kind = PD_JJ_FLOAT, .real = real}; }
/* These borrow their text or items. */
static inline pd_jj_value pd_jj_string(pd_str text) {
    return (pd_jj_value){.kind = PD_JJ_STRING, .text = text.data, .size = (uint32_t)text.size};
}
static inline pd_jj_value pd_jj_cstring(const char *text) { return pd_jj_string(pd_str_of(text)); }
static inline pd_jj_value pd_jj_undefined(pd_str name, const char *complaint) {
    return (pd_jj_value){
        .kind = PD_JJ_UNDEFINED, .text = name.data, .size = (uint32_t)name.size, .complaint = complaint};
}
static inline pd_jj_value pd_jj_sequence(pd_jj_kind kind, const pd_jj_value *items, size_t count) {
    return (pd_jj_value){.kind = kind, .items = items, .size = (uint32_t)count};
}
pd_jj_value pd_jj_empty(pd_jj_kind kind);
pd_jj_value pd_jj_pair(pd_jj_run *run, pd_jj_value first, pd_jj_value second);
pd_jj_value pd_jj_generator(pd_jj_run *run, pd_jj_value list);
/* A string that knows whether it is ASCII. */
pd_jj_value pd_jj_scanned_string(pd_str text);
/* Moves the output written since `start` into a string. */
pd_jj_value pd_jj_take(pd_jj_run *run, size_t start);
/* Bytes of a string or items of a sequence, without a copy. */
pd_jj_value pd_jj_part(pd_jj_value whole, size_t start, size_t end);
static inline pd_jj_value pd_jj_marked(pd_jj_value string, bool is_markup) {
    string.is_markup = is_markup;
    return string;
}

static inline pd_str pd_jj_text(pd_jj_value string) { return (pd_str){string.text, string.size}; }
static inline bool pd_jj_is_integer(pd_jj_value value) { return value.kind == PD_JJ_INT || value.kind == PD_JJ_BOOL; }
static inline bool pd_jj_is_number(pd_jj_value value) { return pd_jj_is_integer(value) || value.kind == PD_JJ_FLOAT; }
static inline bool pd_jj_has_items(pd_jj_value value) { return value.kind >= PD_JJ_LIST && value.kind <= PD_JJ_ITEMS; }
static inline bool pd_jj_is_indexed(pd_jj_value value) {
    return value.kind >= PD_JJ_STRING && value.kind <= PD_JJ_RANGE;
}
/* Neither left out nor none. */
static inline bool pd_jj_is_given(pd_jj_value value) { return value.kind != PD_JJ_ABSENT && value.kind != PD_JJ_NONE; }
static inline pd_jj_value pd_jj_or(pd_jj_value value, pd_jj_value fallback) {
    return pd_jj_is_given(value) ? value : fallback;
}
bool pd_jj_is_iterable(pd_jj_value value);
bool pd_jj_is_true(pd_jj_value value);
const char *pd_jj_type_name(pd_jj_value value);

/* These fail on a value of another type. */
void pd_jj_need_defined(pd_jj_run *run, pd_jj_value value);
_Noreturn void pd_jj_fail_type(pd_jj_run *run, pd_jj_value value, const char *wanted);
int64_t pd_jj_need_int(pd_jj_run *run, pd_jj_value value);
double pd_jj_need_real(pd_jj_run *run, pd_jj_value value);
pd_str pd_jj_need_text(pd_jj_run *run, pd_jj_value value);
pd_jj_dict *pd_jj_need_dict(pd_jj_run *run, pd_jj_value value);
size_t pd_jj_length(pd_jj_run *run, pd_jj_value value);
/* Python's list(value). */
pd_jj_value pd_jj_to_list(pd_jj_run *run, pd_jj_value value);

/* compare.c */
typedef enum { PD_JJ_BELOW = -1, PD_JJ_SAME, PD_JJ_ABOVE, PD_JJ_UNORDERED } pd_jj_ordering;
bool pd_jj_equal(pd_jj_run *run, pd_jj_value a, pd_jj_value b);
bool pd_jj_same_text(pd_jj_value a, pd_jj_value b);
pd_jj_ordering pd_jj_order(pd_jj_run *run, pd_jj_value a, pd_jj_value b);
/* Stable. `keys` has one key for each item of the list. */
pd_jj_value pd_jj_sort(pd_jj_run *run, pd_jj_value list, const pd_jj_value *keys, bool reverse);

/* concat.c. Joins two strings, lists or tuples; growing one piece by piece, at either end, takes linear time. */
pd_jj_value pd_jj_concat(pd_jj_run *run, pd_jj_value a, pd_jj_value b);
void pd_jj_push(pd_jj_run *run, pd_jj_value *list, pd_jj_value item);

/* dict.c. Keeps the order of insertion. */
struct pd_jj_dict {
    pd_jj_value *keys, *values;
    uint32_t count, capacity;
    uint32_t *slots; /* a hash table of positions plus one, or NULL while the dict is small */
};

pd_jj_value pd_jj_new_dict(pd_jj_run *run, size_t capacity);
bool pd_jj_is_hashable(pd_jj_run *run, pd_jj_value key);
/* NULL if there is no such key. */
pd_jj_value *pd_jj_dict_find(pd_jj_run *run, const pd_jj_dict *dict, pd_jj_value key);
/* For a dict that is still being built. */
void pd_jj_dict_put(pd_jj_run *run, pd_jj_dict *dict, pd_jj_value key, pd_jj_value value);
void pd_jj_namespace_put(pd_jj_run *run, pd_jj_dict *dict, pd_jj_value key, pd_jj_value value);
/* A list of (key, value) tuples. */
pd_jj_value pd_jj_dict_pairs(pd_jj_run *run, const pd_jj_dict *dict);

/* print.c: Python's str and repr, and MarkupSafe's escape. */
void pd_jj_put_str(pd_jj_run *run, pd_jj_value value);
void pd_jj_put_repr(pd_jj_run *run, pd_jj_value value);
pd_jj_value pd_jj_to_string(pd_jj_run *run, pd_jj_value value);
pd_jj_value pd_jj_to_repr(pd_jj_run *run, pd_jj_value value);
pd_jj_value pd_jj_escape(pd_jj_run *run, pd_jj_value value);
/* \xe9, \u20ac or \U0001f600. */
void pd_jj_put_code_escape(pd_jj_run *run, uint32_t code);

/* json.c. Strings stay borrowed from `json`. */
pd_jj_value pd_jj_from_json(pd_jj_run *run, const json_t *json);

#endif
