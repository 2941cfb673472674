/* Filters, tests, methods and global functions. Each is a row in a table that ends with a row of zeros. */
#ifndef PD_TEXT_JINJA_BUILTINS_H
#define PD_TEXT_JINJA_BUILTINS_H

#include "text/jinja/operators.h"

typedef struct {
    pd_jj_value list;
    pd_jj_dict *named; /* NULL if there are none */
} pd_jj_arguments;

enum { PD_JJ_MAX_PARAMETERS = 4 };

typedef struct {
    pd_jj_value arg[PD_JJ_MAX_PARAMETERS]; /* in the order of the parameters; PD_JJ_ABSENT if left out */
    pd_jj_arguments rest;                  /* what "*" takes */
    int variant;
} pd_jj_call;

typedef struct {
    const char *name;
    /* `self` is the value that is filtered or tested, or whose method this is. NULL for a method that would change it.
     */
    pd_jj_value (*function)(pd_jj_run *run, pd_jj_value self, const pd_jj_call *call);
    const char *parameters; /* as in "old new count?". A last "*" takes all the other arguments. */
    int variant;            /* tells apart the rows that share a function */
} pd_jj_builtin;

/* Declares a builtin's function. Few of them need all three parameters. */
#define PD_JJ_MAYBE_UNUSED __attribute__((unused))
#define PD_JJ_BUILTIN(name)                                                                  \
    pd_jj_value name(pd_jj_run *run PD_JJ_MAYBE_UNUSED, pd_jj_value self PD_JJ_MAYBE_UNUSED, \
                     const pd_jj_call *call PD_JJ_MAYBE_UNUSED)

typedef struct pd_jj_function {
    const pd_jj_builtin *builtin;
    pd_jj_value self;
} pd_jj_function;

extern const pd_jj_builtin pd_jj_text_filters[], pd_jj_number_filters[], pd_jj_sequence_filters[], pd_jj_tests[];
extern const pd_jj_builtin pd_jj_string_methods[], pd_jj_list_methods[], pd_jj_tuple_methods[], pd_jj_dict_methods[];
extern const pd_jj_builtin pd_jj_global_functions[];

/* NULL if there is none. */
const pd_jj_builtin *pd_jj_find_builtin(const pd_jj_builtin *table, pd_str name);
const pd_jj_builtin *pd_jj_find_filter(pd_str name);
const pd_jj_builtin *pd_jj_find_test(pd_str name);
const pd_jj_builtin *pd_jj_find_method(pd_jj_kind kind, pd_str name);
_Noreturn void pd_jj_fail_unknown(pd_jj_run *run, pd_str name);

pd_jj_value pd_jj_bind(pd_jj_run *run, const pd_jj_builtin *builtin, pd_jj_value self);
pd_jj_value pd_jj_call_builtin(pd_jj_run *run, const pd_jj_builtin *builtin, pd_jj_value self,
                               pd_jj_arguments arguments);
/* Calls a method that is known to exist, with arguments that are known to fit. */
pd_jj_value pd_jj_call_method(pd_jj_run *run, pd_jj_value self, const char *name, pd_jj_call call);
const pd_jj_value *pd_jj_find_named(pd_jj_run *run, pd_jj_arguments arguments, pd_jj_value name);

/* A string as it is, or a number of spaces. */
pd_str pd_jj_indentation(pd_jj_run *run, pd_jj_value width);
/* Writes `text` filled up to `width` characters. `align` is '<', '>' or '^'. */
void pd_jj_put_aligned(pd_jj_run *run, pd_jj_value text, int64_t width, char align, pd_str fill);

/* The rows that live in a file of their own subject. */
PD_JJ_BUILTIN(pd_jj_filter_tojson);
PD_JJ_BUILTIN(pd_jj_method_format);
enum { PD_JJ_FROM_LEFT = 1, PD_JJ_FROM_RIGHT = 2 };
PD_JJ_BUILTIN(pd_jj_method_strip);
PD_JJ_BUILTIN(pd_jj_method_split);
PD_JJ_BUILTIN(pd_jj_method_splitlines);
PD_JJ_BUILTIN(pd_jj_method_partition);

#endif
