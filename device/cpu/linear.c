/* Rows are normalised and packed into tiles, which fill the registers. Tiles form blocks, which stay in the
 * second-level cache while the strips pass by. A task is one block times one strip. */
#include "base/math.h"
#include "device/cpu/state.h"

#include <string.h>

enum { BLOCK_BYTES = 384 << 10, MIN_BLOCK_ROWS = 48, STREAM_AHEAD_BYTES = 4096 };

typedef struct {
    const pd_cpu *cpu;
    const pd_linear_op *op;
    uint32_t n_tiles, n_blocks;
} product;

/* Where the index-th of n_shares nearly equal shares begins. */
static uint32_t share_start(uint32_t total, uint32_t n_shares, uint32_t index) {
    return (uint32_t)((uint64_t)total * index / n_shares);
}

static float *packed_tile(const product *p, uint32_t first_row) {
    return p->cpu->packed_rows + (size_t)first_row * p->op->matrix->padded_inputs;
}

static void pack_tile(void *context, uint32_t tile, uint32_t thread) {
    (void)thread;
    const product *p = context;
    const pd_linear_op *op = p->op;
    const pd_matrix *m = op->matrix;
    uint32_t first = share_start(op->n_rows, p->n_tiles, tile);
    size_t n_rows = share_start(op->n_rows, p->n_tiles, tile + 1) - first, run_floats = n_rows * PD_RUN_INPUTS;
    float *packed = packed_tile(p, first);
    if (m->padded_inputs > m->n_inputs)
        memset(packed + n_rows * m->padded_inputs - run_floats, 0, run_floats * sizeof *packed);
    for (size_t row = 0; row < n_rows; row++)
        p->cpu->kernels->normalize(packed + row * PD_RUN_INPUTS, run_floats,
                                   (const float *)op->in + (first + row) * m->n_inputs, m->n_inputs, &op->norm);
}

static void multiply_strip(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const product *p = context;
    const pd_matrix *m = p->op->matrix;
    uint32_t block = task / m->n_strips, first = share_start(p->n_tiles, p->n_blocks, block);
    uint32_t n_tiles = share_start(p->n_tiles, p->n_blocks, block + 1) - first;
    pd_cpu_tile tile = {.op = p->op, .strip = task % m->n_strips, .upcoming_bytes = m->strip_bytes / n_tiles};
    /* A lone tile streams its weights. Several share the fetching of the next strip, most likely this thread's too. */
    tile.upcoming = m->strips + tile.strip * m->strip_bytes + (n_tiles == 1 ? STREAM_AHEAD_BYTES : m->strip_bytes);
    for (uint32_t i = first; i < first + n_tiles; i++, tile.upcoming += tile.upcoming_bytes) {
        tile.first_row = share_start(p->op->n_rows, p->n_tiles, i);
        tile.n_rows = share_start(p->op->n_rows, p->n_tiles, i + 1) - tile.first_row;
        tile.in = packed_tile(p, tile.first_row);
        p->cpu->kernels->multiply(&tile);
    }
}

void pd_cpu_linear(pd_device *device, const pd_linear_op *op) {
    const pd_cpu *cpu = pd_cpu_of(device);
    const pd_matrix *m = op->matrix;
    uint64_t n_floats = (uint64_t)op->n_rows * m->padded_inputs;
    PD_ASSERT(n_floats <= cpu->packed_floats);
    uint32_t block_rows = PD_MAX(BLOCK_BYTES / (uint32_t)sizeof(float) / m->padded_inputs, MIN_BLOCK_ROWS);
    product p = {cpu, op, PD_DIV_UP(op->n_rows, cpu->kernels->max_tile_rows), PD_DIV_UP(op->n_rows, block_rows)};
    pd_cpu_run(device, p.n_tiles, n_floats * 8, pack_tile, &p);
    pd_cpu_run(device, p.n_blocks * m->n_strips, n_floats * m->n_strips * PD_STRIP_COLUMNS, multiply_strip, &p);
}
