/* cuDNN recognises attention by the pattern of its operations, and masks by theirs, so the order here is not free: it
 * is the one that cuDNN's own front end emits. */
#include "attention/cudnn/graph.h"

#include "base/dtype.h"
#include "base/math.h"

enum { RANK = 4, QUERY_AXIS = 2, KEY_AXIS = 3, MAX_OPERATIONS = 48 };

typedef struct {
    int64_t of[RANK];
} extents;

typedef struct {
    pd_desc_set *set;
    const pd_plan_key *key;
    cudnnDataType_t element;
    extents scores;
    pd_desc n_queries, n_keys, pages, minus_infinity;
    pd_desc operations[MAX_OPERATIONS];
    size_t n_operations;
    int64_t next_id;
} graph;

#define PUT(g, desc, name, type, value) pd_desc_put((g)->set, desc, CUDNN_ATTR_##name, CUDNN_TYPE_##type, 1, &(value))
#define LINK(g, desc, name, other) pd_desc_link((g)->set, desc, CUDNN_ATTR_##name, other)

static const cudnnDataType_t FLOAT = CUDNN_DATA_FLOAT, INT = CUDNN_DATA_INT32, BOOLEAN = CUDNN_DATA_BOOLEAN;

/* ---------------------------------------------------------------- tensors */

static pd_desc strided(graph *g, int64_t id, cudnnDataType_t type, extents sizes, extents strides, pd_desc offsets) {
    const bool is_virtual = id >= PD_FIRST_VIRTUAL_TENSOR, on_host = !is_virtual && id >= PD_TENSOR_SCALE;
    const int64_t alignment = 16;
    pd_desc tensor = pd_desc_new(g->set, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    PUT(g, tensor, TENSOR_UNIQUE_ID, INT64, id);
    PUT(g, tensor, TENSOR_DATA_TYPE, DATA_TYPE, type);
    PUT(g, tensor, TENSOR_BYTE_ALIGNMENT, INT64, alignment);
    PUT(g, tensor, TENSOR_IS_VIRTUAL, BOOLEAN, is_virtual);
    PUT(g, tensor, TENSOR_IS_BY_VALUE, BOOLEAN, on_host);
    pd_desc_put(g->set, tensor, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, RANK, sizes.of);
    pd_desc_put(g->set, tensor, CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, RANK, strides.of);
    LINK(g, tensor, TENSOR_RAGGED_OFFSET_DESC, offsets);
    return pd_desc_finish(g->set, tensor);
}

static extents row_major(extents sizes) {
    extents strides = {{0, 0, 0, 1}};
    for (int axis = RANK - 1; axis > 0; axis--) strides.of[axis - 1] = strides.of[axis] * sizes.of[axis];
    return strides;
}

static extents transposed(extents e) { return (extents){{e.of[0], e.of[1], e.of[3], e.of[2]}}; }

static pd_desc dense(graph *g, int64_t id, cudnnDataType_t type, extents sizes) {
    return strided(g, id, type, sizes, row_major(sizes), NULL);
}

static pd_desc list(graph *g, int64_t id, cudnnDataType_t type, int64_t length) {
    return dense(g, id, type, (extents){{length, 1, 1, 1}});
}

/* Q and the output lie as [row][head][dim]. */
static pd_desc activations(graph *g, pd_tensor_id id, pd_desc offsets) {
    const pd_plan_key *key = g->key;
    const int64_t row = (int64_t)key->n_q_heads * key->head_dim;
    return strided(g, id, g->element, (extents){{key->max_seqs, key->n_q_heads, key->max_queries, key->head_dim}},
                   (extents){{row * key->max_queries, key->head_dim, row, 1}}, offsets);
}

/* ---------------------------------------------------------------- operations */

static pd_desc emit(graph *g, pd_desc operation, pd_desc result) {
    PD_ASSERT(g->n_operations < MAX_OPERATIONS);
    g->operations[g->n_operations++] = pd_desc_finish(g->set, operation);
    return result;
}

/* A sequence's values in order, or its keys, transposed. */
static pd_desc unpage(graph *g, pd_tensor_id id) {
    const pd_plan_key *key = g->key;
    extents sizes = {{key->max_seqs, key->n_kv_heads, key->max_keys, key->head_dim}}, strides = row_major(sizes);
    if (id == PD_TENSOR_KEYS) sizes = transposed(sizes), strides = transposed(strides);
    pd_desc pool =
        dense(g, id, g->element, (extents){{key->max_pages, key->n_kv_heads, key->page_tokens, key->head_dim}});
    pd_desc result = strided(g, g->next_id++, g->element, sizes, strides, NULL);
    pd_desc operation = pd_desc_new(g->set, CUDNN_BACKEND_OPERATION_PAGED_CACHE_LOAD_DESCRIPTOR);
    LINK(g, operation, OPERATION_PAGED_CACHE_LOAD_CONTAINER_DESC, pool);
    LINK(g, operation, OPERATION_PAGED_CACHE_LOAD_PAGE_TABLE_DESC, g->pages);
    LINK(g, operation, OPERATION_PAGED_CACHE_LOAD_SEQUENCE_DESC, g->n_keys);
    LINK(g, operation, OPERATION_PAGED_CACHE_LOAD_YDESC, result);
    return emit(g, operation, result);
}

/* `key_extent` says which extent of the product runs over the keys. */
static pd_desc multiply(graph *g, pd_desc left, pd_desc right, pd_desc result, cudnnBackendAttributeName_t key_extent) {
    pd_desc kind = pd_desc_new(g->set, CUDNN_BACKEND_MATMUL_DESCRIPTOR);
    PUT(g, kind, MATMUL_COMP_TYPE, DATA_TYPE, FLOAT);
    pd_desc operation = pd_desc_new(g->set, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR);
    LINK(g, operation, OPERATION_MATMUL_DESC, pd_desc_finish(g->set, kind));
    LINK(g, operation, OPERATION_MATMUL_ADESC, left);
    LINK(g, operation, OPERATION_MATMUL_BDESC, right);
    LINK(g, operation, OPERATION_MATMUL_CDESC, result);
    LINK(g, operation, OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, g->n_queries);
    pd_desc_link(g->set, operation, key_extent, g->n_keys);
    return emit(g, operation, result);
}

typedef struct {
    cudnnPointwiseMode_t mode;
    cudnnDataType_t type; /* of the result */
    pd_desc first, second, condition;
    int64_t axis;   /* of an index, which is never 0 here */
    bool per_query; /* rather than per score */
} formula;

static extents extents_of(const graph *g, bool per_query) {
    extents sizes = g->scores;
    if (per_query) sizes.of[KEY_AXIS] = 1;
    return sizes;
}

static pd_desc apply(graph *g, formula f) {
    const cudnnDataType_t arithmetic = f.type == g->element ? FLOAT : f.type;
    pd_desc result = dense(g, g->next_id++, f.type, extents_of(g, f.per_query));
    pd_desc kind = pd_desc_new(g->set, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    PUT(g, kind, POINTWISE_MODE, POINTWISE_MODE, f.mode);
    PUT(g, kind, POINTWISE_MATH_PREC, DATA_TYPE, arithmetic);
    if (f.axis) PUT(g, kind, POINTWISE_AXIS, INT64, f.axis);
    pd_desc operation = pd_desc_new(g->set, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    LINK(g, operation, OPERATION_POINTWISE_PW_DESCRIPTOR, pd_desc_finish(g->set, kind));
    LINK(g, operation, OPERATION_POINTWISE_XDESC, f.first);
    LINK(g, operation, OPERATION_POINTWISE_BDESC, f.second);
    LINK(g, operation, OPERATION_POINTWISE_TDESC, f.condition);
    LINK(g, operation, OPERATION_POINTWISE_YDESC, result);
    return emit(g, operation, result);
}

static pd_desc binary(graph *g, cudnnPointwiseMode_t mode, cudnnDataType_t type, pd_desc first, pd_desc second) {
    return apply(g, (formula){.mode = mode, .type = type, .first = first, .second = second});
}

static pd_desc index_along(graph *g, pd_desc scores, int64_t axis) {
    return apply(g, (formula){.mode = CUDNN_POINTWISE_GEN_INDEX, .type = INT, .first = scores, .axis = axis});
}

static pd_desc keep_where(graph *g, pd_desc scores, pd_desc condition) {
    return apply(g, (formula){.mode = CUDNN_POINTWISE_BINARY_SELECT,
                              .type = FLOAT,
                              .first = scores,
                              .second = g->minus_infinity,
                              .condition = condition});
}

static pd_desc over_keys(graph *g, cudnnReduceTensorOp_t mode, pd_desc scores) {
    pd_desc result = dense(g, g->next_id++, FLOAT, extents_of(g, true));
    pd_desc kind = pd_desc_new(g->set, CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
    PUT(g, kind, REDUCTION_OPERATOR, REDUCTION_OPERATOR_TYPE, mode);
    PUT(g, kind, REDUCTION_COMP_TYPE, DATA_TYPE, FLOAT);
    pd_desc operation = pd_desc_new(g->set, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR);
    LINK(g, operation, OPERATION_REDUCTION_DESC, pd_desc_finish(g->set, kind));
    LINK(g, operation, OPERATION_REDUCTION_XDESC, scores);
    LINK(g, operation, OPERATION_REDUCTION_YDESC, result);
    return emit(g, operation, result);
}

/* ---------------------------------------------------------------- attention */

static pd_desc mask_padding(graph *g, pd_desc scores) {
    pd_desc real_query = binary(g, CUDNN_POINTWISE_CMP_LT, BOOLEAN, index_along(g, scores, QUERY_AXIS), g->n_queries);
    pd_desc real_key = binary(g, CUDNN_POINTWISE_CMP_LT, BOOLEAN, index_along(g, scores, KEY_AXIS), g->n_keys);
    return keep_where(g, scores, binary(g, CUDNN_POINTWISE_LOGICAL_AND, BOOLEAN, real_query, real_key));
}

/* Keeps query + n_keys - n_queries >= key. */
static pd_desc mask_future(graph *g, pd_desc scores) {
    pd_desc position = binary(g, CUDNN_POINTWISE_ADD, INT, index_along(g, scores, QUERY_AXIS), g->n_keys);
    position = binary(g, CUDNN_POINTWISE_SUB, INT, position, g->n_queries);
    return keep_where(g, scores,
                      binary(g, CUDNN_POINTWISE_CMP_GE, BOOLEAN, position, index_along(g, scores, KEY_AXIS)));
}

/* Keeps key + window - n_keys + n_queries > query. */
static pd_desc mask_past(graph *g, pd_desc scores) {
    pd_desc query = index_along(g, scores, QUERY_AXIS), reach = index_along(g, scores, KEY_AXIS);
    reach = binary(g, CUDNN_POINTWISE_ADD, INT, reach, list(g, PD_TENSOR_WINDOW, INT, 1));
    reach = binary(g, CUDNN_POINTWISE_SUB, INT, reach, g->n_keys);
    reach = binary(g, CUDNN_POINTWISE_ADD, INT, reach, g->n_queries);
    return keep_where(g, scores, binary(g, CUDNN_POINTWISE_CMP_GT, BOOLEAN, reach, query));
}

static pd_desc softmax(graph *g, pd_desc scores) {
    pd_desc peak = over_keys(g, CUDNN_REDUCE_TENSOR_MAX, scores);
    pd_desc weights = binary(g, CUDNN_POINTWISE_EXP, FLOAT, binary(g, CUDNN_POINTWISE_SUB, FLOAT, scores, peak), NULL);
    pd_desc total = over_keys(g, CUDNN_REDUCE_TENSOR_ADD, weights);
    /* Nothing reads the log-sum-exp, but it is part of the pattern. */
    pd_desc log_total =
        apply(g, (formula){.mode = CUDNN_POINTWISE_LOG, .type = FLOAT, .first = total, .per_query = true});
    apply(g,
          (formula){.mode = CUDNN_POINTWISE_ADD, .type = FLOAT, .first = peak, .second = log_total, .per_query = true});
    return binary(g, CUDNN_POINTWISE_DIV, g->element, weights, total);
}

static void attend(graph *g) {
    const pd_plan_key *key = g->key;
    const bool ragged = key->max_queries > 1;
    pd_desc offsets = ragged ? list(g, PD_TENSOR_OFFSETS, INT, key->max_seqs + 1) : NULL;
    pd_desc q = activations(g, PD_TENSOR_Q, offsets), keys = unpage(g, PD_TENSOR_KEYS);
    pd_desc scores = multiply(g, q, keys, dense(g, g->next_id++, FLOAT, g->scores),
                              CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC);
    scores = mask_padding(g, binary(g, CUDNN_POINTWISE_MUL, FLOAT, scores, list(g, PD_TENSOR_SCALE, FLOAT, 1)));
    if (ragged || key->window) scores = mask_future(g, scores);
    if (key->window) scores = mask_past(g, scores);
    pd_desc weights = softmax(g, scores), values = unpage(g, PD_TENSOR_VALUES);
    multiply(g, weights, values, activations(g, PD_TENSOR_OUT, offsets),
             CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC);
}

pd_desc pd_cudnn_describe(pd_desc_set *set, cudnnHandle_t handle, const pd_plan_key *key) {
    graph g = {.set = set,
               .key = key,
               .element = key->dtype == PD_F16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16,
               .scores = {{key->max_seqs, key->n_q_heads, key->max_queries, key->max_keys}},
               .next_id = PD_FIRST_VIRTUAL_TENSOR};
    g.n_queries = list(&g, PD_TENSOR_QUERY_COUNTS, INT, key->max_seqs);
    g.n_keys = list(&g, PD_TENSOR_KEY_COUNTS, INT, key->max_seqs);
    g.pages = dense(&g, PD_TENSOR_PAGES, INT, (extents){{key->max_seqs, 1, key->max_keys / key->page_tokens, 1}});
    g.minus_infinity = list(&g, PD_TENSOR_MINUS_INFINITY, FLOAT, 1);
    attend(&g);

    pd_desc whole = pd_desc_new(set, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    PUT(&g, whole, OPERATIONGRAPH_HANDLE, HANDLE, handle);
    pd_desc_put(set, whole, CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, (int64_t)g.n_operations,
                g.operations);
    return pd_desc_finish(set, whole);
}
