/* The operations that treat each row by itself. */
#include "device/cpu/state.h"

#include <math.h>
#include <string.h>

/* What an element costs here, against a multiply-add of a product. */
enum { OPERATIONS_PER_ELEMENT = 16 };

typedef struct {
    const pd_cpu *cpu;
    const void *op;
} row_job;

static void for_each_row(pd_device *device, const void *op, uint32_t n_rows, size_t width, pd_task_fn *run) {
    row_job job = {pd_cpu_of(device), op};
    pd_cpu_run(device, n_rows, n_rows * width * OPERATIONS_PER_ELEMENT, run, &job);
}

static void embed_row(void *context, uint32_t row, uint32_t thread) {
    const row_job *job = context;
    const pd_embed_op *op = job->op;
    uint32_t width = op->table->n_inputs;
    float *out = (float *)op->out + (size_t)row * width;
    int32_t token = op->tokens[row];
    pd_cpu_matrix_row(op->table, (uint32_t)(token < 0 ? op->last_tokens[-1 - token] : token), out);
    for (uint32_t i = 0; i < width; i++) out[i] *= op->scale;
    if (!op->position_table) return;
    float *position = pd_cpu_scratch(job->cpu, thread, width);
    pd_cpu_matrix_row(op->position_table, (uint32_t)op->positions[row], position);
    job->cpu->kernels->add(out, position, 1, width);
}

void pd_cpu_embed(pd_device *device, const pd_embed_op *op) {
    for_each_row(device, op, op->n_rows, op->table->n_inputs, embed_row);
}

static void add_norm_row(void *context, uint32_t row, uint32_t thread) {
    const row_job *job = context;
    const pd_add_norm_op *op = job->op;
    size_t start = (size_t)row * op->width;
    float *normalized = pd_cpu_scratch(job->cpu, thread, op->width);
    job->cpu->kernels->normalize(normalized, PD_RUN_INPUTS, (const float *)op->in + start, op->width, &op->norm);
    job->cpu->kernels->add((float *)op->out + start, normalized, 1, op->width);
}

void pd_cpu_add_norm(pd_device *device, const pd_add_norm_op *op) {
    for_each_row(device, op, op->n_rows, op->width, add_norm_row);
}

void pd_cpu_gather(pd_device *device, const pd_gather_op *op) {
    (void)device;
    for (size_t i = 0; i < op->n_rows; i++)
        memmove((float *)op->out + i * op->width, (const float *)op->in + (size_t)op->rows[i] * op->width,
                op->width * sizeof(float));
}

/* The least size that rounds to infinity. */
static float overflow_limit(pd_dtype type) {
    return type == PD_F16 ? 65520.0F : type == PD_BF16 ? 0x1.ffp127F : INFINITY;
}

/* Overwrites `values`. */
static void store_head(const row_job *job, uint32_t row, uint32_t head, float *values, void *pool, float scale) {
    const pd_store_kv_op *op = job->op;
    const pd_kv_format *f = &op->format;
    if (job->cpu->kernels->zero_beyond(values, f->head_dim, overflow_limit(f->type)))
        __atomic_store_n(&op->faults[op->owners[row]], 1, __ATOMIC_RELAXED);
    if (f->type == PD_FP8_E4M3)
        for (uint32_t i = 0; i < f->head_dim; i++) values[i] /= scale;
    size_t slot = ((size_t)op->pages[row] * f->n_heads + head) * f->page_tokens;
    slot += (uint32_t)op->positions[row] % f->page_tokens;
    pd_from_f32((char *)pool + slot * f->head_dim * pd_dtype_size(f->type), f->type, values, f->head_dim);
}

static void store_kv_row(void *context, uint32_t row, uint32_t thread) {
    const row_job *job = context;
    const pd_store_kv_op *op = job->op;
    const pd_cpu_kernels *kernels = job->cpu->kernels;
    uint32_t dim = op->format.head_dim, n_pairs = op->frequencies ? dim / 2 : 0, n_kv_heads = op->format.n_heads;
    float *head = pd_cpu_scratch(job->cpu, thread, (size_t)2 * dim), *cosines = head + dim, *sines = cosines + n_pairs;
    for (uint32_t i = 0; i < n_pairs; i++) {
        sincosf((float)op->positions[row] * op->frequencies[i], &sines[i], &cosines[i]);
        sines[i] *= op->rotation_gain;
        cosines[i] *= op->rotation_gain;
    }
    const float *in = (const float *)op->qkv + (size_t)row * (op->n_q_heads + 2 * n_kv_heads) * dim;
    float *q = (float *)op->q + (size_t)row * op->n_q_heads * dim;
    for (uint32_t h = 0; h < op->n_q_heads; h++, in += dim, q += dim) {
        kernels->normalize(q, PD_RUN_INPUTS, in, dim, &op->q_norm);
        kernels->rotate(q, cosines, sines, n_pairs);
    }
    if (op->pages[row] < 0) return;
    for (uint32_t h = 0; h < n_kv_heads; h++, in += dim) {
        kernels->normalize(head, PD_RUN_INPUTS, in, dim, &op->k_norm);
        kernels->rotate(head, cosines, sines, n_pairs);
        store_head(job, row, h, head, op->layer.keys, op->layer.key_scale);
        memcpy(head, in + (size_t)n_kv_heads * dim, dim * sizeof *head);
        store_head(job, row, h, head, op->layer.values, op->layer.value_scale);
    }
}

void pd_cpu_store_kv(pd_device *device, const pd_store_kv_op *op) {
    size_t width = (size_t)(op->n_q_heads + 2 * op->format.n_heads) * op->format.head_dim;
    for_each_row(device, op, op->n_rows, width, store_kv_row);
}
