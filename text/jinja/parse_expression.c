/* Expressions, from the loosest binding to the tightest:
 *
 *   if else,  or,  and,  not,  comparisons,  + -,  ~,  * / // %,  **,  filters and tests,  signs,  . [] () */
#include "base/math.h"
#include "text/jinja/parser.h"

static pd_jj_node *parse_items(pd_jj_parser *parser, pd_jj_node_kind kind, const char *closer) {
    pd_jj_node *node = pd_jj_new_node(parser, kind, NULL);
    pd_jj_chain items = {0};
    while (pd_jj_more_items(parser, &items, closer)) {
        pd_jj_chain_add(&items, pd_jj_parse_expression(parser));
        if (kind != PD_JJ_NODE_DICT) continue;
        pd_jj_expect(parser, ":");
        pd_jj_chain_add(&items, pd_jj_parse_expression(parser));
    }
    node->list = items.first;
    node->value = pd_jj_empty(PD_JJ_LIST);
    return node;
}

static bool at_string(const pd_jj_parser *parser) {
    return parser->token.kind == PD_JJ_TOKEN_LITERAL && parser->token.value.kind == PD_JJ_STRING;
}

static pd_jj_node *parse_primary(pd_jj_parser *parser) {
    if (pd_jj_accept(parser, "true") || pd_jj_accept(parser, "True"))
        return pd_jj_new_constant(parser, pd_jj_bool(true));
    if (pd_jj_accept(parser, "false") || pd_jj_accept(parser, "False"))
        return pd_jj_new_constant(parser, pd_jj_bool(false));
    if (pd_jj_accept(parser, "none") || pd_jj_accept(parser, "None")) return pd_jj_new_constant(parser, pd_jj_none());
    if (parser->token.kind == PD_JJ_TOKEN_NAME) return pd_jj_parse_variable(parser);
    if (parser->token.kind == PD_JJ_TOKEN_LITERAL) {
        pd_jj_value value = pd_jj_advance(parser).value;
        while (value.kind == PD_JJ_STRING && at_string(parser))
            value = pd_jj_concat(parser->run, value, pd_jj_advance(parser).value);
        return pd_jj_new_constant(parser, value);
    }
    if (pd_jj_accept(parser, "[")) return parse_items(parser, PD_JJ_NODE_SEQUENCE, "]");
    if (pd_jj_accept(parser, "{")) return parse_items(parser, PD_JJ_NODE_DICT, "}");
    if (!pd_jj_accept(parser, "(")) pd_jj_unexpected(parser, "an expression");
    pd_jj_node *node = pd_jj_at(parser, ")") ? pd_jj_new_constant(parser, pd_jj_empty(PD_JJ_TUPLE))
                                             : pd_jj_parse_tuple(parser, pd_jj_parse_expression);
    pd_jj_expect(parser, ")");
    return node;
}

static pd_jj_node *parse_argument(pd_jj_parser *parser) {
    if (pd_jj_accept(parser, "*")) return pd_jj_new_node(parser, PD_JJ_NODE_SPREAD, pd_jj_parse_expression(parser));
    if (pd_jj_accept(parser, "**"))
        return pd_jj_new_node(parser, PD_JJ_NODE_SPREAD_NAMED, pd_jj_parse_expression(parser));
    if (parser->token.kind != PD_JJ_TOKEN_NAME || !pd_jj_followed_by(parser, "="))
        return pd_jj_parse_expression(parser);
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_KEYWORD, NULL);
    node->value = pd_jj_parse_name(parser);
    pd_jj_expect(parser, "=");
    node->subject = pd_jj_parse_expression(parser);
    return node;
}

/* After the opening bracket. */
static pd_jj_node *parse_arguments(pd_jj_parser *parser) {
    pd_jj_chain arguments = {0};
    while (pd_jj_more_items(parser, &arguments, ")")) pd_jj_chain_add(&arguments, parse_argument(parser));
    return arguments.first;
}

static pd_jj_node *parse_call(pd_jj_parser *parser, pd_jj_node *callee) {
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_CALL, callee);
    node->list = parse_arguments(parser);
    return node;
}

static pd_jj_node *parse_bound(pd_jj_parser *parser) {
    return pd_jj_at(parser, ":") || pd_jj_at(parser, "]") ? pd_jj_new_constant(parser, pd_jj_none())
                                                          : pd_jj_parse_expression(parser);
}

static pd_jj_node *parse_subscript(pd_jj_parser *parser, pd_jj_node *subject) {
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_ITEM, subject);
    pd_jj_node *first = pd_jj_at(parser, ":") ? parse_bound(parser) : pd_jj_parse_tuple(parser, pd_jj_parse_expression);
    if (pd_jj_accept(parser, ":")) {
        node->kind = PD_JJ_NODE_SLICE;
        node->list = first;
        first->next = parse_bound(parser);
        first->next->next = pd_jj_accept(parser, ":") ? parse_bound(parser) : pd_jj_new_constant(parser, pd_jj_none());
    } else {
        node->operand = first;
    }
    pd_jj_expect(parser, "]");
    return node;
}

static pd_jj_node *parse_attribute(pd_jj_parser *parser, pd_jj_node *subject) {
    bool is_index = parser->token.kind == PD_JJ_TOKEN_LITERAL && parser->token.value.kind == PD_JJ_INT;
    pd_jj_node *node = pd_jj_new_node(parser, is_index ? PD_JJ_NODE_ITEM : PD_JJ_NODE_ATTRIBUTE, subject);
    if (is_index)
        node->operand = pd_jj_new_constant(parser, pd_jj_advance(parser).value);
    else
        node->value = pd_jj_parse_name(parser);
    return node;
}

static pd_jj_node *parse_postfix(pd_jj_parser *parser) {
    for (pd_jj_node *node = parse_primary(parser);;) {
        if (pd_jj_accept(parser, "."))
            node = parse_attribute(parser, node);
        else if (pd_jj_accept(parser, "["))
            node = parse_subscript(parser, node);
        else if (pd_jj_accept(parser, "("))
            node = parse_call(parser, node);
        else
            return node;
    }
}

static pd_jj_node *parse_application(pd_jj_parser *parser, pd_jj_node *subject,
                                     const pd_jj_builtin *(*find)(pd_str name)) {
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_APPLY, subject);
    node->value = pd_jj_parse_name(parser);
    node->builtin = find(pd_jj_text(node->value));
    if (!node->builtin && !parser->unknown) parser->unknown = node;
    return node;
}

pd_jj_node *pd_jj_parse_filter(pd_jj_parser *parser, pd_jj_node *subject) {
    pd_jj_node *node = parse_application(parser, subject, pd_jj_find_filter);
    if (pd_jj_accept(parser, "(")) node->list = parse_arguments(parser);
    return node;
}

/* A test may take one argument without brackets: `x is divisibleby 3`. */
static bool at_bare_argument(const pd_jj_parser *parser) {
    if (parser->token.kind == PD_JJ_TOKEN_NAME)
        return !pd_jj_at(parser, "else") && !pd_jj_at(parser, "or") && !pd_jj_at(parser, "and");
    return parser->token.kind == PD_JJ_TOKEN_LITERAL || pd_jj_at(parser, "[") || pd_jj_at(parser, "{");
}

static pd_jj_node *parse_test(pd_jj_parser *parser, pd_jj_node *subject) {
    bool is_negated = pd_jj_accept(parser, "not");
    pd_jj_node *node = parse_application(parser, subject, pd_jj_find_test);
    if (pd_jj_accept(parser, "("))
        node->list = parse_arguments(parser);
    else if (at_bare_argument(parser))
        node->list = parse_postfix(parser);
    return is_negated ? pd_jj_new_node(parser, PD_JJ_NODE_NOT, node) : node;
}

static pd_jj_node *parse_nested(pd_jj_parser *parser, pd_jj_parse_function *parse) {
    /* A level of brackets passes through a dozen functions, so it counts for more than one. */
    enum { WEIGHT = 8 };
    for (int i = 0; i < WEIGHT; i++) pd_jj_enter(parser->run);
    pd_jj_node *node = parse(parser);
    for (int i = 0; i < WEIGHT; i++) pd_jj_leave(parser->run);
    return node;
}

static bool accept_operator(pd_jj_parser *parser, pd_jj_operator first, pd_jj_operator last, pd_jj_operator *op) {
    for (*op = first; *op <= last; ++*op)
        if (pd_jj_accept(parser, pd_jj_operator_spelling(*op))) return true;
    return false;
}

static pd_jj_node *parse_signed(pd_jj_parser *parser) {
    pd_jj_operator op;
    if (!accept_operator(parser, PD_JJ_ADD, PD_JJ_SUBTRACT, &op)) return parse_postfix(parser);
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_SIGN, parse_nested(parser, parse_signed));
    node->op = op;
    return node;
}

static pd_jj_node *parse_filtered(pd_jj_parser *parser) {
    for (pd_jj_node *node = parse_signed(parser);;) {
        if (pd_jj_accept(parser, "|"))
            node = pd_jj_parse_filter(parser, node);
        else if (pd_jj_accept(parser, "is"))
            node = parse_test(parser, node);
        else if (pd_jj_accept(parser, "("))
            node = parse_call(parser, node);
        else
            return node;
    }
}

/* All of these group to the left, even ** as Jinja has it. */
static pd_jj_node *parse_arithmetic(pd_jj_parser *parser, size_t level) {
    static const pd_jj_operator LEVELS[][2] = {{PD_JJ_ADD, PD_JJ_SUBTRACT},
                                               {PD_JJ_JOIN, PD_JJ_JOIN},
                                               {PD_JJ_MULTIPLY, PD_JJ_MODULO},
                                               {PD_JJ_POWER, PD_JJ_POWER}};
    if (level == PD_COUNT(LEVELS)) return parse_filtered(parser);
    pd_jj_node *node = parse_arithmetic(parser, level + 1);
    for (pd_jj_operator op; accept_operator(parser, LEVELS[level][0], LEVELS[level][1], &op);) {
        node = pd_jj_new_node(parser, PD_JJ_NODE_BINARY, node);
        node->op = op;
        node->operand = parse_arithmetic(parser, level + 1);
    }
    return node;
}

static bool accept_comparison(pd_jj_parser *parser, pd_jj_operator *op) {
    if (!pd_jj_at(parser, "not") || !pd_jj_followed_by(parser, "in"))
        return accept_operator(parser, PD_JJ_EQUAL, PD_JJ_IN, op);
    pd_jj_advance(parser);
    pd_jj_advance(parser);
    *op = PD_JJ_NOT_IN;
    return true;
}

static pd_jj_node *parse_comparison(pd_jj_parser *parser) {
    pd_jj_node *first = parse_arithmetic(parser, 0);
    pd_jj_chain links = {0};
    for (pd_jj_operator op; accept_comparison(parser, &op);) {
        pd_jj_chain_add(&links, pd_jj_new_node(parser, PD_JJ_NODE_BINARY, NULL));
        links.last->op = op;
        links.last->operand = parse_arithmetic(parser, 0);
    }
    if (!links.first) return first;
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_COMPARE, first);
    node->list = links.first;
    return node;
}

static pd_jj_node *parse_not(pd_jj_parser *parser) {
    return pd_jj_accept(parser, "not") ? pd_jj_new_node(parser, PD_JJ_NODE_NOT, parse_nested(parser, parse_not))
                                       : parse_comparison(parser);
}

static pd_jj_node *parse_logic(pd_jj_parser *parser, const char *word, pd_jj_node_kind kind,
                               pd_jj_parse_function *parse_side) {
    pd_jj_node *node = parse_side(parser);
    while (pd_jj_accept(parser, word)) {
        node = pd_jj_new_node(parser, kind, node);
        node->operand = parse_side(parser);
    }
    return node;
}

static pd_jj_node *parse_and(pd_jj_parser *parser) { return parse_logic(parser, "and", PD_JJ_NODE_AND, parse_not); }
pd_jj_node *pd_jj_parse_or(pd_jj_parser *parser) { return parse_logic(parser, "or", PD_JJ_NODE_OR, parse_and); }

static pd_jj_node *parse_choice(pd_jj_parser *parser) {
    const pd_jj_node *unknown = parser->unknown;
    pd_jj_node *node = pd_jj_parse_or(parser);
    while (pd_jj_accept(parser, "if")) {
        node = pd_jj_new_node(parser, PD_JJ_NODE_CHOICE, node);
        node->condition = pd_jj_parse_or(parser);
        if (pd_jj_accept(parser, "else")) node->otherwise = pd_jj_parse_expression(parser);
        parser->unknown = unknown;
    }
    return node;
}

pd_jj_node *pd_jj_parse_expression(pd_jj_parser *parser) { return parse_nested(parser, parse_choice); }

static bool at_tuple_end(const pd_jj_parser *parser) {
    return parser->token.kind == PD_JJ_TOKEN_OUTPUT_END || parser->token.kind == PD_JJ_TOKEN_TAG_END ||
           pd_jj_at(parser, ")") || pd_jj_at(parser, "in");
}

pd_jj_node *pd_jj_parse_tuple(pd_jj_parser *parser, pd_jj_parse_function *parse_item) {
    pd_jj_chain items = {0};
    pd_jj_chain_add(&items, parse_item(parser));
    if (!pd_jj_at(parser, ",")) return items.first;
    while (pd_jj_accept(parser, ",") && !at_tuple_end(parser)) pd_jj_chain_add(&items, parse_item(parser));
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_SEQUENCE, NULL);
    node->value = pd_jj_empty(PD_JJ_TUPLE);
    node->list = items.first;
    return node;
}
