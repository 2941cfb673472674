/* The operations of a cuDNN graph, as functions from tensors to tensors. */
#ifndef PD_ATTENTION_CUDNN_OPERATIONS_H
#define PD_ATTENTION_CUDNN_OPERATIONS_H

#include "attention/cudnn/descriptors.h"
#include "attention/cudnn/recipe.h"

enum { PD_MAX_OPERATIONS = 128 };

/* Its sizes are all zero if the recipe lacks it. */
typedef struct {
    pd_desc desc;
    cudnnDataType_t type;
    pd_extents sizes, strides;
    pd_desc offsets;
} pd_node;

typedef struct {
    pd_desc_set *set;
    const pd_recipe *recipe;
    pd_node named[PD_N_TENSORS];
    int64_t n_virtual, n_operations;
    pd_desc operations[PD_MAX_OPERATIONS];
} pd_op_graph;

/* A tensor of the recipe. The graph takes K, and in a backward pass V, with their last two axes exchanged. */
pd_node pd_op_named(pd_op_graph *g, pd_tensor_id id);
/* A tensor that never reaches memory. */
pd_node pd_op_virtual(pd_op_graph *g, cudnnDataType_t type, pd_extents sizes);
/* The recipe's tensor if it has one, and otherwise a virtual one. */
pd_node pd_op_named_or_virtual(pd_op_graph *g, pd_tensor_id id, cudnnDataType_t type, pd_extents sizes);

typedef struct {
    cudnnPointwiseMode_t mode;
    pd_node first, second, condition;
    int64_t axis; /* of an index, which is never 0 here */
} pd_formula;

/* These return `result`. */
pd_node pd_op_apply_into(pd_op_graph *g, pd_formula formula, pd_node result);
pd_node pd_op_reduce_into(pd_op_graph *g, cudnnReduceTensorOp_t mode, pd_node from, pd_node result);

/* What the rows and the columns of a product run over. Sequences' lengths cut it short along those. */
typedef enum { PD_QUERIES_BY_KEYS, PD_QUERIES_BY_DIM, PD_KEYS_BY_DIM } pd_product_shape;

pd_node pd_op_multiply_into(pd_op_graph *g, pd_product_shape shape, pd_node left, pd_node right, pd_node result);

/* These give virtual tensors. */
pd_node pd_op_multiply(pd_op_graph *g, pd_product_shape shape, pd_node left, pd_node right);
pd_node pd_op_apply(pd_op_graph *g, cudnnDataType_t type, pd_formula formula);
pd_node pd_op_binary(pd_op_graph *g, cudnnDataType_t type, cudnnPointwiseMode_t mode, pd_node first, pd_node second);
pd_node pd_op_reduce_rows(pd_op_graph *g, cudnnReduceTensorOp_t mode, pd_node from);
pd_node pd_op_transpose(pd_op_graph *g, cudnnDataType_t type, pd_node from);
/* In f32. Does nothing if the recipe lacks the factor. */
pd_node pd_op_times(pd_op_graph *g, pd_node from, pd_tensor_id factor);
/* K transposed or V, out of its pages if it has any. */
pd_node pd_op_gather(pd_op_graph *g, pd_tensor_id id, pd_tensor_id pages);
/* Dropout's mask, drawn or given. */
pd_node pd_op_kept(pd_op_graph *g);

#endif
