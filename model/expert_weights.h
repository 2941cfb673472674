/* The router and the experts of a sparse layer. */
#ifndef PD_MODEL_EXPERT_WEIGHTS_H
#define PD_MODEL_EXPERT_WEIGHTS_H

#include "model/loader.h"
#include "model/weights.h"

/* Those of the layer that is the loader's scope. Fills in the router and the MLP's matrices. */
void pd_expert_weights_load(pd_loader *load, pd_layer_weights *layer);

#endif
