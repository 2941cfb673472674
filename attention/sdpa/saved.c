#include "attention/sdpa/saved.h"

#include "attention/sdpa/desc.h"
#include "base/checksum.h"
#include "base/file.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

enum { FORMAT_VERSION = 2, IDENTITY_BYTES = 192, MAX_FILE_BYTES = 64 << 20 };

static const char magic[8] = "PDPLAN";

typedef struct {
    char magic[sizeof magic];
    uint32_t version, asked_for;
    uint64_t checksum;
    pd_sdpa_desc desc;
    char identity[IDENTITY_BYTES];
    char engine_name[96];
    uint32_t backend, notes;
} header;

_Static_assert(sizeof(header) == 992, "a change to the header needs a new format version");

static void write_identity(const pd_sdpa_platform *platform, char out[IDENTITY_BYTES]) {
    memset(out, 0, IDENTITY_BYTES);
    snprintf(out, IDENTITY_BYTES, "paged " PD_VERSION ", %s", platform->identity);
}

static uint64_t checksum_of(pd_str saved) {
    return pd_checksum(saved.data + offsetof(header, desc), saved.size - offsetof(header, desc));
}

/* ---------------------------------------------------------------- keys */

pd_sdpa_key pd_sdpa_make_key(const pd_sdpa_platform *platform, const pd_sdpa_desc *desc, pd_sdpa_backend backend) {
    struct {
        pd_sdpa_desc desc;
        char identity[IDENTITY_BYTES];
        uint64_t backend, half;
    } text = {.desc = *desc, .backend = backend};
    write_identity(platform, text.identity);
    pd_sdpa_key key;
    for (; text.half < 2; text.half++) {
        const uint64_t hash = pd_checksum(&text, sizeof text);
        memcpy(key.bytes + text.half * sizeof hash, &hash, sizeof hash);
    }
    return key;
}

pd_sdpa_status pd_sdpa_key_of(pd_sdpa_context *context, const pd_sdpa_desc *desc, pd_sdpa_backend backend,
                              pd_sdpa_key *out) {
    PD_SDPA_NEED(context);
    PD_SDPA_NEED(out);
    pd_sdpa_desc complete;
    pd_sdpa_status status = pd_sdpa_validate(desc, &complete);
    if (status == PD_SDPA_OK) *out = pd_sdpa_make_key(context->platform, &complete, backend);
    return status;
}

/* ---------------------------------------------------------------- bytes */

static pd_status serialise(const pd_sdpa_plan *plan, pd_buf *out, pd_error *err) {
    const pd_sdpa_engine *engine = pd_sdpa_selected(plan);
    if (!engine) return pd_fail(err, PD_INVALID, "the plan has no selected engine to save");
    header head = {.version = FORMAT_VERSION,
                   .asked_for = plan->asked_for,
                   .desc = plan->desc,
                   .backend = engine->backend,
                   .notes = engine->notes};
    memcpy(head.magic, magic, sizeof magic);
    write_identity(plan->platform, head.identity);
    snprintf(head.engine_name, sizeof head.engine_name, "%s", engine->name);
    pd_buf_append(out, &head, sizeof head);
    PD_TRY(plan->backend->save(plan->kernel, out, err));
    if (out->failed) return pd_fail_no_memory(err);
    head.checksum = checksum_of(pd_buf_str(out));
    memcpy(out->data, &head, sizeof head);
    return PD_OK;
}

static pd_status read_header(pd_str saved, header *head, pd_error *err) {
    if (saved.size < sizeof *head || memcmp(saved.data, magic, sizeof magic) != 0)
        return pd_fail(err, PD_INVALID, "this is not a saved plan");
    memcpy(head, saved.data, sizeof *head);
    if (head->version != FORMAT_VERSION)
        return pd_fail(err, PD_INVALID, "the plan has format version %u, and this library reads %d", head->version,
                       FORMAT_VERSION);
    if (head->checksum != checksum_of(saved) || !pd_sdpa_backend_name(head->asked_for))
        return pd_fail(err, PD_INVALID, "the saved plan is damaged");
    return pd_sdpa_complete(&head->desc, err);
}

/* NULL if the kernel cannot be trusted or used here. */
static pd_sdpa_plan *restore(pd_sdpa_platform *platform, const header *head, pd_str saved) {
    char identity[IDENTITY_BYTES];
    write_identity(platform, identity);
    if (memcmp(identity, head->identity, sizeof identity) != 0) return NULL;
    pd_sdpa_engine engine = {.backend = head->backend, .notes = head->notes};
    memcpy(engine.name, head->engine_name, sizeof engine.name - 1);
    const pd_str kernel = {saved.data + sizeof *head, saved.size - sizeof *head};
    pd_sdpa_plan *plan = NULL;
    pd_sdpa_plan_restore(platform, &head->desc, head->asked_for, &engine, kernel, &plan, NULL);
    return plan;
}

pd_sdpa_status pd_sdpa_save(const pd_sdpa_plan *plan, void **bytes, size_t *size) {
    PD_SDPA_NEED(plan);
    PD_SDPA_NEED(bytes);
    PD_SDPA_NEED(size);
    pd_buf saved = {0};
    pd_status status = serialise(plan, &saved, pd_sdpa_error());
    if (status != PD_OK) pd_buf_free(&saved);
    *bytes = saved.data;
    *size = saved.size;
    return pd_sdpa_result(status);
}

static pd_status load(pd_sdpa_platform *platform, pd_str saved, pd_sdpa_plan **out, bool *rebuilt, pd_error *err) {
    header head;
    PD_TRY(read_header(saved, &head, err));
    *out = restore(platform, &head, saved);
    if (rebuilt) *rebuilt = !*out;
    return *out ? PD_OK : pd_sdpa_plan_build(platform, &head.desc, head.asked_for, out, err);
}

pd_sdpa_status pd_sdpa_load(pd_sdpa_context *context, const void *bytes, size_t size, pd_sdpa_plan **out,
                            bool *rebuilt) {
    PD_SDPA_NEED(out);
    *out = NULL;
    PD_SDPA_NEED(context);
    PD_SDPA_NEED(bytes);
    return pd_sdpa_result(load(context->platform, (pd_str){bytes, size}, out, rebuilt, pd_sdpa_error()));
}

/* ---------------------------------------------------------------- folders */

static bool path_for(const char *dir, pd_sdpa_key key, char path[PATH_MAX]) {
    uint64_t halves[2];
    memcpy(halves, key.bytes, sizeof halves);
    return snprintf(path, PATH_MAX, "%s/%016" PRIx64 "%016" PRIx64 ".plan", dir, halves[0], halves[1]) < PATH_MAX;
}

void pd_sdpa_write_to(const char *dir, const pd_sdpa_plan *plan) {
    char path[PATH_MAX];
    pd_buf saved = {0};
    if (path_for(dir, pd_sdpa_make_key(plan->platform, &plan->desc, plan->asked_for), path) &&
        serialise(plan, &saved, NULL) == PD_OK && pd_make_dirs(dir, 0700, NULL) == PD_OK)
        pd_file_replace(path, saved.data, saved.size, NULL);
    pd_buf_free(&saved);
}

pd_sdpa_plan *pd_sdpa_read_from(const char *dir, pd_sdpa_platform *platform, const pd_sdpa_desc *desc,
                                pd_sdpa_backend backend) {
    char path[PATH_MAX];
    pd_buf saved = {0};
    header head;
    pd_sdpa_plan *plan = NULL;
    if (path_for(dir, pd_sdpa_make_key(platform, desc, backend), path) &&
        pd_file_read(path, MAX_FILE_BYTES, &saved, NULL) == PD_OK &&
        read_header(pd_buf_str(&saved), &head, NULL) == PD_OK && head.asked_for == backend &&
        pd_sdpa_same(&head.desc, desc))
        plan = restore(platform, &head, pd_buf_str(&saved));
    pd_buf_free(&saved);
    return plan;
}
