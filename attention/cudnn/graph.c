/* cuDNN recognises attention by the pattern of its operations, and masks by theirs, so neither the order nor the types
 * here are free: they are those that cuDNN's own front end emits. */
#include "attention/cudnn/graph.h"

#include "attention/cudnn/operations.h"

static const cudnnDataType_t FLOAT = CUDNN_DATA_FLOAT, INT = CUDNN_DATA_INT32, BOOLEAN = CUDNN_DATA_BOOLEAN;

#define BINARY(g, type, mode, first, second) pd_op_binary(g, type, CUDNN_POINTWISE_##mode, first, second)
#define UNARY(g, type, mode, first) BINARY(g, type, mode, first, (pd_node){0})
#define FORMULA(name, a, b) ((pd_formula){.mode = CUDNN_POINTWISE_##name, .first = (a), .second = (b)})
#define NAMED(g, name) pd_op_named(g, PD_T_##name)
#define HAS(g, name) pd_recipe_has((g)->recipe, PD_T_##name)

static cudnnDataType_t element(const pd_op_graph *g) { return g->recipe->tensors[PD_T_Q].type; }
static bool is_fp8(const pd_op_graph *g) { return pd_sdpa_is_fp8(g->recipe->desc.type); }
static bool from_end(const pd_op_graph *g) { return g->recipe->desc.alignment == PD_SDPA_BOTTOM_RIGHT; }

/* ---------------------------------------------------------------- scores and masks */

static pd_node index_along(pd_op_graph *g, cudnnDataType_t type, pd_node scores, int64_t axis) {
    return pd_op_apply(g, type, (pd_formula){.mode = CUDNN_POINTWISE_GEN_INDEX, .first = scores, .axis = axis});
}

static pd_node keep_where(pd_op_graph *g, pd_node scores, pd_node condition) {
    pd_formula choice = FORMULA(BINARY_SELECT, scores, NAMED(g, MINUS_INFINITY));
    choice.condition = condition;
    return pd_op_apply(g, FLOAT, choice);
}

/* cuDNN has a fast way for the first form. */
static pd_node add_alibi(pd_op_graph *g, pd_node scores) {
    const pd_sdpa_desc *d = &g->recipe->desc;
    pd_node query = index_along(g, INT, scores, PD_AXIS_ROW);
    pd_node ahead = BINARY(g, INT, SUB, index_along(g, INT, scores, PD_AXIS_COLUMN), query);
    if (d->causal && !d->right_bound && !HAS(g, SHIFTS))
        return BINARY(g, FLOAT, ADD, scores, pd_op_times(g, ahead, PD_T_SLOPES));
    if (HAS(g, SHIFTS)) ahead = BINARY(g, FLOAT, SUB, ahead, NAMED(g, SHIFTS));
    return BINARY(g, FLOAT, SUB, scores, pd_op_times(g, UNARY(g, FLOAT, ABS, ahead), PD_T_SLOPES));
}

static pd_node mask_padding(pd_op_graph *g, pd_node scores) {
    pd_node real_query = BINARY(g, BOOLEAN, CMP_LT, index_along(g, INT, scores, PD_AXIS_ROW), NAMED(g, Q_LENGTHS));
    pd_node real_key = BINARY(g, BOOLEAN, CMP_LT, index_along(g, INT, scores, PD_AXIS_COLUMN), NAMED(g, KV_LENGTHS));
    return keep_where(g, scores, BINARY(g, BOOLEAN, LOGICAL_AND, real_query, real_key));
}

/* Keeps diagonal + right_bound >= key. */
static pd_node mask_future(pd_op_graph *g, pd_node scores) {
    pd_node last = index_along(g, INT, scores, PD_AXIS_ROW);
    if (from_end(g)) last = BINARY(g, INT, SUB, BINARY(g, INT, ADD, last, NAMED(g, KV_LENGTHS)), NAMED(g, Q_LENGTHS));
    if (HAS(g, RIGHT_BOUND)) last = BINARY(g, INT, ADD, last, NAMED(g, RIGHT_BOUND));
    return keep_where(g, scores, BINARY(g, BOOLEAN, CMP_GE, last, index_along(g, INT, scores, PD_AXIS_COLUMN)));
}

/* Keeps key + left_bound > diagonal, with the diagonal's shift moved to the left side. */
static pd_node mask_past(pd_op_graph *g, pd_node scores) {
    const cudnnDataType_t type = g->recipe->tensors[PD_T_LEFT_BOUND].type;
    pd_node query = index_along(g, type, scores, PD_AXIS_ROW);
    pd_node reach = BINARY(g, type, ADD, index_along(g, type, scores, PD_AXIS_COLUMN), NAMED(g, LEFT_BOUND));
    if (from_end(g)) reach = BINARY(g, INT, ADD, BINARY(g, INT, SUB, reach, NAMED(g, KV_LENGTHS)), NAMED(g, Q_LENGTHS));
    return keep_where(g, scores, BINARY(g, BOOLEAN, CMP_GT, reach, query));
}

static pd_node mask_band(pd_op_graph *g, pd_node scores) {
    if (g->recipe->desc.causal) scores = mask_future(g, scores);
    return HAS(g, LEFT_BOUND) ? mask_past(g, scores) : scores;
}

/* With all but the band. */
static pd_node score(pd_op_graph *g) {
    pd_node scores = pd_op_multiply(g, PD_QUERIES_BY_KEYS, NAMED(g, Q), pd_op_gather(g, PD_T_K, PD_T_K_PAGES));
    scores = pd_op_times(g, pd_op_times(g, pd_op_times(g, scores, PD_T_SCALE), PD_T_DESCALE_Q), PD_T_DESCALE_K);
    if (HAS(g, BIAS)) scores = BINARY(g, FLOAT, ADD, scores, NAMED(g, BIAS));
    if (HAS(g, SLOPES)) scores = add_alibi(g, scores);
    return HAS(g, Q_LENGTHS) ? mask_padding(g, scores) : scores;
}

/* ---------------------------------------------------------------- FP8 */

typedef struct {
    pd_tensor_id descale_left, descale_right, scale, result, amax;
} fp8_ending;

/* From a product of stored values to its true value, its amax, and the result as it is stored. */
static void store_fp8(pd_op_graph *g, pd_node product, fp8_ending ending) {
    const pd_node result = pd_op_named(g, ending.result);
    if (result.sizes.of[PD_AXIS_HEAD] != product.sizes.of[PD_AXIS_HEAD])
        product = pd_op_reduce_into(g, CUDNN_REDUCE_TENSOR_ADD, product, pd_op_virtual(g, FLOAT, result.sizes));
    pd_node value = pd_op_times(g, pd_op_times(g, product, ending.descale_left), ending.descale_right);
    pd_op_apply_into(g, FORMULA(MUL, value, pd_op_named(g, ending.scale)), result);
    pd_op_reduce_into(g, CUDNN_REDUCE_TENSOR_AMAX, value, pd_op_named(g, ending.amax));
}

static pd_node round_to_fp8(pd_op_graph *g, pd_node value, pd_tensor_id scale) {
    return BINARY(g, element(g), MUL, value, pd_op_named(g, scale));
}

/* ---------------------------------------------------------------- forward */

static pd_node softmax(pd_op_graph *g, cudnnDataType_t type, pd_node scores) {
    pd_node peak = pd_op_reduce_rows(g, CUDNN_REDUCE_TENSOR_MAX, scores);
    pd_node weights = UNARY(g, FLOAT, EXP, BINARY(g, FLOAT, SUB, scores, peak));
    pd_node total = pd_op_reduce_rows(g, CUDNN_REDUCE_TENSOR_ADD, weights);
    /* The statistics are part of the pattern even if nothing reads them. */
    pd_node log_total = UNARY(g, FLOAT, LOG, total);
    pd_op_apply_into(g, FORMULA(ADD, peak, log_total), pd_op_named_or_virtual(g, PD_T_STATS, FLOAT, peak.sizes));
    return BINARY(g, type, DIV, weights, total);
}

static void forward(pd_op_graph *g) {
    const pd_sdpa_dropout dropout = g->recipe->desc.dropout;
    const cudnnDataType_t last = is_fp8(g) ? FLOAT : element(g);
    pd_node weights = softmax(g, dropout ? FLOAT : last, mask_band(g, score(g)));
    if (dropout) {
        pd_node kept = BINARY(g, FLOAT, MUL, weights, pd_op_kept(g));
        weights = BINARY(g, last, MUL, kept, NAMED(g, DROPOUT_SCALE));
    }
    if (!is_fp8(g)) {
        pd_op_multiply_into(g, PD_QUERIES_BY_DIM, weights, pd_op_gather(g, PD_T_V, PD_T_V_PAGES), NAMED(g, O));
        return;
    }
    pd_op_reduce_into(g, CUDNN_REDUCE_TENSOR_AMAX, weights, NAMED(g, AMAX_S));
    weights = round_to_fp8(g, weights, PD_T_SCALE_S);
    store_fp8(g, pd_op_multiply(g, PD_QUERIES_BY_DIM, weights, pd_op_gather(g, PD_T_V, PD_T_V_PAGES)),
              (fp8_ending){PD_T_DESCALE_S, PD_T_DESCALE_V, PD_T_SCALE_O, PD_T_O, PD_T_AMAX_O});
}

/* ---------------------------------------------------------------- backward */

static pd_node row_products(pd_op_graph *g) {
    return pd_op_reduce_rows(g, CUDNN_REDUCE_TENSOR_ADD, BINARY(g, FLOAT, MUL, NAMED(g, DO), NAMED(g, O)));
}

static pd_node drop(pd_op_graph *g, pd_node from, pd_node kept) {
    return g->recipe->desc.dropout ? BINARY(g, FLOAT, MUL, from, kept) : from;
}

static pd_node score_gradient(pd_op_graph *g, pd_node d_weights, pd_node row_sums, pd_node weights) {
    return pd_op_times(g, BINARY(g, FLOAT, MUL, BINARY(g, FLOAT, SUB, d_weights, row_sums), weights),
                       PD_T_DROPOUT_SCALE);
}

/* dK or dV: the transpose of `left` times `right`, summed over the query heads that share a KV head. */
static void key_gradient(pd_op_graph *g, pd_node left, pd_node right, pd_tensor_id id, pd_tensor_id parts_id) {
    const pd_node result = pd_op_named(g, id);
    pd_extents sizes = result.sizes;
    sizes.of[PD_AXIS_HEAD] = g->recipe->desc.q_heads;
    const bool shared = sizes.of[PD_AXIS_HEAD] != result.sizes.of[PD_AXIS_HEAD];
    pd_node parts = shared ? pd_op_named_or_virtual(g, parts_id, element(g), sizes) : result;
    pd_op_multiply_into(g, PD_KEYS_BY_DIM, pd_op_transpose(g, element(g), left), right, parts);
    if (shared) pd_op_reduce_into(g, CUDNN_REDUCE_TENSOR_ADD, parts, result);
}

static void backward(pd_op_graph *g) {
    pd_node kept = pd_op_kept(g), products = row_products(g);
    pd_node row_sums = pd_op_apply_into(g, FORMULA(MUL, products, NAMED(g, DROPOUT_INVERSE)), NAMED(g, ROW_SUMS));
    pd_node weights = UNARY(g, FLOAT, EXP, mask_band(g, BINARY(g, FLOAT, SUB, score(g), NAMED(g, STATS))));
    key_gradient(g, pd_op_times(g, drop(g, weights, kept), PD_T_DROPOUT_SCALE), NAMED(g, DO), PD_T_DV, PD_T_DV_PARTS);

    pd_node d_weights = drop(g, pd_op_multiply(g, PD_QUERIES_BY_KEYS, NAMED(g, DO), NAMED(g, V)), kept);
    pd_node d_scores = score_gradient(g, d_weights, row_sums, weights);
    if (HAS(g, DBIAS)) pd_op_reduce_into(g, CUDNN_REDUCE_TENSOR_ADD, d_scores, NAMED(g, DBIAS));
    d_scores = pd_op_times(g, d_scores, PD_T_SCALE);
    key_gradient(g, d_scores, NAMED(g, Q), PD_T_DK, PD_T_DK_PARTS);

    pd_node keys = pd_op_transpose(g, FLOAT, NAMED(g, K));
    pd_node d_q = pd_op_named(g, HAS(g, DQ_SUMS) ? PD_T_DQ_SUMS : PD_T_DQ);
    pd_op_multiply_into(g, PD_QUERIES_BY_DIM, d_scores, keys, d_q);
    if (HAS(g, DQ_SUMS)) pd_op_apply_into(g, FORMULA(IDENTITY, d_q, (pd_node){0}), NAMED(g, DQ));
}

static void backward_fp8(pd_op_graph *g) {
    pd_node kept = pd_op_kept(g), row_sums = pd_op_times(g, row_products(g), PD_T_DESCALE_DO);
    row_sums = pd_op_times(g, pd_op_times(g, row_sums, PD_T_DESCALE_O), PD_T_DROPOUT_INVERSE);
    pd_node weights = UNARY(g, FLOAT, EXP, BINARY(g, FLOAT, SUB, mask_band(g, score(g)), NAMED(g, STATS)));
    pd_node stored = round_to_fp8(g, pd_op_times(g, drop(g, weights, kept), PD_T_DROPOUT_SCALE), PD_T_SCALE_S);
    store_fp8(g, pd_op_multiply(g, PD_KEYS_BY_DIM, pd_op_transpose(g, element(g), stored), NAMED(g, DO)),
              (fp8_ending){PD_T_DESCALE_S, PD_T_DESCALE_DO, PD_T_SCALE_DV, PD_T_DV, PD_T_AMAX_DV});

    pd_node d_weights = pd_op_multiply(g, PD_QUERIES_BY_KEYS, NAMED(g, DO), NAMED(g, V));
    d_weights = pd_op_times(g, pd_op_times(g, d_weights, PD_T_DESCALE_DO), PD_T_DESCALE_V);
    pd_node d_scores = pd_op_times(g, score_gradient(g, d_weights, row_sums, weights), PD_T_SCALE);
    pd_op_reduce_into(g, CUDNN_REDUCE_TENSOR_AMAX, d_scores, NAMED(g, AMAX_DP));
    stored = round_to_fp8(g, d_scores, PD_T_SCALE_DP);
    store_fp8(g, pd_op_multiply(g, PD_QUERIES_BY_DIM, stored, pd_op_transpose(g, FLOAT, NAMED(g, K))),
              (fp8_ending){PD_T_DESCALE_DP, PD_T_DESCALE_K, PD_T_SCALE_DQ, PD_T_DQ, PD_T_AMAX_DQ});
    store_fp8(g, pd_op_multiply(g, PD_KEYS_BY_DIM, pd_op_transpose(g, element(g), stored), NAMED(g, Q)),
              (fp8_ending){PD_T_DESCALE_DP, PD_T_DESCALE_Q, PD_T_SCALE_DK, PD_T_DK, PD_T_AMAX_DK});
}

pd_desc pd_cudnn_graph(pd_desc_set *set, cudnnHandle_t handle, const pd_recipe *recipe) {
    pd_op_graph g = {.set = set, .recipe = recipe};
    if (recipe->desc.pass == PD_SDPA_FORWARD)
        forward(&g);
    else if (is_fp8(&g))
        backward_fp8(&g);
    else
        backward(&g);
    pd_desc whole = pd_desc_new(set, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    pd_desc_put(set, whole, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, &handle);
    pd_desc_put(set, whole, CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, g.n_operations, g.operations);
    return pd_desc_finish(set, whole);
}
