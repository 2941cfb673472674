/* The lists of modules that were, or were not, quantized are never read: each tensor's own type says so. Nor are the
 * scales of activations, which a device works out row by row if it rounds them at all. */
#include "model/quantization_config.h"

#include "base/math.h"

#include <string.h>

static bool is(pd_settings settings, const char *key, const char *fallback, const char *text) {
    return strcmp(pd_setting_text(settings, key, fallback), text) == 0;
}

static void refuse(pd_settings settings, const char *key, const char *supported) {
    const json_t *value = pd_setting(settings, key);
    if (!value) pd_settings_fail(settings, PD_INVALID, "%s is missing", key);
    pd_settings_fail(settings, PD_UNSUPPORTED, "%s \"%.64s\" is not supported (these are: %s)", key,
                     pd_setting_text(settings, key, ""), supported);
}

static pd_fp8_scaling read_blocks(pd_settings settings, const char *key) {
    const json_t *sides = pd_setting(settings, key);
    if (json_array_size(sides) != 2 || json_number_value(json_array_get(sides, 0)) != PD_FP8_BLOCK ||
        json_number_value(json_array_get(sides, 1)) != PD_FP8_BLOCK)
        pd_settings_fail(settings, PD_UNSUPPORTED, "%s must be [%d, %d]", key, PD_FP8_BLOCK, PD_FP8_BLOCK);
    return PD_FP8_PER_BLOCK;
}

static pd_fp8_scaling read_fp8(pd_settings settings) {
    if (!is(settings, "fmt", "e4m3", "e4m3")) refuse(settings, "fmt", "e4m3");
    if (!is(settings, "activation_scheme", "dynamic", "dynamic") && !is(settings, "activation_scheme", "", "static"))
        refuse(settings, "activation_scheme", "dynamic, static");
    return pd_setting(settings, "weight_block_size") ? read_blocks(settings, "weight_block_size") : PD_FP8_PER_OUTPUT;
}

/* ---------------------------------------------------------------- compressed-tensors */

/* Gives the settings under `key`, which may be absent. */
static pd_settings require_fp8(pd_settings parent, const char *key) {
    pd_settings numbers = pd_setting_object(parent, key);
    if (!numbers.object) return numbers;
    const char *type = pd_setting_text(numbers, "type", "int");
    uint32_t n_bits = pd_setting_count(numbers, "num_bits", 8, 1, 64);
    if (n_bits != 8 || strcmp(type, "float") != 0)
        pd_settings_fail(parent, PD_UNSUPPORTED, "%s of type %.32s with num_bits %u: only float with 8 is supported",
                         key, type, n_bits);
    if (!pd_setting_flag(numbers, "symmetric", true))
        pd_settings_fail(parent, PD_UNSUPPORTED, "%s must be symmetric", key);
    return numbers;
}

static void require_plain_storage(pd_settings settings) {
    if (!is(settings, "format", "float-quantized", "float-quantized") &&
        !is(settings, "format", "", "naive-quantized") && !is(settings, "format", "", "mixed-precision"))
        refuse(settings, "format", "float-quantized, naive-quantized");
}

static pd_fp8_scaling read_group(pd_settings group) {
    pd_settings weights = require_fp8(group, "weights");
    if (!weights.object) pd_settings_fail(group, PD_UNSUPPORTED, "one of config_groups quantizes no weights");
    require_fp8(group, "input_activations");
    require_fp8(group, "output_activations");
    require_plain_storage(group);
    if (is(weights, "strategy", "", "block")) return read_blocks(weights, "block_structure");
    if (!is(weights, "strategy", "", "tensor") && !is(weights, "strategy", "", "channel"))
        refuse(weights, "strategy", "tensor, channel, block");
    return PD_FP8_PER_OUTPUT;
}

static void refuse_rearranged_weights(pd_settings settings) {
    static const char *const keys[] = {"transform_config", "moe_sparsity_config"};
    for (size_t i = 0; i < PD_COUNT(keys); i++)
        if (json_object_size(pd_setting_object(settings, keys[i]).object))
            pd_settings_fail(settings, PD_UNSUPPORTED, "%s is not supported", keys[i]);
    if (!is(pd_setting_object(settings, "sparsity_config"), "format", "dense", "dense"))
        pd_settings_fail(settings, PD_UNSUPPORTED, "a sparsity_config whose format is not dense is not supported");
}

static pd_fp8_scaling read_compressed_tensors(pd_settings settings) {
    pd_settings groups = pd_setting_object(settings, "config_groups");
    pd_fp8_scaling scaling = PD_FP8_OFF;
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)groups.object, name, value) {
        pd_fp8_scaling own = read_group((pd_settings){value, settings.err});
        if (scaling && own != scaling)
            pd_settings_fail(settings, PD_UNSUPPORTED, "config_groups mixes the strategy block with another");
        scaling = own;
    }
    if (!scaling) pd_settings_fail(settings, PD_UNSUPPORTED, "config_groups is empty");
    require_plain_storage(settings);
    refuse_rearranged_weights(settings);
    pd_settings cache = require_fp8(settings, "kv_cache_scheme");
    if (!is(cache, "strategy", "tensor", "tensor"))
        pd_settings_fail(settings, PD_UNSUPPORTED, "kv_cache_scheme must have the strategy tensor");
    return scaling;
}

pd_fp8_scaling pd_quantization_config_read(pd_settings root) {
    pd_error cause = {0};
    pd_settings settings = {pd_setting_object(root, "quantization_config").object, &cause};
    if (json_object_size(settings.object) == 0) return PD_FP8_OFF;
    pd_fp8_scaling scaling = PD_FP8_OFF;
    if (is(settings, "quant_method", "", "fp8"))
        scaling = read_fp8(settings);
    else if (is(settings, "quant_method", "", "compressed-tensors"))
        scaling = read_compressed_tensors(settings);
    else
        refuse(settings, "quant_method", "fp8, compressed-tensors");
    if (cause.status != PD_OK) pd_settings_fail(root, cause.status, "quantization_config: %s", cause.message);
    return scaling;
}
