/* Published checkpoints have a module for each expert. transformers 5 can also write what it holds in memory: one
 * tensor of [expert][gate, then up][input], and one of [expert][output][feature]. */
#include "model/expert_weights.h"

#include "model/family.h"

#include <stdlib.h>

#define FUSED_BLOCK "mlp"

/* One of the two products of every expert. */
typedef struct {
    const char *block;
    const char *const *modules; /* within an expert, one for each part */
    const char *fused_name;
    uint32_t n_parts;
    pd_shape shape; /* of a part */
} product;

static void gather_modules(pd_loader *load, const product *p, pd_matrix_source *sources) {
    for (uint32_t expert = 0; expert < load->config->experts.n_experts; expert++) {
        for (uint32_t i = 0; i < p->n_parts; i++) {
            pd_tensor_name name = pd_loader_name(load, "%s.experts.%u.%s.weight", p->block, expert, p->modules[i]);
            pd_loader_add_part(load, &sources[expert], pd_loader_get_part(load, name, p->shape), name);
            if ((sources[expert].parts[0].type == PD_FP8_E4M3) != (sources[0].parts[0].type == PD_FP8_E4M3))
                pd_loader_fail(load, PD_UNSUPPORTED,
                               "the checkpoint's %s: all of a layer's experts must be in FP8, or none", name.text);
        }
    }
}

static void split_fused(pd_loader *load, const product *p, pd_tensor_name name, pd_matrix_source *sources) {
    uint32_t n_experts = load->config->experts.n_experts, n_outputs = p->shape.n_rows, n_inputs = p->shape.n_columns;
    pd_matrix_part part = pd_loader_get_part(load, name, (pd_shape){p->n_parts * n_outputs, n_inputs, n_experts});
    if (part.scales && load->config->fp8 == PD_FP8_PER_BLOCK && p->n_parts > 1 && n_outputs % PD_FP8_BLOCK)
        pd_loader_fail(load, PD_UNSUPPORTED, "the checkpoint's %s has blocks that hold both gates and ups", name.text);
    if (pd_loader_failed(load)) return;
    size_t bytes = pd_shape_size(p->shape) * pd_dtype_size(part.type);
    part.n_outputs = n_outputs;
    for (uint32_t i = 0; i < n_experts * p->n_parts; i++) {
        pd_loader_add_part(load, &sources[i / p->n_parts], part, name);
        part.data = (const char *)part.data + bytes;
        part.offset += bytes;
        if (part.scales) part.scales += pd_fp8_n_scales(load->config->fp8, n_outputs, n_inputs);
    }
}

static pd_matrix *load_stack(pd_loader *load, const product *p) {
    uint32_t n_experts = load->config->experts.n_experts;
    if (pd_loader_failed(load)) return NULL;
    pd_matrix_source *sources = malloc(n_experts * sizeof *sources);
    if (!sources) {
        (void)pd_fail_no_memory(&load->err);
        return NULL;
    }
    for (uint32_t expert = 0; expert < n_experts; expert++)
        sources[expert] = (pd_matrix_source){.n_inputs = p->shape.n_columns, .gated = p->n_parts == 2};
    pd_tensor_name fused = pd_loader_name(load, "%s.experts.%s", p->block, p->fused_name);
    if (pd_loader_has(load, fused))
        split_fused(load, p, fused, sources);
    else
        gather_modules(load, p, sources);
    pd_matrix *stack = pd_loader_submit(load, sources, n_experts, true);
    free(sources);
    return stack;
}

void pd_expert_weights_load(pd_loader *load, pd_layer_weights *layer) {
    const pd_tensor_names *names = load->config->family->names;
    uint32_t hidden = load->config->hidden_size, size = load->config->experts.expert_size;
    bool renamed = pd_loader_has(load, pd_loader_name(load, FUSED_BLOCK ".gate.weight"));
    const char *block = renamed ? FUSED_BLOCK : names->sparse_block;

    pd_shape router = {load->config->experts.n_experts, hidden, 0};
    layer->router =
        pd_loader_table(load, pd_loader_get(load, pd_loader_name(load, "%s.gate.weight", block), router), router);
    layer->mlp.input = load_stack(load, &(product){block, names->expert_input, "gate_up_proj", 2, {size, hidden, 0}});
    layer->mlp.output = load_stack(load, &(product){block, &names->expert_output, "down_proj", 1, {hidden, size, 0}});
}
