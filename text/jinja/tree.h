/* A compiled template. Blocks that produce text (set, filter, call and macro) are expressions here, which leaves few
 * kinds of statement. */
#ifndef PD_TEXT_JINJA_TREE_H
#define PD_TEXT_JINJA_TREE_H

#include "text/jinja/builtins.h"

/* The comments give the fields that each kind uses. */
typedef enum {
    PD_JJ_NODE_CONSTANT,  /* value */
    PD_JJ_NODE_VARIABLE,  /* symbol, and its name in value */
    PD_JJ_NODE_SEQUENCE,  /* list; value.kind tells a list from a tuple */
    PD_JJ_NODE_DICT,      /* list of keys and values in turn */
    PD_JJ_NODE_ATTRIBUTE, /* subject.value */
    PD_JJ_NODE_ITEM,      /* subject[operand] */
    PD_JJ_NODE_SLICE,     /* subject[list of three] */
    PD_JJ_NODE_NOT,       /* subject */
    PD_JJ_NODE_SIGN,      /* op subject */
    PD_JJ_NODE_BINARY,    /* subject op operand */
    PD_JJ_NODE_COMPARE,   /* subject, and a list of PD_JJ_NODE_BINARY without subjects: a < b < c */
    PD_JJ_NODE_AND,       /* subject and operand */
    PD_JJ_NODE_OR,        /* subject or operand */
    PD_JJ_NODE_CHOICE,    /* subject if condition else otherwise */
    PD_JJ_NODE_CALL,      /* subject(list) */
    PD_JJ_NODE_APPLY,     /* a filter or test: builtin (NULL if unknown) named value, applied to subject with list */
    PD_JJ_NODE_CAPTURE,   /* the text that body writes */
    PD_JJ_NODE_MACRO,   /* a list of variables, each with any default in operand; body; special_names; name in value */
    PD_JJ_NODE_KEYWORD, /* as arguments only: value=subject */
    PD_JJ_NODE_SPREAD,  /* *subject */
    PD_JJ_NODE_SPREAD_NAMED, /* **subject */

    PD_JJ_NODE_OUTPUT, /* subject */
    PD_JJ_NODE_SET,    /* target = subject; a target is a variable, a sequence of targets, or a namespace's attribute */
    PD_JJ_NODE_IF,     /* a list of branches, each a PD_JJ_NODE_BRANCH */
    PD_JJ_NODE_BRANCH, /* condition (NULL for else), body */
    PD_JJ_NODE_FOR,    /* for target in subject if condition: body, else otherwise; is_recursive */
    PD_JJ_NODE_WITH,   /* a scope that begins with a list of PD_JJ_NODE_SET; body */
    PD_JJ_NODE_BREAK,
    PD_JJ_NODE_CONTINUE,
} pd_jj_node_kind;

/* Every template numbers these names first. */
enum {
    PD_JJ_SYMBOL_CALLER,
    PD_JJ_SYMBOL_VARARGS,
    PD_JJ_SYMBOL_KWARGS,
    PD_JJ_SYMBOL_LOOP,
    PD_JJ_SYMBOL_MESSAGES,
    PD_JJ_SYMBOL_CONTENT
};

typedef struct pd_jj_node {
    pd_jj_node_kind kind;
    uint32_t line;
    pd_jj_operator op;
    uint32_t symbol;
    uint32_t special_names; /* a bit for each of caller, varargs and kwargs that a macro mentions */
    bool is_recursive;
    pd_jj_value value;
    const pd_jj_builtin *builtin;
    struct pd_jj_node *subject, *operand, *target, *condition, *otherwise, *list, *body;
    struct pd_jj_node *next;  /* in a list or a body */
    struct pd_jj_node *older; /* chains all the nodes of a template */
} pd_jj_node;

struct pd_jinja {
    pd_jj_arena arena; /* holds all the rest */
    pd_str source;
    const pd_jj_node *body, *newest;
    pd_jj_dict *symbols; /* from each variable's name to its position here */
};

void pd_jj_parse(pd_jj_run *run, pd_jinja *jinja);

#endif
