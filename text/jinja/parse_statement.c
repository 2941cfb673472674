/* Tags. Each tag's parser starts after its name and stops before its last "%}". */
#include "base/math.h"
#include "text/jinja/parser.h"

static pd_jj_node *parse_statements(pd_jj_parser *parser);

/* Reads the "%}" of an opening tag and the statements after it, up to the name of a tag that closes a block. */
static pd_jj_node *parse_body(pd_jj_parser *parser) {
    pd_jj_accept(parser, ":");
    pd_jj_expect_kind(parser, PD_JJ_TOKEN_TAG_END, "%}");
    return parse_statements(parser);
}

/* A body that is used as a value, so that break and continue cannot leave it. */
static pd_jj_node *parse_enclosed_body(pd_jj_parser *parser, const char *end_tag) {
    bool in_loop = parser->in_loop;
    parser->in_loop = false;
    pd_jj_node *body = parse_body(parser);
    pd_jj_expect(parser, end_tag);
    parser->in_loop = in_loop;
    return body;
}

static pd_jj_node *parse_target(pd_jj_parser *parser) {
    if (!pd_jj_accept(parser, "(")) return pd_jj_parse_variable(parser);
    pd_jj_enter(parser->run);
    pd_jj_node *node = pd_jj_parse_tuple(parser, parse_target);
    pd_jj_leave(parser->run);
    pd_jj_expect(parser, ")");
    return node;
}

static pd_jj_node *parse_set_target(pd_jj_parser *parser) {
    pd_jj_node *node = parse_target(parser);
    if (node->kind != PD_JJ_NODE_VARIABLE || !pd_jj_accept(parser, ".")) return node;
    node = pd_jj_new_node(parser, PD_JJ_NODE_ATTRIBUTE, node);
    node->value = pd_jj_parse_name(parser);
    return node;
}

static pd_jj_node *parse_if(pd_jj_parser *parser) {
    const pd_jj_node *unknown = parser->unknown;
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_IF, NULL);
    pd_jj_chain branches = {0};
    bool is_else = false;
    do {
        pd_jj_chain_add(&branches, pd_jj_new_node(parser, PD_JJ_NODE_BRANCH, NULL));
        if (!is_else) branches.last->condition = pd_jj_parse_tuple(parser, pd_jj_parse_or);
        branches.last->body = parse_body(parser);
    } while (!is_else && (pd_jj_accept(parser, "elif") || (is_else = pd_jj_accept(parser, "else"))));
    pd_jj_expect(parser, "endif");
    node->list = branches.first;
    parser->unknown = unknown;
    return node;
}

static pd_jj_node *parse_for(pd_jj_parser *parser) {
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_FOR, NULL);
    node->target = pd_jj_parse_tuple(parser, parse_target);
    pd_jj_expect(parser, "in");
    node->subject = pd_jj_parse_tuple(parser, pd_jj_parse_or);
    if (pd_jj_accept(parser, "if")) node->condition = pd_jj_parse_expression(parser);
    node->is_recursive = pd_jj_accept(parser, "recursive");
    bool in_loop = parser->in_loop;
    parser->in_loop = true;
    node->body = parse_body(parser);
    parser->in_loop = in_loop;
    if (pd_jj_accept(parser, "else")) node->otherwise = parse_body(parser);
    pd_jj_expect(parser, "endfor");
    return node;
}

static pd_jj_node *parse_filtered_block(pd_jj_parser *parser, bool begins_with_filter, const char *end_tag) {
    pd_jj_node *capture = pd_jj_new_node(parser, PD_JJ_NODE_CAPTURE, NULL);
    pd_jj_node *node = begins_with_filter ? pd_jj_parse_filter(parser, capture) : capture;
    while (pd_jj_accept(parser, "|")) node = pd_jj_parse_filter(parser, node);
    capture->body = parse_enclosed_body(parser, end_tag);
    return node;
}

static pd_jj_node *parse_set(pd_jj_parser *parser) {
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_SET, NULL);
    node->target = pd_jj_parse_tuple(parser, parse_set_target);
    node->subject = pd_jj_accept(parser, "=") ? pd_jj_parse_tuple(parser, pd_jj_parse_expression)
                                              : parse_filtered_block(parser, false, "endset");
    return node;
}

static pd_jj_node *parse_filter_block(pd_jj_parser *parser) {
    return pd_jj_new_node(parser, PD_JJ_NODE_OUTPUT, parse_filtered_block(parser, true, "endfilter"));
}

/* After the opening bracket. */
static pd_jj_node *parse_parameters(pd_jj_parser *parser) {
    pd_jj_chain parameters = {0};
    while (pd_jj_more_items(parser, &parameters, ")")) {
        pd_jj_chain_add(&parameters, pd_jj_parse_variable(parser));
        if (pd_jj_accept(parser, "=")) parameters.last->operand = pd_jj_parse_expression(parser);
    }
    return parameters.first;
}

static pd_jj_node *parse_macro_body(pd_jj_parser *parser, pd_jj_value name, pd_jj_node *parameters,
                                    const char *end_tag) {
    pd_jj_node *macro = pd_jj_new_node(parser, PD_JJ_NODE_MACRO, NULL);
    macro->value = name;
    macro->list = parameters;
    uint32_t outer_names = parser->special_names;
    parser->special_names = 0;
    macro->body = parse_enclosed_body(parser, end_tag);
    macro->special_names = parser->special_names;
    parser->special_names |= outer_names;
    for (const pd_jj_node *parameter = parameters; parameter; parameter = parameter->next)
        if (parameter->symbol <= PD_JJ_SYMBOL_KWARGS) macro->special_names &= ~(1U << parameter->symbol);
    return macro;
}

static pd_jj_node *parse_macro(pd_jj_parser *parser) {
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_SET, NULL);
    node->target = pd_jj_parse_variable(parser);
    pd_jj_expect(parser, "(");
    node->subject = parse_macro_body(parser, node->target->value, parse_parameters(parser), "endmacro");
    return node;
}

/* The block becomes one more argument of the call: a macro named caller. */
static pd_jj_node *parse_call_block(pd_jj_parser *parser) {
    pd_jj_node *parameters = pd_jj_accept(parser, "(") ? parse_parameters(parser) : NULL;
    pd_jj_node *call = pd_jj_parse_expression(parser);
    if (call->kind != PD_JJ_NODE_CALL) pd_jj_fail(parser->run, "the call tag needs a call");
    pd_jj_value name = pd_jj_cstring("caller");
    pd_jj_node *argument =
        pd_jj_new_node(parser, PD_JJ_NODE_KEYWORD, parse_macro_body(parser, name, parameters, "endcall"));
    argument->value = name;
    argument->next = call->list;
    call->list = argument;
    return pd_jj_new_node(parser, PD_JJ_NODE_OUTPUT, call);
}

static pd_jj_node *parse_with(pd_jj_parser *parser) {
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_WITH, NULL);
    pd_jj_chain assignments = {0};
    while (parser->token.kind != PD_JJ_TOKEN_TAG_END) {
        if (assignments.first) pd_jj_expect(parser, ",");
        pd_jj_chain_add(&assignments, pd_jj_new_node(parser, PD_JJ_NODE_SET, NULL));
        assignments.last->target = pd_jj_parse_tuple(parser, parse_target);
        pd_jj_expect(parser, "=");
        assignments.last->subject = pd_jj_parse_expression(parser);
    }
    node->list = assignments.first;
    node->body = parse_body(parser);
    pd_jj_expect(parser, "endwith");
    return node;
}

/* Marks the assistant's text for training. In a prompt it is only a scope. */
static pd_jj_node *parse_generation(pd_jj_parser *parser) {
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_WITH, NULL);
    node->body = parse_enclosed_body(parser, "endgeneration");
    return node;
}

static pd_jj_node *parse_print(pd_jj_parser *parser) {
    return pd_jj_new_node(parser, PD_JJ_NODE_OUTPUT, pd_jj_parse_expression(parser));
}

static pd_jj_node *parse_jump(pd_jj_parser *parser, pd_jj_node_kind kind) {
    if (!parser->in_loop) pd_jj_fail(parser->run, "break and continue belong in a loop");
    return pd_jj_new_node(parser, kind, NULL);
}

static pd_jj_node *parse_break(pd_jj_parser *parser) { return parse_jump(parser, PD_JJ_NODE_BREAK); }
static pd_jj_node *parse_continue(pd_jj_parser *parser) { return parse_jump(parser, PD_JJ_NODE_CONTINUE); }

/* NULL for a tag that begins nothing, and so must end something. */
static pd_jj_node *parse_tag(pd_jj_parser *parser) {
    static const struct {
        const char *name;
        pd_jj_parse_function *parse;
    } TAGS[] = {
        {"if", parse_if},
        {"for", parse_for},
        {"set", parse_set},
        {"macro", parse_macro},
        {"call", parse_call_block},
        {"filter", parse_filter_block},
        {"with", parse_with},
        {"generation", parse_generation},
        {"print", parse_print},
        {"break", parse_break},
        {"continue", parse_continue},
    };
    for (size_t i = 0; i < PD_COUNT(TAGS); i++) {
        if (!pd_jj_accept(parser, TAGS[i].name)) continue;
        pd_jj_node *node = TAGS[i].parse(parser);
        pd_jj_expect_kind(parser, PD_JJ_TOKEN_TAG_END, "%}");
        return node;
    }
    pd_str name = parser->token.text;
    if (pd_jj_at(parser, "else") || pd_jj_at(parser, "elif") ||
        pd_str_is((pd_str){name.data, PD_MIN(name.size, 3)}, "end"))
        return NULL;
    if (parser->token.kind != PD_JJ_TOKEN_NAME) pd_jj_unexpected(parser, "the name of a tag");
    pd_jj_fail(parser->run, "the tag '%.*s' is not supported", PD_JJ_BRIEF(name));
}

static pd_jj_node *parse_statement(pd_jj_parser *parser) {
    if (parser->token.kind == PD_JJ_TOKEN_END) return NULL;
    pd_jj_token token = pd_jj_advance(parser);
    if (token.kind == PD_JJ_TOKEN_TAG_BEGIN) return parse_tag(parser);
    if (token.kind == PD_JJ_TOKEN_TEXT)
        return pd_jj_new_node(parser, PD_JJ_NODE_OUTPUT, pd_jj_new_constant(parser, pd_jj_string(token.text)));
    pd_jj_node *node = pd_jj_new_node(parser, PD_JJ_NODE_OUTPUT, pd_jj_parse_tuple(parser, pd_jj_parse_expression));
    pd_jj_expect_kind(parser, PD_JJ_TOKEN_OUTPUT_END, "}}");
    return node;
}

static pd_jj_node *parse_statements(pd_jj_parser *parser) {
    pd_jj_enter(parser->run);
    pd_jj_chain body = {0};
    for (pd_jj_node *node; (node = parse_statement(parser));) pd_jj_chain_add(&body, node);
    pd_jj_leave(parser->run);
    return body.first;
}

void pd_jj_parse(pd_jj_run *run, pd_jinja *jinja) {
    static const char *const FIXED_SYMBOLS[] = {
        [PD_JJ_SYMBOL_CALLER] = "caller", [PD_JJ_SYMBOL_VARARGS] = "varargs",   [PD_JJ_SYMBOL_KWARGS] = "kwargs",
        [PD_JJ_SYMBOL_LOOP] = "loop",     [PD_JJ_SYMBOL_MESSAGES] = "messages", [PD_JJ_SYMBOL_CONTENT] = "content",
    };
    jinja->symbols = pd_jj_new_dict(run, 64).dict;
    for (size_t i = 0; i < PD_COUNT(FIXED_SYMBOLS); i++)
        pd_jj_dict_put(run, jinja->symbols, pd_jj_cstring(FIXED_SYMBOLS[i]), pd_jj_int((int64_t)i));
    pd_jj_parser parser = {.run = run, .lexer = pd_jj_lexer_new(run, jinja->source), .symbols = jinja->symbols};
    pd_jj_advance(&parser);
    jinja->body = parse_statements(&parser);
    if (parser.token.kind != PD_JJ_TOKEN_END)
        pd_jj_fail(run, "'%.*s' has no block to end", PD_JJ_BRIEF(parser.token.text));
    if (parser.unknown) {
        run->line = parser.unknown->line;
        pd_jj_fail_unknown(run, pd_jj_text(parser.unknown->value));
    }
    jinja->newest = parser.newest;
}
