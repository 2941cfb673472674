/* Finds out from a template's tree whether it loops over content, by the rules that vLLM uses. Like vLLM it follows
 * names and ignores scopes. */
#include "text/jinja/tree.h"

#include <stdlib.h>

/* What a name may stand for. */
enum { HOLDS_MESSAGES = 1, HOLDS_MESSAGE = 2, HOLDS_CONTENT = 4 };

static bool is_content_key(pd_jj_value key) {
    return key.kind == PD_JJ_STRING && pd_str_is(pd_jj_text(key), "content");
}

/* Filters and slices leave the role of a value as it is. */
static uint8_t role_of(const uint8_t *roles, const pd_jj_node *node) {
    while (node->kind == PD_JJ_NODE_APPLY || node->kind == PD_JJ_NODE_SLICE) node = node->subject;
    if (node->kind == PD_JJ_NODE_VARIABLE) return roles[node->symbol];
    bool is_content = (node->kind == PD_JJ_NODE_ATTRIBUTE && is_content_key(node->value)) ||
                      (node->kind == PD_JJ_NODE_ITEM && node->operand->kind == PD_JJ_NODE_CONSTANT &&
                       is_content_key(node->operand->value));
    if (!is_content || node->subject->kind != PD_JJ_NODE_VARIABLE) return 0;
    return roles[node->subject->symbol] & HOLDS_MESSAGE ? HOLDS_CONTENT : 0;
}

/* Returns whether that is news. */
static bool give_role(uint8_t *roles, const pd_jj_node *target, uint8_t role) {
    if (target->kind != PD_JJ_NODE_VARIABLE || (roles[target->symbol] & role) == role) return false;
    roles[target->symbol] |= role;
    return true;
}

static bool pass_content_to_macro(uint8_t *roles, const pd_jj_node *macro, const pd_jj_node *call) {
    bool learned = false;
    const pd_jj_node *by_position = macro->list;
    for (const pd_jj_node *argument = call->list; argument; argument = argument->next) {
        const pd_jj_node *parameter = by_position, *value = argument;
        if (argument->kind == PD_JJ_NODE_KEYWORD) {
            value = argument->subject;
            for (parameter = macro->list; parameter && !pd_jj_same_text(parameter->value, argument->value);)
                parameter = parameter->next;
        } else if (by_position) {
            by_position = by_position->next;
        }
        if (parameter && value->kind != PD_JJ_NODE_VARIABLE)
            learned |= give_role(roles, parameter, role_of(roles, value) & HOLDS_CONTENT);
    }
    return learned;
}

static bool spread_roles(const pd_jinja *jinja, uint8_t *roles, const pd_jj_node **macros) {
    bool learned = false;
    for (const pd_jj_node *node = jinja->newest; node; node = node->older) {
        if (node->kind == PD_JJ_NODE_SET) {
            learned |= give_role(roles, node->target, role_of(roles, node->subject) & HOLDS_MESSAGES);
        } else if (node->kind == PD_JJ_NODE_FOR && role_of(roles, node->subject) & HOLDS_MESSAGES) {
            learned |= give_role(roles, node->target, HOLDS_MESSAGE);
        } else if (node->kind == PD_JJ_NODE_CALL && node->subject->kind == PD_JJ_NODE_VARIABLE &&
                   macros[node->subject->symbol]) {
            learned |= pass_content_to_macro(roles, macros[node->subject->symbol], node);
        }
    }
    return learned;
}

static bool loops_over_content(const pd_jinja *jinja, uint8_t *roles, const pd_jj_node **macros) {
    enum { MAX_ROUNDS = 32 }; /* each follows at least one more renaming */
    for (const pd_jj_node *node = jinja->newest; node; node = node->older)
        if (node->kind == PD_JJ_NODE_SET && node->subject->kind == PD_JJ_NODE_MACRO)
            macros[node->target->symbol] = node->subject;
    roles[PD_JJ_SYMBOL_MESSAGES] = HOLDS_MESSAGES;
    roles[PD_JJ_SYMBOL_CONTENT] = HOLDS_CONTENT;
    for (int round = 0; round < MAX_ROUNDS && spread_roles(jinja, roles, macros);) round++;
    for (const pd_jj_node *node = jinja->newest; node; node = node->older)
        if (node->kind == PD_JJ_NODE_FOR && role_of(roles, node->subject) & HOLDS_CONTENT) return true;
    return false;
}

pd_status pd_jinja_loops_over_content(const pd_jinja *jinja, bool *loops, pd_error *err) {
    uint8_t *roles = calloc(jinja->symbols->count, sizeof *roles);
    const pd_jj_node **macros = calloc(jinja->symbols->count, sizeof *macros);
    pd_status status = roles && macros ? PD_OK : pd_fail_no_memory(err);
    if (status == PD_OK) *loops = loops_over_content(jinja, roles, macros);
    free(roles);
    free(macros);
    return status;
}
