/* Attention as a cuDNN operation graph. */
#ifndef PD_ATTENTION_CUDNN_GRAPH_H
#define PD_ATTENTION_CUDNN_GRAPH_H

#include "attention/cudnn/descriptors.h"
#include "attention/cudnn/recipe.h"

pd_desc pd_cudnn_graph(pd_desc_set *set, cudnnHandle_t handle, const pd_recipe *recipe);

#endif
