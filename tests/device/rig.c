#include "tests/device/rig.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PRINTED_REPORTS = 24 };

typedef struct {
    void *data;
    size_t bytes;
} growing;

pd_device *rig;
pd_rng rig_rng;

static char case_name[256];
static unsigned n_reports;
static growing staging, converted;

static void release(void) {
    pd_device_close(rig);
    rig = NULL;
    free(converted.data);
    staging = converted = (growing){0};
}

size_t rig_setting(const char *variable, const char *const *names, size_t n_names) {
    const char *value = getenv(variable);
    if (!value) return 0;
    for (size_t i = 0; i < n_names; i++)
        if (strcmp(value, names[i]) == 0) return i;
    FAIL("%s cannot be \"%s\"", variable, value);
}

static void open_device(uint32_t n_threads, bool deterministic) {
    static const char *const kinds[] = {"cpu", "cuda"}, *const types[] = {"bfloat16", "float16"};
    pd_device_config config = {
        .kind = rig_setting("PD_TEST_DEVICE", kinds, PD_COUNT(kinds)) ? PD_DEVICE_CUDA : PD_DEVICE_CPU,
        .dtype = rig_setting("PD_TEST_DTYPE", types, PD_COUNT(types)) ? PD_F16 : PD_BF16,
        .n_threads = n_threads,
        .deterministic = deterministic,
    };
    release(); /* a test that failed has left its device open */
    pd_status status = pd_device_open(&config, &rig, &check_error);
    if ((status == PD_UNAVAILABLE || status == PD_UNSUPPORTED) && config.kind == PD_DEVICE_CUDA)
        check_skip(check_error.message);
    CHECK_OK(status);
    rig_rng = (pd_rng){.seed = 1};
    n_reports = 0;
    *case_name = '\0';
}

void rig_open(void) { open_device(0, false); }
void rig_open_with_threads(uint32_t n_threads) { open_device(n_threads, false); }
void rig_open_deterministic(void) { open_device(0, true); }

void rig_reserve(pd_device_limits limits) {
    CHECK_OK(rig->ops->finish_loading(rig, &check_error));
    CHECK_OK(rig->ops->reserve(rig, &limits, &check_error));
}

void rig_close(void) {
    CHECK_OK(rig->ops->sync(rig, &check_error));
    check_context("%s", rig->description);
    release();
    if (n_reports) FAIL("%u checks were wrong", n_reports);
}

void rig_case(const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(case_name, sizeof case_name, format, args);
    va_end(args);
    check_context("%s", case_name);
}

void rig_report(const char *format, ...) {
    if (n_reports++ >= MAX_PRINTED_REPORTS) return;
    va_list args;
    va_start(args, format);
    printf("  [%s] ", case_name);
    vprintf(format, args);
    putchar('\n');
    va_end(args);
}

bool rig_refused(pd_status status) {
    if (status == PD_UNSUPPORTED && rig_is_gpu()) {
        printf("  [%s] refused: %s\n", case_name, check_error.message);
        return true;
    }
    CHECK_OK(status);
    return false;
}

void *rig_alloc(size_t bytes) {
    void *memory = NULL;
    CHECK_OK(rig->ops->alloc(rig, bytes, &memory, &check_error));
    return memory;
}

void *rig_put(const void *host, size_t bytes) {
    void *memory = rig_alloc(bytes);
    rig->ops->write(rig, memory, host, bytes);
    return memory;
}

const void *rig_get(const void *from, size_t bytes) {
    if (bytes > staging.bytes) {
        staging.bytes = PD_MAX(bytes, 2 * staging.bytes);
        CHECK_OK(rig->ops->alloc_host(rig, staging.bytes, &staging.data, &check_error));
    }
    if (bytes) rig->ops->download(rig, staging.data, from, bytes);
    CHECK_OK(rig->ops->sync(rig, &check_error));
    return staging.data;
}

static void *conversion_space(size_t bytes) {
    if (bytes >= converted.bytes) {
        free(converted.data);
        converted = (growing){malloc(bytes + 1), bytes + 1};
    }
    CHECK(converted.data);
    return converted.data;
}

void rig_poison(void *to, size_t bytes) {
    static char ones[1 << 20];
    if (!*ones) memset(ones, 0xff, sizeof ones);
    for (size_t done = 0; done < bytes; done += sizeof ones)
        rig->ops->write(rig, (char *)to + done, ones, PD_MIN(bytes - done, sizeof ones));
}

void rig_round(float *values, size_t count, pd_dtype type) {
    float narrow[256];
    for (size_t done = 0; done < count && type != PD_F32; done += PD_COUNT(narrow)) {
        size_t n = PD_MIN(count - done, PD_COUNT(narrow));
        pd_from_f32(narrow, type, values + done, n);
        pd_to_f32(values + done, narrow, type, n);
    }
}

float *rig_random(size_t count, float mean, float deviation, pd_dtype type) {
    float *values = check_alloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = mean + (2 * pd_rng_unit(&rig_rng) - 1) * sqrtf(3) * deviation;
    rig_round(values, count, type);
    return values;
}

void rig_write_activations(void *to, const float *values, size_t count) {
    void *narrow = conversion_space(rig_bytes(count));
    pd_from_f32(narrow, rig->activation_type, values, count);
    rig->ops->write(rig, to, narrow, rig_bytes(count));
}

void *rig_put_activations(const float *values, size_t count) {
    void *memory = rig_alloc(rig_bytes(count));
    rig_write_activations(memory, values, count);
    return memory;
}

const float *rig_get_floats(const void *from, pd_dtype type, size_t count) {
    const void *stored = rig_get(from, count * pd_dtype_size(type));
    if (type == PD_F32) return stored;
    float *values = conversion_space(count * sizeof *values);
    pd_to_f32(values, stored, type, count);
    return values;
}

double rig_tolerance(pd_dtype type) {
    static const double tolerances[] = {[PD_F32] = 1e-5, [PD_F16] = 0x1p-9, [PD_BF16] = 0x1p-6, [PD_FP8_E4M3] = 0x1p-4};
    return tolerances[type];
}

void rig_compare(rig_tally *tally, size_t row, size_t column, double got, double want, double allowed) {
    tally->n_seen++;
    if (got == want || fabs(got - want) <= allowed) return;
    if (!tally->n_wrong++) {
        tally->first_row = row, tally->first_column = column;
        tally->got = got, tally->want = want, tally->allowed = allowed;
    }
    tally->last_row = row, tally->last_column = column;
}

void rig_conclude(const rig_tally *t) {
    if (!t->n_seen) rig_report("nothing of %s was compared", t->name);
    if (t->n_wrong)
        rig_report("%s[%zu][%zu] is %.7g, not %.7g +- %.2g; %zu of %zu are wrong, the last at [%zu][%zu]", t->name,
                   t->first_row, t->first_column, t->got, t->want, t->allowed, t->n_wrong, t->n_seen, t->last_row,
                   t->last_column);
}

void rig_expect(const char *name, const void *got, const double *want, size_t n_rows, size_t width, double tolerance) {
    const float *values = rig_get_floats(got, rig->activation_type, n_rows * width);
    rig_tally tally = {.name = name};
    for (size_t i = 0; i < n_rows * width; i++)
        rig_compare(&tally, i / width, i % width, values[i], want[i], tolerance * (1 + fabs(want[i])));
    rig_conclude(&tally);
}

void rig_expect_poison(const char *name, const void *from, size_t bytes) {
    const unsigned char *got = rig_get(from, bytes);
    for (size_t i = 0; i < bytes; i++) {
        if (got[i] == 0xff) continue;
        rig_report("byte %zu of %s was overwritten", i, name);
        return;
    }
}
