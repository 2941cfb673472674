#include "attention/cudnn/operations.h"

#include "base/math.h"

#define PUT(g, desc, name, type, value) pd_desc_put((g)->set, desc, CUDNN_ATTR_##name, CUDNN_TYPE_##type, 1, &(value))
#define LINK(g, desc, name, other) pd_desc_link((g)->set, desc, CUDNN_ATTR_##name, other)

static const cudnnDataType_t FLOAT = CUDNN_DATA_FLOAT;

/* ---------------------------------------------------------------- tensors */

static pd_node declare(pd_op_graph *g, int64_t id, pd_node node) {
    const bool is_virtual = id >= PD_N_TENSORS, on_host = !is_virtual && g->recipe->tensors[id].home == PD_CONSTANT;
    const int64_t alignment = 16;
    pd_desc tensor = pd_desc_new(g->set, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    PUT(g, tensor, TENSOR_UNIQUE_ID, INT64, id);
    PUT(g, tensor, TENSOR_DATA_TYPE, DATA_TYPE, node.type);
    PUT(g, tensor, TENSOR_BYTE_ALIGNMENT, INT64, alignment);
    PUT(g, tensor, TENSOR_IS_VIRTUAL, BOOLEAN, is_virtual);
    PUT(g, tensor, TENSOR_IS_BY_VALUE, BOOLEAN, on_host);
    pd_desc_put(g->set, tensor, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, PD_RANK, node.sizes.of);
    pd_desc_put(g->set, tensor, CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, PD_RANK, node.strides.of);
    LINK(g, tensor, TENSOR_RAGGED_OFFSET_DESC, node.offsets);
    node.desc = pd_desc_finish(g->set, tensor);
    return node;
}

static pd_node declare_virtual(pd_op_graph *g, pd_node node) { return declare(g, PD_N_TENSORS + g->n_virtual++, node); }

static pd_node transposed(pd_node node) {
    const pd_extents sizes = node.sizes, strides = node.strides;
    node.sizes = (pd_extents){{sizes.of[0], sizes.of[1], sizes.of[3], sizes.of[2]}};
    node.strides = (pd_extents){{strides.of[0], strides.of[1], strides.of[3], strides.of[2]}};
    return node;
}

static pd_node declare_once(pd_op_graph *g, pd_tensor_id id, pd_desc offsets) {
    const pd_sdpa_desc *d = &g->recipe->desc;
    const pd_recipe_tensor *t = &g->recipe->tensors[id];
    if (!t->home || g->named[id].desc) return g->named[id];
    const pd_node node = {.type = t->type, .sizes = t->sizes, .strides = t->strides, .offsets = offsets};
    const bool turns = !d->page_tokens && (id == PD_T_K || (id == PD_T_V && d->pass == PD_SDPA_BACKWARD));
    return g->named[id] = declare(g, id, turns ? transposed(node) : node);
}

pd_node pd_op_named(pd_op_graph *g, pd_tensor_id id) {
    return declare_once(g, id, declare_once(g, g->recipe->tensors[id].offsets, NULL).desc);
}

static pd_node dense(cudnnDataType_t type, pd_extents sizes) {
    return (pd_node){.type = type, .sizes = sizes, .strides = pd_row_major(sizes)};
}

pd_node pd_op_virtual(pd_op_graph *g, cudnnDataType_t type, pd_extents sizes) {
    return declare_virtual(g, dense(type, sizes));
}

pd_node pd_op_named_or_virtual(pd_op_graph *g, pd_tensor_id id, cudnnDataType_t type, pd_extents sizes) {
    return pd_recipe_has(g->recipe, id) ? pd_op_named(g, id) : pd_op_virtual(g, type, sizes);
}

/* ---------------------------------------------------------------- operations */

static pd_node emit(pd_op_graph *g, pd_desc operation, pd_node result) {
    PD_ASSERT(g->n_operations < PD_MAX_OPERATIONS);
    g->operations[g->n_operations++] = pd_desc_finish(g->set, operation);
    return result;
}

pd_node pd_op_apply_into(pd_op_graph *g, pd_formula f, pd_node result) {
    const bool is_exact = result.type == CUDNN_DATA_INT32 || result.type == CUDNN_DATA_BOOLEAN;
    const cudnnDataType_t arithmetic = is_exact ? result.type : FLOAT;
    pd_desc kind = pd_desc_new(g->set, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    PUT(g, kind, POINTWISE_MODE, POINTWISE_MODE, f.mode);
    PUT(g, kind, POINTWISE_MATH_PREC, DATA_TYPE, arithmetic);
    if (f.axis) PUT(g, kind, POINTWISE_AXIS, INT64, f.axis);
    pd_desc operation = pd_desc_new(g->set, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    LINK(g, operation, OPERATION_POINTWISE_PW_DESCRIPTOR, pd_desc_finish(g->set, kind));
    LINK(g, operation, OPERATION_POINTWISE_XDESC, f.first.desc);
    LINK(g, operation, OPERATION_POINTWISE_BDESC, f.second.desc);
    LINK(g, operation, OPERATION_POINTWISE_TDESC, f.condition.desc);
    LINK(g, operation, OPERATION_POINTWISE_YDESC, result.desc);
    return emit(g, operation, result);
}

pd_node pd_op_apply(pd_op_graph *g, cudnnDataType_t type, pd_formula formula) {
    return pd_op_apply_into(g, formula, pd_op_virtual(g, type, formula.first.sizes));
}

pd_node pd_op_binary(pd_op_graph *g, cudnnDataType_t type, cudnnPointwiseMode_t mode, pd_node first, pd_node second) {
    return pd_op_apply(g, type, (pd_formula){.mode = mode, .first = first, .second = second});
}

pd_node pd_op_times(pd_op_graph *g, pd_node from, pd_tensor_id factor) {
    if (!pd_recipe_has(g->recipe, factor)) return from;
    return pd_op_binary(g, FLOAT, CUDNN_POINTWISE_MUL, from, pd_op_named(g, factor));
}

pd_node pd_op_reduce_into(pd_op_graph *g, cudnnReduceTensorOp_t mode, pd_node from, pd_node result) {
    pd_desc kind = pd_desc_new(g->set, CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
    PUT(g, kind, REDUCTION_OPERATOR, REDUCTION_OPERATOR_TYPE, mode);
    PUT(g, kind, REDUCTION_COMP_TYPE, DATA_TYPE, FLOAT);
    pd_desc operation = pd_desc_new(g->set, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR);
    LINK(g, operation, OPERATION_REDUCTION_DESC, pd_desc_finish(g->set, kind));
    LINK(g, operation, OPERATION_REDUCTION_XDESC, from.desc);
    LINK(g, operation, OPERATION_REDUCTION_YDESC, result.desc);
    return emit(g, operation, result);
}

pd_node pd_op_reduce_rows(pd_op_graph *g, cudnnReduceTensorOp_t mode, pd_node from) {
    pd_extents sizes = from.sizes;
    sizes.of[PD_AXIS_COLUMN] = 1;
    return pd_op_reduce_into(g, mode, from, pd_op_virtual(g, FLOAT, sizes));
}

pd_node pd_op_multiply_into(pd_op_graph *g, pd_product_shape shape, pd_node left, pd_node right, pd_node result) {
    pd_desc n_queries = pd_op_named(g, PD_T_Q_LENGTHS).desc, n_keys = pd_op_named(g, PD_T_KV_LENGTHS).desc;
    pd_desc kind = pd_desc_new(g->set, CUDNN_BACKEND_MATMUL_DESCRIPTOR);
    PUT(g, kind, MATMUL_COMP_TYPE, DATA_TYPE, FLOAT);
    pd_desc operation = pd_desc_new(g->set, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR);
    LINK(g, operation, OPERATION_MATMUL_DESC, pd_desc_finish(g->set, kind));
    LINK(g, operation, OPERATION_MATMUL_ADESC, left.desc);
    LINK(g, operation, OPERATION_MATMUL_BDESC, right.desc);
    LINK(g, operation, OPERATION_MATMUL_CDESC, result.desc);
    LINK(g, operation, OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, shape == PD_KEYS_BY_DIM ? n_keys : n_queries);
    if (shape == PD_QUERIES_BY_KEYS)
        LINK(g, operation, OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, n_keys);
    else
        LINK(g, operation, OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, shape == PD_KEYS_BY_DIM ? n_queries : n_keys);
    return emit(g, operation, result);
}

pd_node pd_op_multiply(pd_op_graph *g, pd_product_shape shape, pd_node left, pd_node right) {
    pd_extents sizes = left.sizes;
    sizes.of[PD_AXIS_COLUMN] = right.sizes.of[PD_AXIS_COLUMN];
    return pd_op_multiply_into(g, shape, left, right, pd_op_virtual(g, FLOAT, sizes));
}

pd_node pd_op_transpose(pd_op_graph *g, cudnnDataType_t type, pd_node from) {
    pd_node result = transposed(from);
    result.type = type;
    result = declare_virtual(g, result);
    pd_desc operation = pd_desc_new(g->set, CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR);
    LINK(g, operation, OPERATION_RESHAPE_XDESC, from.desc);
    LINK(g, operation, OPERATION_RESHAPE_YDESC, result.desc);
    return emit(g, operation, result);
}

pd_node pd_op_gather(pd_op_graph *g, pd_tensor_id id, pd_tensor_id pages) {
    const pd_sdpa_desc *d = &g->recipe->desc;
    const pd_node pool = pd_op_named(g, id);
    if (!d->page_tokens) return pool;
    pd_node result = dense(pool.type, (pd_extents){{d->batch, d->kv_heads, d->kv_len, pool.sizes.of[PD_AXIS_COLUMN]}});
    result = declare_virtual(g, id == PD_T_K ? transposed(result) : result);
    pd_desc operation = pd_desc_new(g->set, CUDNN_BACKEND_OPERATION_PAGED_CACHE_LOAD_DESCRIPTOR);
    LINK(g, operation, OPERATION_PAGED_CACHE_LOAD_CONTAINER_DESC, pool.desc);
    LINK(g, operation, OPERATION_PAGED_CACHE_LOAD_PAGE_TABLE_DESC, pd_op_named(g, pages).desc);
    LINK(g, operation, OPERATION_PAGED_CACHE_LOAD_SEQUENCE_DESC, pd_op_named(g, PD_T_KV_LENGTHS).desc);
    LINK(g, operation, OPERATION_PAGED_CACHE_LOAD_YDESC, result.desc);
    return emit(g, operation, result);
}

pd_node pd_op_kept(pd_op_graph *g) {
    const pd_sdpa_desc *d = &g->recipe->desc;
    if (d->dropout != PD_SDPA_DROPOUT_PHILOX) return pd_op_named(g, PD_T_KEPT);
    const pd_node result =
        pd_op_named_or_virtual(g, PD_T_KEPT, FLOAT, (pd_extents){{d->batch, d->q_heads, d->q_len, d->kv_len}});
    const cudnnRngDistribution_t distribution = CUDNN_RNG_DISTRIBUTION_BERNOULLI;
    const double chance = 1.0 - d->dropout_probability;
    pd_desc kind = pd_desc_new(g->set, CUDNN_BACKEND_RNG_DESCRIPTOR);
    PUT(g, kind, RNG_DISTRIBUTION, RNG_DISTRIBUTION, distribution);
    PUT(g, kind, RNG_BERNOULLI_DIST_PROBABILITY, DOUBLE, chance);
    pd_desc operation = pd_desc_new(g->set, CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR);
    LINK(g, operation, OPERATION_RNG_DESC, pd_desc_finish(g->set, kind));
    LINK(g, operation, OPERATION_RNG_SEED, pd_op_named(g, PD_T_SEED).desc);
    LINK(g, operation, OPERATION_RNG_OFFSET_DESC, pd_op_named(g, PD_T_RNG_OFFSET).desc);
    LINK(g, operation, OPERATION_RNG_YDESC, result.desc);
    return emit(g, operation, result);
}
