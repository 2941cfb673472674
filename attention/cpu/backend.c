/* The CPU's back end: which engines there are for a description, and in what order. */
#include "attention/cpu/engine.h"
#include "device/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_WORKSPACE_BYTES 0x1p46

/* An engine's variant is its multiplier's number, plus TWO_SWEEPS if it takes them. It is all that a saved plan holds.
 */
enum { TWO_SWEEPS = PD_CPU_N_MULTIPLIERS, N_VARIANTS = 2 * TWO_SWEEPS };

typedef struct {
    pd_cpu_engine engines[N_VARIANTS];
} candidates;

static bool fits_bf16(pd_sdpa_type type) { return type == PD_SDPA_BF16 || pd_sdpa_is_fp8(type); }

static bool narrows(uint32_t variant) { return variant % TWO_SWEEPS != PD_CPU_F32; }

static bool has_variant(const pd_cpu_platform *platform, const pd_sdpa_desc *d, uint32_t variant) {
    const bool backward = d->pass == PD_SDPA_BACKWARD;
    const bool may_narrow =
        !d->invariant && fits_bf16(d->type) && fits_bf16(d->kv_type) && (!backward || fits_bf16(d->out_type));
    if (variant >= (backward ? N_VARIANTS : TWO_SWEEPS) || (narrows(variant) && !may_narrow)) return false;
    const pd_cpu_multiplier *multiplier = &platform->multipliers[variant % TWO_SWEEPS];
    return multiplier->products && (!multiplier->enable || multiplier->enable());
}

static uint8_t variant_of(const pd_cpu_engine *engine) {
    return (uint8_t)(engine->multiplier - engine->platform->multipliers) + (engine->two_sweeps ? TWO_SWEEPS : 0);
}

static pd_status make_engine(pd_cpu_platform *platform, const pd_sdpa_desc *desc, uint32_t variant, pd_cpu_engine *out,
                             pd_error *err) {
    if (desc->compute_type != PD_SDPA_F32)
        return pd_fail(err, PD_UNSUPPORTED, "the CPU keeps its sums in float32, and has no other compute type");
    const uint32_t n_threads = pd_cpu_n_threads(platform->device);
    *out = (pd_cpu_engine){.platform = platform,
                           .desc = desc,
                           .multiplier = &platform->multipliers[variant % TWO_SWEEPS],
                           .n_workers = desc->sm_limit ? PD_MIN(n_threads, (uint32_t)desc->sm_limit) : n_threads,
                           .two_sweeps = variant >= TWO_SWEEPS};
    const double bytes = desc->pass == PD_SDPA_FORWARD ? pd_cpu_forward_workspace(out) : pd_cpu_backward_workspace(out);
    if (bytes > MAX_WORKSPACE_BYTES) return pd_fail(err, PD_UNSUPPORTED, "the workspace would be %.3g bytes", bytes);
    out->workspace_bytes = (size_t)bytes;
    return PD_OK;
}

static double cost_of(const pd_cpu_engine *engine) {
    return engine->multiplier->cost * (engine->desc->pass == PD_SDPA_BACKWARD ? pd_cpu_backward_cost(engine) : 1);
}

static int compare_costs(const void *a, const void *b) {
    const double first = cost_of(a), second = cost_of(b);
    return first == second ? variant_of(a) - variant_of(b) : first < second ? -1 : 1;
}

static pd_sdpa_engine summary_of(const pd_cpu_engine *engine) {
    const char *sweeps = engine->desc->pass == PD_SDPA_FORWARD ? "" : engine->two_sweeps ? "-two-sweeps" : "-one-sweep";
    pd_sdpa_engine summary = {.notes = narrows(variant_of(engine)) ? PD_SDPA_NOTE_NARROWS_INPUTS : 0,
                              .workspace_bytes = engine->workspace_bytes};
    snprintf(summary.name, sizeof summary.name, "flash-%s-%s%s", engine->platform->kernel->name,
             engine->multiplier->name, sweeps);
    return summary;
}

/* Both heuristics rank all engines. The fallbacks are those that multiply in float32. */
static pd_status describe(pd_sdpa_platform *base, const pd_sdpa_desc *desc, uint32_t heuristics, void **graph,
                          pd_sdpa_engine engines[PD_SDPA_MAX_ENGINES], uint32_t *n_engines, pd_error *err) {
    pd_cpu_platform *platform = (pd_cpu_platform *)base;
    candidates found = {0};
    uint32_t n = 0;
    for (uint32_t variant = 0; variant < N_VARIANTS; variant++) {
        if (heuristics == PD_SDPA_HEURISTIC_FALLBACK && narrows(variant)) continue;
        if (has_variant(platform, desc, variant) &&
            make_engine(platform, desc, variant, &found.engines[n], err) == PD_OK)
            n++;
    }
    if (!n) return PD_UNSUPPORTED;
    qsort(found.engines, n, sizeof *found.engines, compare_costs);
    for (uint32_t i = 0; i < n; i++) engines[i] = summary_of(&found.engines[i]);
    candidates *kept = malloc(sizeof *kept);
    if (!kept) return pd_fail_no_memory(err);
    *kept = found;
    *graph = kept;
    *n_engines = n;
    return PD_OK;
}

static pd_status keep_engine(pd_cpu_engine engine, void **kernel, pd_error *err) {
    pd_cpu_engine *kept = malloc(sizeof *kept);
    if (!kept) return pd_fail_no_memory(err);
    *kept = engine;
    *kernel = kept;
    return PD_OK;
}

static pd_status build(void *graph, uint32_t engine, void **kernel, pd_error *err) {
    return keep_engine(((const candidates *)graph)->engines[engine], kernel, err);
}

static pd_status save(const void *kernel, pd_buf *out, pd_error *err) {
    (void)err;
    pd_buf_append(out, &(uint8_t){variant_of(kernel)}, 1);
    return PD_OK;
}

static pd_status load(pd_sdpa_platform *base, const pd_sdpa_desc *desc, pd_str saved, void **kernel, pd_error *err) {
    pd_cpu_platform *platform = (pd_cpu_platform *)base;
    if (saved.size != 1 || !has_variant(platform, desc, (uint8_t)saved.data[0]))
        return pd_fail(err, PD_INVALID, "the saved plan names no engine of this CPU");
    pd_cpu_engine engine;
    PD_TRY(make_engine(platform, desc, (uint8_t)saved.data[0], &engine, err));
    return keep_engine(engine, kernel, err);
}

static size_t workspace_bytes(const void *kernel) { return ((const pd_cpu_engine *)kernel)->workspace_bytes; }

static pd_status execute(const void *kernel, const pd_sdpa_args *args, void *workspace, pd_sdpa_stream stream,
                         pd_error *err) {
    (void)stream;
    const pd_cpu_engine *engine = kernel;
    pd_flash_call call;
    PD_TRY(pd_flash_call_init(&call, engine->desc, args, err));
    (engine->desc->pass == PD_SDPA_FORWARD ? pd_cpu_forward : pd_cpu_backward)(engine, &call, workspace);
    return PD_OK;
}

const pd_sdpa_backend_ops pd_cpu_sdpa_backend = {
    .id = PD_SDPA_NATIVE,
    .describe = describe,
    .free_graph = free,
    .build = build,
    .save = save,
    .load = load,
    .free_kernel = free,
    .workspace_bytes = workspace_bytes,
    .execute = execute,
};
