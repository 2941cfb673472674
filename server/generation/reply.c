#include "server/generation/reply.h"

#include <inttypes.h>

enum { CALL_ID_BYTES = sizeof "call_0123456789abcdef" - 1 };

const char *pd_gen_finish_name(pd_gen_finish finish) {
    static const char *const names[] = {
        [PD_GEN_STOP] = "stop", [PD_GEN_LENGTH] = "length", [PD_GEN_TOOL_CALLS] = "tool_calls"};
    return names[finish];
}

void pd_gen_scratch_free(pd_gen_scratch *scratch) {
    pd_buf_free(&scratch->decoded);
    pd_buf_free(&scratch->released);
    pd_buf_free(&scratch->content);
    pd_buf_free(&scratch->reasoning);
    pd_buf_free(&scratch->calls);
    pd_buf_free(&scratch->call_ids);
}

static pd_buf *emptied(pd_buf *buf) {
    pd_buf_truncate(buf, 0);
    return buf;
}

pd_status pd_gen_reply_open(pd_gen_reply *reply, const pd_generator_config *config, const pd_gen_request *request,
                            pd_reply_format format, const pd_gen_encoded *prompt, pd_error *err) {
    *reply = (pd_gen_reply){.tokenizer = config->tokenizer, .request = request, .format = format};
    if (!reply->tokenizer) return PD_OK;
    pd_detokenizer_init(&reply->detokenizer, reply->tokenizer, pd_opt_bool_or(request->skip_special_tokens, true),
                        prompt->tokens.ids, prompt->tokens.count);
    if (format.tools != PD_TOOLS_NONE || format.reasoning != PD_REASONING_NONE) {
        reply->parser = pd_reply_parser_new(format, prompt->thinking == PD_THINKING_STARTED);
        if (!reply->parser) return pd_fail_no_memory(err);
    }
    size_t n_stops = PD_N_ITEMS(request->stops, pd_buf);
    if (!n_stops) return PD_OK;
    pd_str stops[PD_GEN_MAX_STOPS];
    for (size_t i = 0; i < n_stops; i++) stops[i] = pd_buf_str(&PD_ITEMS(request->stops, pd_buf)[i]);
    return pd_stop_matcher_new(stops, n_stops, request->include_stop_str_in_output, &reply->stops, err);
}

void pd_gen_reply_close(pd_gen_reply *reply) {
    if (reply->stops) pd_stop_matcher_free(reply->stops);
    if (reply->parser) pd_reply_parser_free(reply->parser);
    *reply = (pd_gen_reply){0};
}

/* The parser needs its markers even where the tokenizer calls them special. */
static bool is_skipped_marker(const pd_gen_reply *reply, int32_t token) {
    return reply->parser && pd_opt_bool_or(reply->request->skip_special_tokens, true) &&
           pd_tokenizer_is_special(reply->tokenizer, token) &&
           pd_reply_is_marker(reply->format, pd_tokenizer_bytes(reply->tokenizer, token));
}

static pd_str decode(pd_gen_reply *reply, const pd_engine_event *event, pd_buf *out) {
    bool is_ending = event->reason == PD_FINISH_EOS || event->reason == PD_FINISH_STOP_TOKEN;
    if (!is_ending || reply->request->include_stop_str_in_output) {
        pd_detokenizer_push(&reply->detokenizer, event->token, out);
        if (is_skipped_marker(reply, event->token)) {
            pd_str marker = pd_tokenizer_bytes(reply->tokenizer, event->token);
            pd_buf_append(out, marker.data, marker.size);
        }
    }
    if (event->reason != PD_FINISH_NONE) pd_detokenizer_flush(&reply->detokenizer, out);
    return pd_buf_str(out);
}

static void apply_stops(pd_gen_reply *reply, uint32_t token_index, pd_buf *out, pd_gen_delta *delta) {
    bool may_stop = token_index >= pd_opt_int_or(reply->request->min_tokens, 0);
    int match = pd_stop_matcher_push(reply->stops, delta->text, may_stop, out);
    if (match != PD_NO_STOP) {
        delta->finish = PD_GEN_STOP;
        delta->stop_string = pd_buf_str(&PD_ITEMS(reply->request->stops, pd_buf)[match]);
        delta->stop_token = -1;
    } else if (delta->finish != PD_GEN_UNFINISHED) {
        pd_stop_matcher_flush(reply->stops, out);
    }
    delta->text = pd_buf_str(out);
}

/* A name and the arguments that follow it at once make one piece, as clients expect one entry a call in a delta. */
static void add_call_piece(const pd_reply_event *event, pd_gen_scratch *scratch) {
    size_t count = PD_N_ITEMS(scratch->calls, pd_gen_call_piece);
    pd_gen_call_piece *last = count ? &PD_ITEMS(scratch->calls, pd_gen_call_piece)[count - 1] : NULL;
    pd_gen_call_piece piece = {event->call_index, pd_str_of(""), pd_str_of(""), pd_str_of("")};
    if (event->kind == PD_REPLY_CALL_NAME) {
        piece.name = event->text;
        pd_buf_printf(&scratch->call_ids, "call_%016" PRIx64, pd_rng_next(scratch->rng));
    } else if (last && last->index == event->call_index && !last->arguments.size) {
        last->arguments = event->text;
        return;
    } else {
        piece.arguments = event->text;
    }
    pd_buf_append(&scratch->calls, &piece, sizeof piece);
}

static pd_status parse(pd_gen_reply *reply, pd_gen_scratch *scratch, pd_gen_delta *delta) {
    const pd_reply_event *events;
    size_t n_events;
    PD_TRY(pd_reply_parser_feed(reply->parser, delta->text, delta->finish != PD_GEN_UNFINISHED, &events, &n_events));
    pd_buf *content = emptied(&scratch->content), *reasoning = emptied(&scratch->reasoning);
    pd_buf *calls = emptied(&scratch->calls), *ids = emptied(&scratch->call_ids);
    for (const pd_reply_event *event = events; n_events--; event++) {
        if (event->kind == PD_REPLY_CONTENT || event->kind == PD_REPLY_REASONING)
            pd_buf_append(event->kind == PD_REPLY_CONTENT ? content : reasoning, event->text.data, event->text.size);
        else if (event->call_index == 0 || !reply->request->single_tool_call)
            add_call_piece(event, scratch);
    }
    if (content->failed || reasoning->failed || calls->failed || ids->failed) return PD_NO_MEMORY;

    pd_gen_call_piece *pieces = PD_ITEMS(*calls, pd_gen_call_piece);
    delta->calls = pieces;
    delta->n_calls = (uint32_t)PD_N_ITEMS(*calls, pd_gen_call_piece);
    for (size_t i = 0, n_named = 0; i < delta->n_calls; i++)
        if (pieces[i].name.size) pieces[i].id = (pd_str){ids->data + n_named++ * CALL_ID_BYTES, CALL_ID_BYTES};
    delta->text = pd_buf_str(content);
    delta->reasoning = pd_buf_str(reasoning);
    if (delta->finish == PD_GEN_STOP && pd_reply_parser_n_calls(reply->parser)) delta->finish = PD_GEN_TOOL_CALLS;
    return PD_OK;
}

pd_status pd_gen_reply_push(pd_gen_reply *reply, const pd_engine_event *event, pd_gen_scratch *scratch,
                            pd_gen_delta *delta, pd_error *err) {
    if (event->reason != PD_FINISH_NONE)
        delta->finish = event->reason == PD_FINISH_LENGTH ? PD_GEN_LENGTH : PD_GEN_STOP;
    if (event->reason == PD_FINISH_STOP_TOKEN) delta->stop_token = event->token;
    if (!reply->tokenizer) return PD_OK;

    delta->text = decode(reply, event, emptied(&scratch->decoded));
    if (reply->stops) apply_stops(reply, event->index, emptied(&scratch->released), delta);
    if (scratch->decoded.failed || scratch->released.failed ||
        (reply->parser && parse(reply, scratch, delta) != PD_OK)) {
        pd_gen_scratch_free(scratch); /* so that the failure does not stick to other replies */
        return pd_fail_no_memory(err);
    }
    return PD_OK;
}
