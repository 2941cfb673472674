#include "attention/cudnn/engines.h"

#include "base/math.h"

#include <stdio.h>
#include <string.h>

/* Later versions of cuDNN know more of both than our header does. */
enum { MAX_NOTES = 32, MAX_KNOBS = 16 };

static uint32_t notes_of(pd_desc_set *set, pd_desc engine) {
    static const uint32_t numerical[MAX_NOTES] = {
        [CUDNN_NUMERICAL_NOTE_TENSOR_CORE] = PD_SDPA_NOTE_TENSOR_CORES,
        [CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS] = PD_SDPA_NOTE_NARROWS_INPUTS,
        [CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION] = PD_SDPA_NOTE_NARROW_SUMS,
        [CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC] = PD_SDPA_NOTE_NONDETERMINISTIC,
        [CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP] = PD_SDPA_NOTE_STRICT_NAN,
    };
    static const uint32_t behavioural[MAX_NOTES] = {
        [CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION] = PD_SDPA_NOTE_COMPILES,
        [CUDNN_BEHAVIOR_NOTE_SUPPORTS_CUDA_GRAPH_NATIVE_API] = PD_SDPA_NOTE_NATIVE_GRAPHS,
    };
    uint32_t found[MAX_NOTES], notes = 0;
    int64_t count =
        pd_desc_get(set, engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, MAX_NOTES, found);
    for (int64_t i = 0; i < PD_MIN(count, MAX_NOTES); i++) notes |= found[i] < MAX_NOTES ? numerical[found[i]] : 0;
    count = pd_desc_get(set, engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, MAX_NOTES, found);
    for (int64_t i = 0; i < PD_MIN(count, MAX_NOTES); i++) notes |= found[i] < MAX_NOTES ? behavioural[found[i]] : 0;
    return notes;
}

/* As cuDNN's logs and errata name it: the engine's number, then each knob's number and value. */
static void write_name(pd_desc_set *set, pd_desc config, pd_desc engine, char *name, size_t size) {
    int64_t number = 0;
    pd_desc_get(set, engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &number);
    snprintf(name, size, "eng%d", (int)number);
    pd_desc knobs[MAX_KNOBS];
    for (int i = 0; i < MAX_KNOBS; i++) knobs[i] = pd_desc_new(set, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR);
    const int64_t count =
        pd_desc_get(set, config, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_TYPE_BACKEND_DESCRIPTOR, MAX_KNOBS, knobs);
    for (int64_t i = 0; i < PD_MIN(count, MAX_KNOBS); i++) {
        cudnnBackendKnobType_t kind = 0;
        int64_t value = 0;
        pd_desc_get(set, knobs[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1, &kind);
        pd_desc_get(set, knobs[i], CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1, &value);
        const size_t used = strlen(name);
        snprintf(name + used, size - used, "_k%d=%d", (int)kind, (int)value);
    }
}

static pd_status read_engine(pd_desc config, pd_sdpa_engine *out, pd_error *err) {
    pd_desc_set set = {0};
    int64_t workspace_bytes = 0;
    pd_desc engine = pd_desc_new(&set, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    pd_desc_get(&set, config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &engine);
    pd_desc_get(&set, config, CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &workspace_bytes);
    *out = (pd_sdpa_engine){.notes = notes_of(&set, engine), .workspace_bytes = (size_t)workspace_bytes};
    write_name(&set, config, engine, out->name, sizeof out->name);
    pd_desc_set_free(&set);
    return pd_desc_status(&set, err);
}

static int64_t ask(pd_desc_set *set, pd_desc graph, cudnnBackendHeurMode_t mode, pd_desc found[PD_SDPA_MAX_ENGINES]) {
    pd_desc heuristic = pd_desc_new(set, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    pd_desc_link(set, heuristic, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
    pd_desc_put(set, heuristic, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode);
    heuristic = pd_desc_finish(set, heuristic);
    int64_t count = pd_desc_get(set, heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, NULL);
    const int64_t room = PD_MIN(count, PD_SDPA_MAX_ENGINES);
    for (int64_t i = 0; i < room; i++) found[i] = pd_desc_new(set, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    if (room)
        count = pd_desc_get(set, heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, room, found);
    if (count == 0) pd_desc_check(set, CUDNN_STATUS_NOT_SUPPORTED_GRAPH_PATTERN);
    return PD_MIN(count, room);
}

static bool is_new(const pd_sdpa_engine *engines, uint32_t index) {
    for (uint32_t i = 0; i < index; i++)
        if (strcmp(engines[i].name, engines[index].name) == 0) return false;
    return true;
}

uint32_t pd_cudnn_list_engines(pd_desc_set *set, pd_desc graph, uint32_t heuristics, bool deterministic,
                               pd_desc configs[PD_SDPA_MAX_ENGINES], pd_sdpa_engine engines[PD_SDPA_MAX_ENGINES]) {
    static const cudnnBackendHeurMode_t modes[] = {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_B, CUDNN_HEUR_MODE_FALLBACK};
    pd_error reason = {0};
    uint32_t count = 0;
    for (size_t mode = 0; mode < PD_COUNT(modes) && pd_desc_status(set, NULL) == PD_OK; mode++) {
        if (!(heuristics >> mode & 1)) continue;
        pd_desc found[PD_SDPA_MAX_ENGINES];
        const int64_t n_found = ask(set, graph, modes[mode], found);
        for (int64_t i = 0; i < n_found && count < PD_SDPA_MAX_ENGINES; i++)
            if (read_engine(found[i], &engines[count], &reason) == PD_OK &&
                !(deterministic && engines[count].notes & PD_SDPA_NOTE_NONDETERMINISTIC) && is_new(engines, count))
                configs[count++] = found[i];
        /* The next mode may still know one. */
        if (set->failure.status != PD_UNSUPPORTED) continue;
        if (!reason.status) reason = set->failure;
        set->failure.status = PD_OK;
    }
    if (count == 0 && pd_desc_status(set, NULL) == PD_OK)
        pd_error_set(&set->failure, PD_UNSUPPORTED, "no engine can do this (%.400s)",
                     reason.status ? reason.message : "none is deterministic");
    return count;
}
