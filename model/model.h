/* A model on its device, with its KV pool, ready to run steps. */
#ifndef PD_MODEL_MODEL_H
#define PD_MODEL_MODEL_H

#include "model/attender.h"
#include "model/config.h"
#include "model/generation_defaults.h"
#include "model/step.h"

typedef struct pd_model pd_model;

/* An FP8 checkpoint runs as it is stored, whichever is chosen. */
typedef enum {
    PD_QUANTIZATION_NONE,
    PD_QUANTIZATION_FP8,    /* rounds the layers' matrices at load */
    PD_QUANTIZATION_STORED, /* refuses any other checkpoint */
} pd_quantization;

/* Zero asks for the default in every field but `folder`. */
typedef struct {
    const char *folder;
    bool weightless;    /* only the pool, for attention sessions: the model can run no steps */
    bool dummy_weights; /* seeded random weights, from config.json alone */
    uint64_t dummy_seed;
    pd_quantization quantization;
    bool deterministic; /* logits do not depend on the batch; refuses FP8, experts and cuDNN */

    pd_device_kind device;
    uint32_t n_threads;
    bool has_dtype; /* otherwise the checkpoint's, or bfloat16 on a GPU if that is float32 */
    pd_dtype dtype; /* of the KV pool, and of a GPU's weights and activations */
    pd_attn_choice attention;
    const char *plan_dir; /* where attention plans are saved between runs; NULL for nowhere */
    bool eager;           /* records no graphs */

    uint32_t max_seq_tokens; /* the pool may hold less than one such sequence */
    uint32_t max_seqs;
    uint32_t max_step_tokens;

    uint32_t page_tokens;
    bool fp8_kv;
    bool fingerprinted;     /* for pages that outlive the process; otherwise the layout's fingerprint is zeros */
    uint64_t pool_tokens;   /* tokens that the pool holds in every layer; otherwise it takes the memory that is left */
    double memory_fraction; /* of a GPU's memory, for weights, scratch space and pool together */
} pd_model_options;

/* Opens the device, loads the weights, allocates the pool and warms up. Logs what it chose. Keeps no pointer into its
 * arguments. Afterwards any one thread at a time may use the model. */
pd_status pd_model_load(const pd_model_config *config, const pd_model_options *options, pd_model **out, pd_error *err);
/* Waits for queued work. NULL is allowed. */
void pd_model_free(pd_model *model);

/* Lives as long as the model. Its layout and limits are final. */
pd_stepper *pd_model_stepper(pd_model *model);
/* For attention sessions in the model's pool. It too lives as long as the model. */
pd_attender *pd_model_attender(pd_model *model);
pd_device_kind pd_model_device_kind(const pd_model *model);
pd_dtype pd_model_kv_type(const pd_model *model);

#endif
