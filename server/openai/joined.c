#include "server/openai/joined.h"

#include "server/generation/request.h"

static bool append(pd_buf *buf, const void *data, size_t size) {
    if (size) pd_buf_append(buf, data, size);
    return !buf->failed;
}

static bool append_str(pd_buf *buf, pd_str text) { return append(buf, text.data, text.size); }

/* Calls come one after another, so a piece either begins one or extends the last. Only sizes are kept for now, since
 * the text still moves. */
static bool add_call_piece(pd_oai_joined *joined, const pd_gen_call_piece *piece) {
    if (piece->id.size) {
        if (!append(&joined->calls, piece, sizeof *piece)) return false;
    } else {
        PD_ASSERT(piece->index + 1 == PD_N_ITEMS(joined->calls, pd_gen_call_piece));
        PD_ITEMS(joined->calls, pd_gen_call_piece)[piece->index].arguments.size += piece->arguments.size;
    }
    pd_buf *text = &joined->call_text;
    return append_str(text, piece->id) && append_str(text, piece->name) && append_str(text, piece->arguments);
}

static void point_at_joined(pd_oai_joined *joined, const pd_gen_delta *last) {
    pd_gen_call_piece *calls = PD_ITEMS(joined->calls, pd_gen_call_piece);
    size_t n_calls = PD_N_ITEMS(joined->calls, pd_gen_call_piece);
    const char *text = joined->call_text.data;
    for (size_t i = 0; i < n_calls; i++) {
        calls[i].id.data = text;
        calls[i].name.data = calls[i].id.data + calls[i].id.size;
        calls[i].arguments.data = calls[i].name.data + calls[i].name.size;
        text = calls[i].arguments.data + calls[i].arguments.size;
    }
    joined->delta = (pd_gen_delta){.choice = last->choice,
                                   .prompt = joined->delta.prompt,
                                   .token_ids = PD_ITEMS(joined->token_ids, int32_t),
                                   .logprobs = PD_ITEMS(joined->logprobs, pd_sample_result),
                                   .n_tokens = (uint32_t)PD_N_ITEMS(joined->token_ids, int32_t),
                                   .n_top = last->n_top,
                                   .text = pd_buf_str(&joined->text),
                                   .reasoning = pd_buf_str(&joined->reasoning),
                                   .calls = calls,
                                   .n_calls = (uint32_t)n_calls,
                                   .finish = last->finish,
                                   .stop_string = pd_buf_str(&joined->stop_string),
                                   .stop_token = last->stop_token,
                                   .usage = last->usage};
}

bool pd_oai_join(pd_oai_joined *joined, const pd_gen_delta *delta) {
    if (delta->prompt) joined->delta.prompt = delta->prompt;
    bool ok =
        append_str(&joined->text, delta->text) && append_str(&joined->reasoning, delta->reasoning) &&
        append_str(&joined->stop_string, delta->stop_string) &&
        append(&joined->token_ids, delta->token_ids, delta->n_tokens * sizeof *delta->token_ids) &&
        append(&joined->logprobs, delta->logprobs, delta->logprobs ? delta->n_tokens * sizeof *delta->logprobs : 0);
    for (uint32_t i = 0; i < delta->n_calls && ok; i++) ok = add_call_piece(joined, &delta->calls[i]);
    if (ok && delta->finish != PD_GEN_UNFINISHED) point_at_joined(joined, delta);
    return ok;
}

void pd_oai_joined_free(pd_oai_joined *joined) {
    pd_buf_free(&joined->text);
    pd_buf_free(&joined->reasoning);
    pd_buf_free(&joined->token_ids);
    pd_buf_free(&joined->logprobs);
    pd_buf_free(&joined->stop_string);
    pd_buf_free(&joined->calls);
    pd_buf_free(&joined->call_text);
}
