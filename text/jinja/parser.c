#include "text/jinja/parser.h"

void pd_jj_chain_add(pd_jj_chain *chain, pd_jj_node *node) {
    *(chain->last ? &chain->last->next : &chain->first) = node;
    chain->last = node;
}

pd_jj_node *pd_jj_new_node(pd_jj_parser *parser, pd_jj_node_kind kind, pd_jj_node *subject) {
    parser->newest = PD_JJ_NEW(parser->run, pd_jj_node, .kind = kind, .line = parser->token.line, .subject = subject,
                               .older = parser->newest);
    return parser->newest;
}

pd_jj_node *pd_jj_new_constant(pd_jj_parser *parser, pd_jj_value value) {
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_CONSTANT, NULL);
    node->value = value;
    node->value.is_lasting = true;
    node->value.room = NULL; /* threads share the constant, so it must never grow in place */
    return node;
}

pd_jj_token pd_jj_advance(pd_jj_parser *parser) {
    pd_jj_token token = parser->token;
    parser->token = pd_jj_lex(parser->run, &parser->lexer);
    return token;
}

static bool is_spelled(pd_jj_token token, const char *text) {
    return (token.kind == PD_JJ_TOKEN_NAME || token.kind == PD_JJ_TOKEN_PUNCTUATION) && pd_str_is(token.text, text);
}

bool pd_jj_at(const pd_jj_parser *parser, const char *text) { return is_spelled(parser->token, text); }

bool pd_jj_followed_by(const pd_jj_parser *parser, const char *text) {
    pd_jj_lexer scout = parser->lexer;
    return is_spelled(pd_jj_lex(parser->run, &scout), text);
}

bool pd_jj_accept(pd_jj_parser *parser, const char *text) {
    if (!pd_jj_at(parser, text)) return false;
    pd_jj_advance(parser);
    return true;
}

void pd_jj_unexpected(pd_jj_parser *parser, const char *wanted) {
    parser->run->line = parser->token.line;
    if (parser->token.kind == PD_JJ_TOKEN_END) pd_jj_fail(parser->run, "expected %s, but the template ends", wanted);
    pd_jj_fail(parser->run, "expected %s, got '%.*s'", wanted, PD_JJ_BRIEF(parser->token.text));
}

void pd_jj_expect(pd_jj_parser *parser, const char *text) {
    if (!pd_jj_accept(parser, text)) pd_jj_unexpected(parser, text);
}

void pd_jj_expect_kind(pd_jj_parser *parser, pd_jj_token_kind kind, const char *wanted) {
    if (parser->token.kind != kind) pd_jj_unexpected(parser, wanted);
    pd_jj_advance(parser);
}

bool pd_jj_more_items(pd_jj_parser *parser, const pd_jj_chain *items, const char *closer) {
    if (items->first && !pd_jj_accept(parser, ",") && !pd_jj_at(parser, closer)) pd_jj_unexpected(parser, closer);
    return !pd_jj_accept(parser, closer);
}

pd_jj_value pd_jj_parse_name(pd_jj_parser *parser) {
    pd_str name = parser->token.text;
    pd_jj_expect_kind(parser, PD_JJ_TOKEN_NAME, "a name");
    return pd_jj_string(name);
}

pd_jj_node *pd_jj_parse_variable(pd_jj_parser *parser) {
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_VARIABLE, NULL);
    node->value = pd_jj_parse_name(parser);
    const pd_jj_value *known = pd_jj_dict_find(parser->run, parser->symbols, node->value);
    node->symbol = known ? (uint32_t)known->integer : parser->symbols->count;
    if (!known) pd_jj_dict_put(parser->run, parser->symbols, node->value, pd_jj_int(node->symbol));
    if (node->symbol <= PD_JJ_SYMBOL_KWARGS) parser->special_names |= 1U << node->symbol;
    return node;
}
