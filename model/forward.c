#include "model/forward.h"

#include "base/math.h"
#include "model/family.h"

static pd_status reserve_scratch(pd_network *network, uint32_t max_rows, uint32_t max_logit_rows, pd_error *err) {
    const pd_model_config *config = &network->config;
    const pd_experts_config *experts = &config->experts;
    pd_device *device = network->device;
    uint32_t mlp_inputs = PD_MAX(config->mlp_size, experts->expert_size);
    uint32_t mlp_outputs = PD_MAX(config->mlp_size * (config->family->names->mlp_input[1] ? 2 : 1), experts->n_experts);
    pd_device_limits limits = {
        .max_rows = max_rows,
        .max_inputs = PD_MAX(PD_MAX(config->hidden_size, mlp_inputs), pd_q_width(config)),
        .max_outputs = PD_MAX(PD_MAX(config->hidden_size, mlp_outputs), pd_qkv_width(config)),
        .max_logit_rows = max_logit_rows,
        .vocab_size = config->vocab_size,
    };
    PD_TRY(device->ops->reserve(device, &limits, err));
    if (!experts->n_experts) return PD_OK;
    pd_experts_shape shape = {experts->n_experts, experts->n_chosen, config->hidden_size, experts->expert_size};
    return device->ops->reserve_experts(device, &shape, &network->experts, err);
}

pd_status pd_network_allocate(pd_network *network, uint32_t max_rows, uint32_t max_logit_rows, uint32_t n_slots,
                              pd_error *err) {
    const pd_model_config *config = &network->config;
    pd_device *device = network->device;
    size_t element = pd_dtype_size(device->activation_type), column = element * max_rows;
    void *logits = NULL, *last_tokens = NULL;
    const struct {
        void **buffer;
        size_t bytes;
    } buffers[] = {
        {&network->residual, column * config->hidden_size},
        {&network->qkv, column * pd_qkv_width(config)},
        {&network->q, column * pd_q_width(config)},
        {&network->attended, column * pd_q_width(config)},
        {&network->mlp, column * config->mlp_size},
        {&network->branch, config->family->names->mlp_output_norm ? column * config->hidden_size : 0},
        {&network->logit_residual, element * max_logit_rows * config->hidden_size},
        {&logits, sizeof(float) * max_logit_rows * config->vocab_size},
        {&last_tokens, sizeof(int32_t) * n_slots},
    };
    for (size_t i = 0; i < PD_COUNT(buffers); i++)
        if (buffers[i].bytes) PD_TRY(device->ops->alloc(device, buffers[i].bytes, buffers[i].buffer, err));
    network->logits = logits;
    network->last_tokens = last_tokens;

    return reserve_scratch(network, max_rows, max_logit_rows, err);
}

/* The rows that are still being computed. */
typedef struct {
    void *residual;
    const void *attended;
    const int32_t *pages; /* tell which rows only pad; NULL if none does */
    uint32_t n_rows;
} live_rows;

static void start_branch(const pd_network *network, const pd_branch_weights *weights, live_rows live,
                         pd_activation activation, void *out) {
    pd_linear_op op = {.out = out,
                       .in = live.residual,
                       .matrix = weights->input,
                       .norm = weights->norm,
                       .activation = activation,
                       .n_rows = live.n_rows};
    network->device->ops->linear(network->device, &op);
}

static void end_branch(const pd_network *network, const pd_branch_weights *weights, live_rows live, const void *in) {
    pd_device *device = network->device;
    bool normed = weights->output_norm.kind != PD_NORM_NONE;
    device->ops->linear(device, &(pd_linear_op){.out = normed ? network->branch : live.residual,
                                                .in = in,
                                                .matrix = weights->output,
                                                .mode = normed ? PD_OUT_STORE : PD_OUT_ADD,
                                                .n_rows = live.n_rows});
    if (!normed) return;
    device->ops->add_norm(device, &(pd_add_norm_op){.out = live.residual,
                                                    .in = network->branch,
                                                    .norm = weights->output_norm,
                                                    .n_rows = live.n_rows,
                                                    .width = network->config.hidden_size});
}

static void run_mlp(const pd_network *network, const pd_layer_weights *layer, live_rows live) {
    if (!layer->router) {
        start_branch(network, &layer->mlp, live, network->config.activation, network->mlp);
        end_branch(network, &layer->mlp, live, network->mlp);
        return;
    }
    pd_experts_op op = {.out = live.residual,
                        .in = live.residual,
                        .scratch = network->experts,
                        .norm = layer->mlp.norm,
                        .router = layer->router,
                        .input = layer->mlp.input,
                        .output = layer->mlp.output,
                        .activation = network->config.activation,
                        .renormalised = network->config.experts.renormalised,
                        .pages = live.pages,
                        .n_rows = live.n_rows};
    network->device->ops->experts(network->device, &op);
}

static pd_kv_layer store_kv(const pd_network *network, uint32_t layer, const pd_rows *rows) {
    const pd_layer_weights *weights = &network->weights.layers[layer];
    pd_layer_kind kind = network->config.layer_kinds[layer];
    pd_store_kv_op op = {
        .q = network->q,
        .qkv = network->qkv,
        .layer = pd_kv_memory_layer(&network->kv, layer),
        .format = network->kv.format,
        .q_norm = weights->q_norm,
        .k_norm = weights->k_norm,
        .frequencies = network->weights.frequencies[kind],
        .rotation_gain = (float)network->config.ropes[kind].gain,
        .positions = rows->positions,
        .pages = rows->pages[network->kv.places[layer].group],
        .owners = rows->owners,
        .faults = rows->faults,
        .n_rows = rows->n_rows,
        .n_q_heads = network->config.n_q_heads,
    };
    if (op.format.type == PD_FP8_E4M3) {
        op.layer.key_scale = weights->key_scale;
        op.layer.value_scale = weights->value_scale;
    }
    network->device->ops->store_kv(network->device, &op);
    return op.layer;
}

static live_rows keep_logit_rows(const pd_network *network, const pd_rows *rows) {
    pd_device *device = network->device;
    live_rows kept = {.residual = network->logit_residual, .attended = network->q, .n_rows = rows->n_logit_rows};
    device->ops->gather(device, &(pd_gather_op){kept.residual, network->residual, rows->logit_rows, kept.n_rows,
                                                network->config.hidden_size});
    device->ops->gather(device, &(pd_gather_op){network->q, network->attended, rows->logit_rows, kept.n_rows,
                                                pd_q_width(&network->config)});
    return kept;
}

void pd_network_forward(const pd_network *network, const pd_rows *rows) {
    const pd_model_config *config = &network->config;
    const pd_weights *weights = &network->weights;
    pd_device *device = network->device;
    live_rows live = {
        .residual = network->residual, .attended = network->attended, .pages = rows->pages[0], .n_rows = rows->n_rows};
    device->ops->embed(device, &(pd_embed_op){.out = live.residual,
                                              .table = weights->tokens,
                                              .position_table = weights->positions,
                                              .tokens = rows->tokens,
                                              .last_tokens = network->last_tokens,
                                              .positions = rows->positions,
                                              .scale = config->embedding_scale,
                                              .n_rows = live.n_rows});
    for (uint32_t i = 0; i < config->n_layers; i++) {
        const pd_layer_weights *layer = &weights->layers[i];
        start_branch(network, &layer->attention, live, PD_ACT_NONE, network->qkv);
        pd_kv_layer pool = store_kv(network, i, rows);
        /* Once the last keys and values are stored, only the rows that get logits matter. */
        bool last = i + 1 == config->n_layers;
        if (last && rows->n_logit_rows == 0) return;
        pd_attn_run(network->attention, network->kv.places[i].group, &pool, network->q, network->attended);
        if (last && rows->n_logit_rows < live.n_rows) live = keep_logit_rows(network, rows);
        end_branch(network, &layer->attention, live, live.attended);
        run_mlp(network, layer, live);
    }
    device->ops->linear(device, &(pd_linear_op){.out = network->logits,
                                                .in = live.residual,
                                                .matrix = weights->head,
                                                .norm = weights->final_norm,
                                                .mode = PD_OUT_LOGITS,
                                                .n_rows = live.n_rows});
}
