#include "model/rope_config.h"

#include "model/family.h"

#include <math.h>
#include <string.h>

#define MAX_FACTOR 1e6
#define MAX_THETA 1e15

static double yarn_gain(double factor, double slope) { return factor <= 1 ? 1 : 0.1 * slope * log(factor) + 1; }

static void read_yarn(pd_settings rope, uint32_t max_positions, pd_rope *out) {
    out->factor = pd_setting_number(rope, "factor", (double)max_positions / out->original_positions, 1, MAX_FACTOR);
    double slope = pd_setting_number(rope, "mscale", 0, 0, 1e3);
    double base_slope = pd_setting_number(rope, "mscale_all_dim", 0, 0, 1e3);
    double gain = slope > 0 && base_slope > 0 ? yarn_gain(out->factor, slope) / yarn_gain(out->factor, base_slope)
                                              : yarn_gain(out->factor, 1);
    out->gain = pd_setting_number(rope, "attention_factor", gain, 1e-6, MAX_FACTOR);
    out->beta_fast = pd_setting_number(rope, "beta_fast", 32, 1e-6, MAX_FACTOR);
    out->beta_slow = pd_setting_number(rope, "beta_slow", 1, 1e-6, MAX_FACTOR);
    out->truncate = pd_setting_flag(rope, "truncate", true);
}

static void read_llama3(pd_settings rope, pd_rope *out) {
    out->factor = pd_setting_number(rope, "factor", NAN, 1, MAX_FACTOR);
    out->low_freq_factor = pd_setting_number(rope, "low_freq_factor", NAN, 1e-6, MAX_FACTOR);
    out->high_freq_factor = pd_setting_number(rope, "high_freq_factor", NAN, out->low_freq_factor, MAX_FACTOR);
}

static void refuse_partial_rotation(pd_settings settings) {
    if (pd_setting_number(settings, "partial_rotary_factor", 1, 0, 1) != 1)
        pd_settings_fail(settings, PD_UNSUPPORTED, "partial_rotary_factor other than 1 is not supported");
}

static pd_rope read_rope(pd_settings model, pd_settings rope, double theta, uint32_t max_positions) {
    static const char original_key[] = "original_max_position_embeddings";
    pd_rope out = {.kind = PD_ROPE_DEFAULT, .factor = 1, .gain = 1};
    out.theta = pd_setting_number(rope, "rope_theta", theta, 1.001, MAX_THETA);
    out.original_positions = pd_setting_count(pd_setting(model, original_key) ? model : rope, original_key,
                                              max_positions, 1, PD_MAX_POSITIONS);
    refuse_partial_rotation(rope);
    const char *type = pd_setting_text(rope, "rope_type", pd_setting_text(rope, "type", "default"));
    if (strcmp(type, "linear") == 0) {
        out.kind = PD_ROPE_LINEAR;
        out.factor = pd_setting_number(rope, "factor", NAN, 1, MAX_FACTOR);
    } else if (strcmp(type, "llama3") == 0) {
        out.kind = PD_ROPE_LLAMA3;
        read_llama3(rope, &out);
    } else if (strcmp(type, "yarn") == 0) {
        out.kind = PD_ROPE_YARN;
        read_yarn(rope, max_positions, &out);
    } else if (strcmp(type, "default") != 0) {
        pd_settings_fail(rope, PD_UNSUPPORTED,
                         "rope_type \"%.64s\" is not supported (these are: default, linear, llama3, yarn)", type);
    }
    return out;
}

/* As in vLLM. The max_position_embeddings of a llama3 model counts the stretch already. */
static uint32_t stretched_context(const pd_rope *rope, uint32_t max_positions) {
    double stretched = rope->kind == PD_ROPE_LINEAR ? max_positions * rope->factor
                       : rope->kind == PD_ROPE_YARN ? rope->original_positions * rope->factor
                                                    : 0;
    return (uint32_t)fmin(fmax(stretched, max_positions), PD_MAX_POSITIONS);
}

void pd_rope_config_read(pd_settings model, pd_model_config *config) {
    refuse_partial_rotation(model);
    pd_settings parameters = pd_setting_object(model, "rope_parameters");
    pd_settings full = pd_setting_object(parameters, "full_attention");
    pd_settings windowed = pd_setting_object(parameters, "sliding_attention");
    if (!full.object) full = parameters;

    /* A rope_scaling that was added to a newer file wins, and keeps that file's theta. */
    pd_settings scaling = pd_setting_object(model, "rope_scaling");
    double theta =
        pd_setting_number(pd_setting(full, "rope_theta") ? full : model, "rope_theta", 1e4, 1.001, MAX_THETA);
    pd_rope *ropes = config->ropes;
    ropes[PD_LAYER_FULL] =
        read_rope(model, json_object_size(scaling.object) ? scaling : full, theta, config->max_positions);

    if (config->family->windows == PD_WINDOW_PATTERN) {
        theta = pd_setting_number(model, "rope_local_base_freq", 1e4, 1.001, MAX_THETA);
        ropes[PD_LAYER_WINDOWED] = read_rope(model, windowed, theta, config->max_positions);
    } else {
        ropes[PD_LAYER_WINDOWED] = ropes[PD_LAYER_FULL];
        config->max_positions = stretched_context(&ropes[PD_LAYER_FULL], config->max_positions);
    }
}
