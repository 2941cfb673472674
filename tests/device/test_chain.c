/* Operations queued back to back, as a model queues them: each must see all that the one before it wrote. */
#include "tests/device/reference.h"

#include <math.h>
#include <string.h>

enum { WIDTH = 256, INNER = 384, VOCAB = 1001, N_LAYERS = 3, MAX_ROWS = 40 };

typedef struct {
    ref_matrix *table, *up, *down, *mix;
    ref_norm norm;
    int32_t *tokens, *reversed;
    void *hidden, *inner, *branch, *gathered;
    float *logits;
} network;

static network load_network(void) {
    network n = {
        .table = ref_matrix_load(&(ref_matrix_spec){WIDTH, {VOCAB}, .type = PD_BF16}),
        .up = ref_matrix_load(&(ref_matrix_spec){WIDTH, {INNER, INNER}, .type = PD_BF16, .gated = true}),
        .down = ref_matrix_load(&(ref_matrix_spec){INNER, {WIDTH}, .type = PD_BF16}),
        .mix = ref_matrix_load(&(ref_matrix_spec){WIDTH, {WIDTH}, .type = PD_BF16, .has_bias = true}),
        .norm = ref_norm_new(PD_NORM_RMS, false, WIDTH),
        .tokens = rig_alloc(sizeof(int32_t[MAX_ROWS])),
        .reversed = rig_alloc(sizeof(int32_t[MAX_ROWS])),
        .hidden = rig_alloc(rig_bytes((size_t)MAX_ROWS * WIDTH)),
        .inner = rig_alloc(rig_bytes((size_t)MAX_ROWS * INNER)),
        .branch = rig_alloc(rig_bytes((size_t)MAX_ROWS * WIDTH)),
        .gathered = rig_alloc(rig_bytes((size_t)MAX_ROWS * WIDTH)),
        .logits = rig_alloc(sizeof(float[MAX_ROWS][VOCAB])),
    };
    CHECK(n.table->on_device && n.up->on_device && n.down->on_device && n.mix->on_device);
    rig_reserve((pd_device_limits){MAX_ROWS, INNER, 2 * INNER, MAX_ROWS, VOCAB});
    return n;
}

static void queue_network(const network *n, uint32_t n_rows) {
    const pd_device_ops *ops = rig->ops;
    const pd_norm norm = n->norm.on_device, none = {0};
    /* Without a table of positions, any numbers serve as positions. */
    ops->embed(rig,
               &(pd_embed_op){n->hidden, n->table->on_device, NULL, n->tokens, n->tokens, n->reversed, 16, n_rows});
    for (int layer = 0; layer < N_LAYERS; layer++) {
        ops->linear(rig, &(pd_linear_op){n->inner, n->hidden, n->up->on_device, norm, PD_ACT_SILU, .n_rows = n_rows});
        ops->linear(rig, &(pd_linear_op){n->hidden, n->inner, n->down->on_device, none, .mode = PD_OUT_ADD, n_rows});
        ops->linear(rig, &(pd_linear_op){n->branch, n->hidden, n->mix->on_device, norm, .n_rows = n_rows});
        ops->add_norm(rig, &(pd_add_norm_op){n->hidden, n->branch, norm, n_rows, WIDTH});
    }
    ops->gather(rig, &(pd_gather_op){n->gathered, n->hidden, n->reversed, n_rows, WIDTH});
    ops->linear(rig, &(pd_linear_op){n->logits, n->gathered, n->table->on_device, norm, .mode = PD_OUT_LOGITS, n_rows});
}

static void reference_logits(const network *n, int32_t token, double *logits) {
    double hidden[WIDTH], copy[WIDTH], inner[INNER], branch[WIDTH];
    float embedding[WIDTH];
    ref_matrix_row(n->table, (uint32_t)token, embedding);
    for (int i = 0; i < WIDTH; i++) hidden[i] = 16.0 * embedding[i];
    for (int layer = 0; layer < N_LAYERS; layer++) {
        ref_linear(n->up, &n->norm, PD_ACT_SILU, memcpy(copy, hidden, sizeof copy), 1, inner, NULL);
        ref_linear(n->down, &(ref_norm){0}, PD_ACT_NONE, inner, 1, branch, NULL);
        for (int i = 0; i < WIDTH; i++) hidden[i] += branch[i];
        ref_linear(n->mix, &n->norm, PD_ACT_NONE, memcpy(copy, hidden, sizeof copy), 1, branch, NULL);
        ref_normalize(&n->norm, branch, WIDTH);
        for (int i = 0; i < WIDTH; i++) hidden[i] += branch[i];
    }
    ref_linear(n->table, &n->norm, PD_ACT_NONE, hidden, 1, logits, NULL);
}

enum { N_TOKENS = 7, TOKEN_STEP = (VOCAB - 1) / (N_TOKENS - 1) };
typedef double known_logits[N_TOKENS][VOCAB];

/* Runs the graph if there is one. */
static void check_round(const network *n, known_logits want, uint32_t n_rows, pd_graph *graph) {
    int32_t tokens[MAX_ROWS], reversed[MAX_ROWS];
    for (uint32_t row = 0; row < n_rows; row++) {
        tokens[row] = (int32_t)pd_rng_below(&rig_rng, N_TOKENS) * TOKEN_STEP;
        reversed[row] = (int32_t)(n_rows - 1 - row);
    }
    rig_poison(n->hidden, rig_bytes((size_t)n_rows * WIDTH));
    rig_poison(n->inner, rig_bytes((size_t)n_rows * INNER));
    rig_poison(n->logits, n_rows * sizeof(float[VOCAB]));
    rig->ops->write(rig, n->tokens, tokens, n_rows * sizeof *tokens);
    rig->ops->write(rig, n->reversed, reversed, n_rows * sizeof *reversed);
    if (graph)
        rig->ops->replay(rig, graph);
    else
        queue_network(n, n_rows);
    const float *got = rig_get_floats(n->logits, PD_F32, (size_t)n_rows * VOCAB);
    rig_tally tally = {.name = "logits"};
    for (size_t row = 0; row < n_rows; row++) {
        const double *logits = want[tokens[reversed[row]] / TOKEN_STEP];
        for (size_t i = 0; i < VOCAB; i++)
            rig_compare(&tally, row, i, got[row * VOCAB + i], logits[i],
                        4 * rig_tolerance(rig->activation_type) * (1 + fabs(logits[i])));
    }
    rig_conclude(&tally);
}

static void check_network(bool in_graphs) {
    static const uint32_t row_counts[] = {1, 2, 4, 8, 16, 24, MAX_ROWS};
    static known_logits want;
    network n = load_network();
    for (int32_t i = 0; i < N_TOKENS; i++) reference_logits(&n, i * TOKEN_STEP, want[i]);
    pd_graph *graphs[PD_COUNT(row_counts)] = {0};
    for (size_t i = 0; i < PD_COUNT(row_counts) && in_graphs; i++) {
        rig_case("recording rows=%u", row_counts[i]);
        rig->ops->begin_graph(rig);
        queue_network(&n, row_counts[i]);
        CHECK_OK(rig->ops->end_graph(rig, &graphs[i], &check_error));
    }
    for (int round = 0; round < 3; round++) {
        for (size_t i = 0; i < PD_COUNT(row_counts); i++) {
            rig_case("rows=%u round=%d", row_counts[i], round);
            check_round(&n, want, row_counts[i], graphs[i]);
        }
    }
    rig_close();
}

TEST(queued_operations_run_in_order) {
    rig_open();
    check_network(false);
}

TEST(graphs_replay_on_new_inputs) {
    rig_open();
    if (!rig->ops->begin_graph) {
        rig_close();
        check_skip("this device has no graphs");
    }
    check_network(true);
}
