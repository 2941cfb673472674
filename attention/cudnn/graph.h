/* Attention as a cuDNN operation graph. */
#ifndef PD_ATTENTION_CUDNN_GRAPH_H
#define PD_ATTENTION_CUDNN_GRAPH_H

#include "attention/cudnn/descriptors.h"
#include "attention/cudnn/recipe.h"

/* The graph of `any_shape` asks for kernels that take their sizes at run time. */
pd_desc pd_cudnn_graph(pd_desc_set *set, cudnnHandle_t handle, const pd_recipe *recipe, bool any_shape);

#endif
