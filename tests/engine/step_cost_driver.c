/* Prints what the engine's thread spends on a step, with a device that costs nothing: planning and committing decodes,
 * and the whole life of a long prompt that shares nothing, with the prefix cache on and off. */
#include "base/clock.h"
#include "base/math.h"
#include "tests/engine/sim.h"
#include "tests/support/check.h"

#include <stdio.h>

enum { N_STEPS = 1024, N_PROMPTS = 200, LONG_PROMPT = 8192 };

static int32_t prompt[LONG_PROMPT];

static void ignore(const pd_engine_event *event) { (void)event; }

static sim *start(uint32_t max_seqs, bool prefix_caching) {
    sim_config config = sim_large_config(2200 * PD_MAX(max_seqs, 200), max_seqs);
    config.engine.prefix_caching = prefix_caching;
    sim *s = sim_new(&config);
    s->receive = ignore;
    return s;
}

static void submit(sim *s, uint32_t n_prompt, uint32_t max_tokens) {
    prompt[0]++;
    sim_submit_request(s, &(pd_request){.prompt = prompt,
                                        .n_prompt = n_prompt,
                                        .n_choices = 1,
                                        .max_tokens = max_tokens,
                                        .sampling = {.repetition_penalty = 1, .n_top = -1}});
}

/* The thread's own time, which other load on the machine disturbs less. */
static double cpu_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec * 1e-3;
}

static double decode_step_us(uint32_t n_streams, bool prefix_caching) {
    sim *s = start(n_streams, prefix_caching);
    for (uint32_t i = 0; i < n_streams; i++) submit(s, 100 + i % 64, 2000);
    while (sim_stats(s).n_waiting) sim_turn(s);
    double total_us = 0;
    for (uint32_t step = 0; step < N_STEPS; step++) {
        double start_us = cpu_us();
        sim_launch(s);
        sim_collect(s);
        total_us += cpu_us() - start_us;
        sim_read_events(s);
    }
    sim_free(s);
    return total_us / N_STEPS;
}

static double long_prompt_us(bool prefix_caching) {
    sim *s = start(1, prefix_caching);
    double start_us = cpu_us();
    for (uint32_t i = 0; i < N_PROMPTS; i++) {
        submit(s, LONG_PROMPT, 1);
        sim_run(s);
    }
    sim_free(s);
    return (cpu_us() - start_us) / N_PROMPTS;
}

TEST(step_cost) {
    static const uint32_t n_streams[] = {1, 64, 256, 1000};
    for (size_t i = 0; i < PD_COUNT(n_streams); i++)
        printf("a step of %4u decodes: %6.1f us, or %6.1f us without prefix caching\n", n_streams[i],
               decode_step_us(n_streams[i], true), decode_step_us(n_streams[i], false));
    printf("a prompt of %d tokens: %6.1f us, or %6.1f us without prefix caching\n", LONG_PROMPT, long_prompt_us(true),
           long_prompt_us(false));
}
