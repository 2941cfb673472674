#include "server/generation/constraint.h"

#include "server/generation/generator.h"

#include <stdlib.h>

_Static_assert((int)PD_MAX_DRAFT_TOKENS <= (int)PD_MATCHER_MAX_ROLL_BACK, "every draft can be undone");

static pd_matcher *matcher_of(const pd_constraint *constraint) {
    return ((const pd_gen_constraint *)constraint)->matcher;
}

static pd_constraint *copy(const pd_constraint *constraint) {
    pd_gen_constraint *twin = malloc(sizeof *twin);
    if (!twin) return NULL;
    *twin = *(const pd_gen_constraint *)constraint;
    if ((twin->matcher = pd_matcher_new(twin->grammar))) return &twin->base;
    free(twin);
    return NULL;
}

static void free_copy(pd_constraint *constraint) {
    pd_matcher_free(matcher_of(constraint));
    free(constraint);
}

static bool fill_mask(pd_constraint *constraint, uint32_t *mask, uint32_t n_words) {
    PD_ASSERT(n_words == ((pd_gen_constraint *)constraint)->n_words);
    pd_matcher_fill_mask(matcher_of(constraint), mask);
    return true;
}

static bool accept_token(pd_constraint *constraint, int32_t token) {
    return pd_matcher_accept(matcher_of(constraint), token);
}
static void roll_back(pd_constraint *constraint, uint32_t n_tokens) {
    pd_matcher_roll_back(matcher_of(constraint), n_tokens);
}

static pd_output_state state(const pd_constraint *constraint) {
    if (!pd_matcher_may_end(matcher_of(constraint))) return PD_OUTPUT_INCOMPLETE;
    return pd_matcher_may_continue(matcher_of(constraint)) ? PD_OUTPUT_COMPLETE : PD_OUTPUT_FINISHED;
}

static const pd_constraint_ops ops = {copy, free_copy, fill_mask, accept_token, roll_back, state};

pd_reply_format pd_gen_reply_format(const pd_generator_config *config, const pd_gen_request *request) {
    pd_reply_format format = {0};
    if (request->messages) format.reasoning = config->reply_format.reasoning;
    if (pd_gen_offers_tools(request)) format.tools = config->reply_format.tools;
    /* A model that knows no form of call can still be made to write the plainest. */
    if (format.tools == PD_TOOLS_NONE && pd_gen_must_call(request)) format.tools = PD_TOOLS_LLAMA3_JSON;
    return format;
}

bool pd_gen_is_constrained(const pd_gen_request *request) {
    for (size_t i = 0; pd_gen_offers_tools(request) && i < json_array_size(request->tools); i++)
        if (pd_grammar_enforces_tool(json_array_get(request->tools, i), false)) return true;
    return request->content.kind != PD_CONTENT_FREE || pd_gen_must_call(request);
}

static pd_status check_tool_name(const pd_gen_request *request, pd_error *err) {
    pd_str wanted = pd_buf_str(&request->tool_name);
    if (request->tool_choice != PD_GEN_TOOL_NAMED) return PD_OK;
    for (size_t i = 0; i < json_array_size(request->tools); i++) {
        const json_t *function = json_object_get(json_array_get(request->tools, i), "function");
        if (pd_str_equal(pd_json_text(json_object_get(function, "name")), wanted)) return PD_OK;
    }
    return pd_fail(err, PD_INVALID, "tool_choice names \"%.*s\", which is not among the tools", PD_QUOTED(wanted));
}

pd_status pd_gen_constraint_make(const pd_generator *generator, const pd_gen_request *request,
                                 const pd_gen_encoded *prompt, bool may_compile, pd_gen_constraint *out,
                                 pd_error *err) {
    const pd_generator_config *config = &generator->config;
    if (!config->tokenizer)
        return pd_fail(err, PD_UNSUPPORTED, "%s needs a tokenizer, and this model has none", request->content.field);
    PD_TRY(check_tool_name(request, err));
    pd_grammar_spec spec = {
        .content = request->content,
        .format = pd_gen_reply_format(config, request),
        .thinking = prompt->thinking,
        .tools = request->tools,
        .must_call = pd_gen_must_call(request),
        .tool_name = pd_buf_str(&request->tool_name),
        .single_call = request->single_tool_call || request->tool_choice == PD_GEN_TOOL_NAMED,
    };
    *out = (pd_gen_constraint){.base = {&ops}, .n_words = pd_mask_words(config->vocab_size)};
    return (may_compile ? pd_grammar_get : pd_grammar_find)(generator->grammars, &spec, request->tenant, &out->grammar,
                                                            err);
}
