/* A mixture of experts. Rows are listed by expert, so that each expert's weights are read once however many rows chose
 * it. A row adds up its experts in the order of their numbers, whatever the other rows chose. */
#include "base/math.h"
#include "device/cpu/state.h"

#include <math.h>
#include <string.h>

struct pd_experts_scratch {
    pd_experts_shape shape;
    uint32_t max_rows;
    float *normed, *logits;     /* by row */
    float *gathered, *features; /* by place on one expert's list */
    uint32_t *counts;           /* the length of each list */
    int32_t *rows;              /* [expert][max_rows] */
    float *shares;              /* likewise */
};

pd_status pd_cpu_reserve_experts(pd_device *device, const pd_experts_shape *shape, pd_experts_scratch **out,
                                 pd_error *err) {
    pd_experts_scratch *s;
    PD_TRY(device->ops->alloc(device, sizeof *s, (void **)&s, err));
    *s = (pd_experts_scratch){.shape = *shape, .max_rows = pd_cpu_of(device)->max_rows};
    size_t column = s->max_rows * sizeof(float);
    const struct {
        void *buffer;
        size_t bytes;
    } buffers[] = {
        {&s->normed, column * shape->width},
        {&s->logits, column * shape->n_experts},
        {&s->gathered, column * shape->width},
        {&s->features, column * shape->expert_size},
        {&s->counts, sizeof(uint32_t) * shape->n_experts},
        {&s->rows, sizeof(int32_t) * s->max_rows * shape->n_experts},
        {&s->shares, column * shape->n_experts},
    };
    for (size_t i = 0; i < PD_COUNT(buffers); i++)
        PD_TRY(device->ops->alloc(device, buffers[i].bytes, buffers[i].buffer, err));
    *out = s;
    return PD_OK;
}

static uint32_t best_left(const float *logits, const bool *taken, uint32_t n_experts) {
    uint32_t best = 0;
    while (taken[best]) best++;
    for (uint32_t expert = best + 1; expert < n_experts; expert++)
        if (!taken[expert] && logits[expert] > logits[best]) best = expert;
    return best;
}

static void choose(const pd_cpu *cpu, const pd_experts_op *op, uint32_t row) {
    pd_experts_scratch *s = op->scratch;
    uint32_t n_experts = s->shape.n_experts, chosen[PD_MAX_CHOSEN_EXPERTS];
    const float *logits = s->logits + (size_t)row * n_experts;
    float weights[PD_MAX_EXPERTS], largest = cpu->kernels->largest(logits, n_experts);
    double total = cpu->kernels->exponentiate(weights, logits, n_experts, largest, 1, -INFINITY), chosen_total = 0;
    bool taken[PD_MAX_EXPERTS] = {0};
    for (uint32_t i = 0; i < s->shape.n_chosen; i++) {
        chosen[i] = best_left(logits, taken, n_experts);
        taken[chosen[i]] = true;
        chosen_total += weights[chosen[i]];
    }
    for (uint32_t i = 0; i < s->shape.n_chosen; i++) {
        size_t place = (size_t)chosen[i] * s->max_rows + s->counts[chosen[i]]++;
        s->rows[place] = (int32_t)row;
        s->shares[place] = (float)(weights[chosen[i]] / (op->renormalised ? chosen_total : total));
    }
}

static void consult(pd_device *device, const pd_experts_op *op, uint32_t expert) {
    const pd_experts_scratch *s = op->scratch;
    uint32_t n_rows = s->counts[expert], width = s->shape.width;
    const int32_t *rows = s->rows + (size_t)expert * s->max_rows;
    const float *shares = s->shares + (size_t)expert * s->max_rows;
    pd_cpu_gather(device, &(pd_gather_op){s->gathered, s->normed, rows, n_rows, width});
    pd_cpu_linear(device, &(pd_linear_op){.out = s->features,
                                          .in = s->gathered,
                                          .matrix = &op->input[expert],
                                          .activation = op->activation,
                                          .n_rows = n_rows});
    pd_cpu_linear(device, &(pd_linear_op){
                              .out = s->gathered, .in = s->features, .matrix = &op->output[expert], .n_rows = n_rows});
    for (size_t i = 0; i < n_rows; i++)
        pd_cpu_of(device)->kernels->add((float *)op->out + (size_t)rows[i] * width, s->gathered + i * width, shares[i],
                                        width);
}

void pd_cpu_experts(pd_device *device, const pd_experts_op *op) {
    const pd_cpu *cpu = pd_cpu_of(device);
    const pd_experts_scratch *s = op->scratch;
    uint32_t width = s->shape.width;
    PD_ASSERT(op->n_rows <= s->max_rows);
    for (size_t row = 0; row < op->n_rows; row++)
        cpu->kernels->normalize(s->normed + row * width, PD_RUN_INPUTS, (const float *)op->in + row * width, width,
                                &op->norm);
    pd_cpu_linear(
        device,
        &(pd_linear_op){
            .out = s->logits, .in = s->normed, .matrix = op->router, .mode = PD_OUT_LOGITS, .n_rows = op->n_rows});
    memset(s->counts, 0, s->shape.n_experts * sizeof *s->counts);
    for (uint32_t row = 0; row < op->n_rows; row++)
        if (!op->pages || op->pages[row] >= 0) choose(cpu, op, row);
    for (uint32_t expert = 0; expert < s->shape.n_experts; expert++)
        if (s->counts[expert]) consult(device, op, expert);
}
