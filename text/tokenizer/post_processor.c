#include "text/tokenizer/post_processor.h"

#include "text/tokenizer/output.h"

#include <string.h>

typedef struct {
    pd_post_processor *processor;
    uint32_t id_bound;
} loading;

static pd_status add_id(const loading *l, const json_t *json, pd_tokens *side, pd_error *err) {
    json_int_t id = json_integer_value(json);
    if (!json_is_integer(json) || id < 0 || id >= l->id_bound)
        return pd_fail(err, PD_INVALID, "a special token's id is not in the vocabulary");
    return pd_id_output_put(&(pd_id_output){.tokens = side, .room = 1}, (int32_t)id, err);
}

static pd_status read_template(const loading *l, const json_t *stage, pd_error *err) {
    const json_t *items = json_object_get(stage, "single");
    size_t n_texts = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (json_object_get(item, "Sequence")) {
            n_texts++;
            continue;
        }
        pd_str name;
        PD_TRY(pd_field_text(json_object_get(item, "SpecialToken"), "id", &name, err));
        const json_t *ids =
            json_object_get(json_object_get(json_object_get(stage, "special_tokens"), name.data), "ids");
        if (!json_is_array(ids)) return pd_fail(err, PD_INVALID, "special_tokens has no ids for \"%s\"", name.data);
        for (size_t j = 0; j < json_array_size(ids); j++)
            PD_TRY(add_id(l, json_array_get(ids, j), n_texts ? &l->processor->after : &l->processor->before, err));
    }
    return n_texts == 1 ? PD_OK : pd_fail(err, PD_UNSUPPORTED, "\"single\" must hold the text exactly once");
}

static pd_status add_stage(void *context, const char *type, const json_t *stage, pd_error *err) {
    const loading *l = context;
    if (!strcmp(type, "ByteLevel")) return PD_OK; /* it only trims offsets */
    if (l->processor->before.count || l->processor->after.count)
        return pd_fail(err, PD_UNSUPPORTED, "a second stage that adds tokens is not supported");
    if (!strcmp(type, "TemplateProcessing")) return read_template(l, stage, err);
    if (strcmp(type, "RobertaProcessing") != 0 && strcmp(type, "BertProcessing") != 0)
        return pd_fail_unknown_stage(err);
    PD_TRY(add_id(l, json_array_get(json_object_get(stage, "cls"), 1), &l->processor->before, err));
    return add_id(l, json_array_get(json_object_get(stage, "sep"), 1), &l->processor->after, err);
}

pd_status pd_post_processor_load(const json_t *root, uint32_t id_bound, pd_post_processor *out, pd_error *err) {
    return pd_visit_stages(root, "post_processor", "processors", add_stage, &(loading){out, id_bound}, err);
}

void pd_post_processor_free(pd_post_processor *processor) {
    pd_tokens_free(&processor->before);
    pd_tokens_free(&processor->after);
}
