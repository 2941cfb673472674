/* The engine on a model with dummy weights, made to give the tokens that a real model once gave. So drafts succeed as
 * they would with that model, and steps cost what they do on this device. bench/speculation.py drives it.
 *
 *   bench_replay FOLDER < RUNS
 *
 * Each line of input is a run, and gets a line of output:
 *
 *   {"config": TEXT or null, "streams": N, "transcripts": [{"tokens": [...], "n_prompt": N}, ...]} */
#include "base/clock.h"
#include "base/json_reader.h"
#include "base/math.h"
#include "bench/dummy_model.h"
#include "engine/engine.h"

#include <inttypes.h>
#include <semaphore.h>
#include <string.h>

enum { MAX_STREAMS = 64, MAX_TOKENS = 4096, MAX_ROWS = 1 + PD_MAX_DRAFT_TOKENS };

/* A request's seed is the index of its transcript. */
static int32_t transcripts[MAX_STREAMS][MAX_TOKENS];

/* ---------------------------------------------------------------- a stepper that follows the transcripts */

typedef struct {
    pd_seq_result seqs[MAX_STREAMS];
    pd_sample_result rows[MAX_STREAMS][MAX_ROWS];
} scripted_step;

static const pd_stepper_ops *real;
static scripted_step steps[PD_MAX_STEPS_IN_FLIGHT + 1];
static uint64_t n_forwarded, n_collected;

static pd_status forward(pd_stepper *stepper, const pd_step *step, pd_error *err) {
    pd_status status = real->forward(stepper, step, err);
    scripted_step *script = &steps[n_forwarded++ % PD_COUNT(steps)];
    for (uint32_t i = 0; i < step->n_seqs; i++) {
        const pd_step_seq *seq = &step->seqs[i];
        uint32_t n_known = seq->n_tokens - seq->n_drafts, n_accepted = 0;
        const int32_t *next = transcripts[seq->sampling.seed] + seq->n_computed + n_known;
        while (n_accepted < seq->n_drafts && seq->tokens[n_known + n_accepted] == next[n_accepted]) n_accepted++;
        for (uint32_t row = 0; seq->samples && row <= n_accepted; row++) script->rows[i][row].token = next[row];
        script->seqs[i] = (pd_seq_result){.rows = script->rows[i], .n_accepted = n_accepted};
    }
    return status;
}

static pd_status collect(pd_stepper *stepper, const pd_seq_result **results, pd_error *err) {
    PD_TRY(real->collect(stepper, results, err));
    *results = steps[n_collected++ % PD_COUNT(steps)].seqs;
    return PD_OK;
}

static void follow_transcripts(pd_stepper *stepper) {
    static pd_stepper_ops ops;
    real = stepper->ops;
    ops = *real;
    ops.forward = forward;
    ops.collect = collect;
    stepper->ops = &ops;
}

/* ---------------------------------------------------------------- runs */

typedef struct {
    uint64_t n_tokens, ns;
} tally;

static pd_status submit(pd_engine *engine, const json_t *transcript, uint32_t stream, pd_error *err) {
    const json_t *tokens = json_object_get(transcript, "tokens");
    size_t n_tokens = json_array_size(tokens);
    size_t n_prompt = (size_t)json_integer_value(json_object_get(transcript, "n_prompt"));
    if (n_prompt >= n_tokens || n_tokens > MAX_TOKENS)
        return pd_fail(err, PD_INVALID, "a transcript needs some output, and at most %d tokens", MAX_TOKENS);
    for (size_t i = 0; i < n_tokens; i++)
        transcripts[stream][i] = (int32_t)json_integer_value(json_array_get(tokens, i));
    pd_request request = {.prompt = transcripts[stream],
                          .n_prompt = (uint32_t)n_prompt,
                          .n_choices = 1,
                          .max_tokens = (uint32_t)(n_tokens - n_prompt),
                          .sampling = {.repetition_penalty = 1, .top_p = 1, .n_top = -1, .seed = stream}};
    pd_request_id id;
    return pd_engine_submit(engine, &request, &id, err);
}

static void wake(void *news) { sem_post(news); }

/* Counts from when the last stream has its first token. */
static pd_status await_streams(pd_engine *engine, sem_t *news, uint32_t n_streams, tally *decoded, pd_error *err) {
    uint32_t n_begun = 0, n_ended = 0;
    uint64_t start_ns = 0;
    while (n_ended < n_streams) {
        sem_wait(news);
        for (pd_engine_event event; pd_engine_next_event(engine, &event); n_ended += event.ends_request) {
            if (event.kind == PD_EVENT_ERROR) return pd_fail(err, event.error->status, "%s", event.error->message);
            if (event.kind != PD_EVENT_TOKEN) continue;
            decoded->n_tokens += n_begun == n_streams;
            if (event.index == 0 && ++n_begun == n_streams) start_ns = pd_now_ns();
        }
    }
    decoded->ns += pd_now_ns() - start_ns;
    return PD_OK;
}

static void replay(pd_stepper *stepper, const json_t *run) {
    const char *speculation = json_string_value(json_object_get(run, "config"));
    const json_t *all = json_object_get(run, "transcripts");
    json_int_t asked = json_integer_value(json_object_get(run, "streams"));
    uint32_t n_streams = (uint32_t)PD_MAX(1, PD_MIN(asked, MAX_STREAMS));
    pd_engine_config config = pd_engine_default_config();
    if (speculation) REQUIRE(pd_speculation_config_parse(speculation, &config.speculation, &bench_error));
    pd_engine *engine;
    REQUIRE(pd_engine_new(stepper, &config, &engine, &bench_error));
    sem_t news;
    sem_init(&news, 0, 0);
    pd_engine_set_wake(engine, wake, &news);

    tally decoded = {0};
    for (size_t first = 0; first + n_streams <= json_array_size(all); first += n_streams) {
        for (uint32_t i = 0; i < n_streams; i++)
            REQUIRE(submit(engine, json_array_get(all, first + i), i, &bench_error));
        REQUIRE(await_streams(engine, &news, n_streams, &decoded, &bench_error));
    }
    pd_engine_stats stats = pd_engine_get_stats(engine);
    printf("{\"tokens\": %" PRIu64 ", \"seconds\": %.6f, \"drafted\": %" PRIu64 ", \"accepted\": %" PRIu64 "}\n",
           decoded.n_tokens, (double)decoded.ns * 1e-9, stats.draft_tokens, stats.accepted_tokens);
    pd_engine_free(engine);
    sem_destroy(&news);
}

int main(int argc, char **argv) {
    if (argc != 2) return bench_usage("bench_replay FOLDER < RUNS");
    pd_model_options options = {.folder = argv[1],
                                .max_seqs = MAX_STREAMS,
                                .max_seq_tokens = MAX_TOKENS,
                                .pool_tokens = (uint64_t)MAX_STREAMS * MAX_TOKENS / 4};
    pd_model *model = bench_dummy_model(options);
    follow_transcripts(pd_model_stepper(model));

    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0;) {
        json_t *run;
        if (pd_json_read(pd_str_of(line), 0, &run, NULL) != PD_OK) return bench_usage("each line must be JSON");
        replay(pd_model_stepper(model), run);
        json_decref(run);
    }
    free(line);
    pd_model_free(model);
    return 0;
}
