#include "tests/device/reference.h"

#include <math.h>

enum { MAX_ROWS = 37, MAX_DIM = 256, N_PAGES = 5, N_OWNERS = MAX_ROWS };

typedef struct {
    pd_kv_format format;
    uint32_t n_q_heads, n_rows;
    bool normalises, rotates;
} store_case;

typedef struct {
    pd_store_kv_op op;
    ref_norm q_norm, k_norm;
    float *qkv, frequencies[MAX_DIM / 2];
    int32_t positions[MAX_ROWS], pages[MAX_ROWS], owners[MAX_ROWS];
    size_t width, pool_count;
} fixture;

/* Every seventh row is padding. The others get slots of their own, at positions up to 131,072. */
static void place_rows(fixture *f, const store_case *c) {
    uint32_t page_tokens = c->format.page_tokens;
    for (uint32_t row = 0; row < c->n_rows; row++) {
        uint32_t slot = (row * 11 + 3) % (N_PAGES * page_tokens);
        uint32_t page_in_sequence = row % 2 ? pd_rng_below(&rig_rng, 131072 / page_tokens) : 0;
        f->pages[row] = row % 7 == 6 ? -1 : (int32_t)(slot / page_tokens);
        f->positions[row] = (int32_t)(page_in_sequence * page_tokens + slot % page_tokens);
        f->owners[row] = N_OWNERS - 1 - (int32_t)row;
    }
}

static fixture *set_up(const store_case *c) {
    uint32_t dim = c->format.head_dim;
    bool scaled = c->format.type == PD_FP8_E4M3;
    rig_case("rows=%u heads=%u/%u dim=%u page=%u %s norm=%d rope=%d", c->n_rows, c->n_q_heads, c->format.n_heads, dim,
             c->format.page_tokens, pd_dtype_name(c->format.type), c->normalises, c->rotates);
    fixture *f = check_alloc(1, sizeof *f);
    f->width = (size_t)(c->n_q_heads + 2 * c->format.n_heads) * dim;
    f->pool_count = (size_t)N_PAGES * c->format.n_heads * c->format.page_tokens * dim;
    f->qkv = rig_random(c->n_rows * f->width, 0, c->normalises ? 2 : 1, rig->activation_type);
    f->q_norm = ref_norm_new(c->normalises ? PD_NORM_RMS : PD_NORM_NONE, false, dim);
    f->k_norm = ref_norm_new(c->normalises ? PD_NORM_RMS : PD_NORM_NONE, false, dim);
    for (uint32_t i = 0; i < dim / 2; i++) f->frequencies[i] = powf(10000, -2 * (float)i / (float)dim);
    place_rows(f, c);
    size_t pool_bytes = f->pool_count * pd_dtype_size(c->format.type);
    f->op = (pd_store_kv_op){
        .q = rig_alloc(rig_bytes((size_t)(c->n_rows + 1) * c->n_q_heads * dim)),
        .layer = {rig_alloc(pool_bytes), rig_alloc(pool_bytes), scaled ? 0.5F : 1, scaled ? 0.125F : 1},
        .format = c->format,
        .q_norm = f->q_norm.on_device,
        .k_norm = f->k_norm.on_device,
        .frequencies = c->rotates ? rig_put(f->frequencies, sizeof f->frequencies) : NULL,
        .rotation_gain = c->rotates ? 1.125F : 1,
        .positions = rig_put(f->positions, sizeof f->positions),
        .pages = rig_put(f->pages, sizeof f->pages),
        .owners = rig_put(f->owners, sizeof f->owners),
        .faults = rig_alloc(sizeof(int32_t[N_OWNERS])),
        .n_rows = c->n_rows,
        .n_q_heads = c->n_q_heads,
    };
    rig_poison(f->op.q, rig_bytes((size_t)(c->n_rows + 1) * c->n_q_heads * dim));
    rig_poison(f->op.layer.keys, pool_bytes);
    rig_poison(f->op.layer.values, pool_bytes);
    return f;
}

/* Heads are numbered through Q, K and V. The angle is a product of floats, as in transformers. */
static void reference_head(const fixture *f, size_t row, size_t head, double *out) {
    uint32_t dim = f->op.format.head_dim;
    for (size_t i = 0; i < dim; i++) out[i] = f->qkv[row * f->width + head * dim + i];
    if (head >= f->op.n_q_heads + f->op.format.n_heads) return;
    ref_normalize(head < f->op.n_q_heads ? &f->q_norm : &f->k_norm, out, dim);
    for (uint32_t i = 0; i < dim / 2 && f->op.frequencies; i++) {
        double angle = (float)f->positions[row] * f->frequencies[i], x = out[i], y = out[i + dim / 2];
        out[i] = f->op.rotation_gain * (x * cos(angle) - y * sin(angle));
        out[i + dim / 2] = f->op.rotation_gain * (y * cos(angle) + x * sin(angle));
    }
}

static void expect_queries(const fixture *f) {
    size_t dim = f->op.format.head_dim, width = f->op.n_q_heads * dim;
    const float *got = rig_get_floats(f->op.q, rig->activation_type, f->op.n_rows * width);
    rig_tally tally = {.name = "q"};
    for (size_t row = 0; row < f->op.n_rows; row++) {
        for (size_t head = 0; head < f->op.n_q_heads && f->pages[row] >= 0; head++) {
            double want[MAX_DIM];
            reference_head(f, row, head, want);
            for (size_t i = 0; i < dim; i++)
                rig_compare(&tally, row, head * dim + i, got[row * width + head * dim + i], want[i],
                            rig_tolerance(rig->activation_type) * (1 + fabs(want[i])));
        }
    }
    rig_conclude(&tally);
    rig_expect_poison("what follows q", (char *)f->op.q + rig_bytes(f->op.n_rows * width), rig_bytes(width));
}

static double stored_value(double value, pd_dtype type, float scale) {
    if (!isfinite(value) || (type == PD_F16 && fabs(value) >= 65520)) return 0;
    return type == PD_FP8_E4M3 ? fmax(-PD_FP8_MAX, fmin(value / scale, PD_FP8_MAX)) * scale : value;
}

static void expect_pool(const fixture *f, const char *name, const void *pool, float scale, size_t first_head) {
    const pd_kv_format *format = &f->op.format;
    size_t dim = format->head_dim, n_written = 0;
    const float *got = rig_get_floats(pool, format->type, f->pool_count);
    double tolerance = rig_tolerance(rig->activation_type) + rig_tolerance(format->type);
    rig_tally tally = {.name = name};
    for (size_t row = 0; row < f->op.n_rows; row++) {
        for (size_t head = 0; head < format->n_heads && f->pages[row] >= 0; head++) {
            size_t slot = ((size_t)f->pages[row] * format->n_heads + head) * format->page_tokens +
                          (size_t)f->positions[row] % format->page_tokens;
            double exact[MAX_DIM];
            reference_head(f, row, first_head + head, exact);
            for (size_t i = 0; i < dim; i++) {
                double want = stored_value(exact[i], format->type, scale);
                rig_compare(&tally, row, head * dim + i, (double)got[slot * dim + i] * scale, want,
                            want == 0 ? 0 : tolerance * (1 + fabs(want)));
            }
        }
    }
    rig_conclude(&tally);
    for (size_t i = 0; i < f->pool_count; i++) n_written += !isnan(got[i]);
    if (n_written != tally.n_seen) rig_report("%zu %s were written, not %zu", n_written, name, tally.n_seen);
}

/* `faulty_rows` has a bit for each row whose owner must fault. */
static void run_and_check(fixture *f, uint64_t faulty_rows) {
    f->op.qkv = rig_put_activations(f->qkv, f->op.n_rows * f->width);
    rig->ops->store_kv(rig, &f->op);
    expect_queries(f);
    expect_pool(f, "keys", f->op.layer.keys, f->op.layer.key_scale, f->op.n_q_heads);
    expect_pool(f, "values", f->op.layer.values, f->op.layer.value_scale, f->op.n_q_heads + f->op.format.n_heads);
    const int32_t *faults = rig_get(f->op.faults, sizeof(int32_t[N_OWNERS]));
    for (uint32_t row = 0; row < f->op.n_rows; row++)
        if (faults[f->owners[row]] != (int32_t)(faulty_rows >> row & 1))
            rig_report("the fault flag of row %u is %d", row, faults[f->owners[row]]);
}

static void open_for_stores(void) {
    rig_open();
    rig_reserve((pd_device_limits){MAX_ROWS, 4096, 6144, 1, 8});
}

/* A GPU's pool is in its own type or FP8. */
static bool can_store(pd_dtype type) { return !rig_is_gpu() || type == rig->activation_type || type == PD_FP8_E4M3; }

TEST(normalises_rotates_and_stores) {
    static const uint32_t shapes[][4] = {/* query heads, KV heads, head size, page */
                                         {4, 4, 8, 16},  {4, 2, 16, 16},   {3, 1, 24, 8},  {9, 3, 64, 64},
                                         {7, 1, 96, 16}, {32, 8, 128, 64}, {4, 1, 256, 32}};
    open_for_stores();
    for (pd_dtype type = PD_F32; type <= PD_FP8_E4M3; type++) {
        for (size_t i = 0; i < PD_COUNT(shapes) * 4 && can_store(type); i++) {
            const uint32_t *s = shapes[i / 4];
            if (rig_is_gpu() && s[2] % 16) continue; /* its attention refuses these at start-up */
            store_case c = {{type, s[1], s[2], s[3]}, s[0], i % 3 ? MAX_ROWS : 1, i & 1, i & 2};
            run_and_check(set_up(&c), 0);
        }
    }
    rig_close();
}

TEST(what_is_not_finite_becomes_zero_and_a_fault) {
    enum { DIM = 64, KEYS = 4 * DIM, VALUES = 6 * DIM };
    open_for_stores();
    for (pd_dtype type = PD_F32; type <= PD_FP8_E4M3; type++) {
        for (int rotates = 0; rotates < 2 && can_store(type); rotates++) {
            fixture *f = set_up(&(store_case){{type, 2, DIM, 16}, 4, 9, false, rotates});
            f->qkv[1 * f->width + KEYS + 70] = NAN;
            f->qkv[2 * f->width + VALUES + 127] = INFINITY;
            f->qkv[3 * f->width + VALUES] = -INFINITY;
            f->qkv[4 * f->width + VALUES + 5] = -32768; /* saturates in FP8 */
            f->qkv[6 * f->width + KEYS] = NAN;          /* padding */
            bool overflows = type == PD_F16 && rig->activation_type == PD_F32;
            if (overflows) f->qkv[7 * f->width + VALUES + 9] = 65520;
            run_and_check(f, 1 << 1 | 1 << 2 | 1 << 3 | overflows << 7);
        }
    }
    rig_close();
}
