/* A key or value is a stretch of one random array, found by a hash of where it belongs, so the host keeps no pool of
 * floats. Two things make a mask that is off by one key show, however long the context: half of the queries point at
 * the keys on both sides of both their borders, and slots that no sequence owns hold huge values. */
#include "tests/attention/scene.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { STOCK = 1 << 16, MAX_DIM = 512, MAX_SEQS = 256, STRAY_VALUE = 448, PLAUSIBLE_SIZE = 3 };
typedef enum { KEYS, VALUES } side;

struct scene {
    pd_attn *attn;
    pd_attn_config config;
    char name[128];
    uint64_t effort, seed;
    size_t n_pages, row_bytes, page_bytes, width;
    float scales[2], *stock; /* the stock is exact in the pool's type and the activations' */
    char *stored_stock, *stored_stray, *host_pool;
    pd_kv_layer near, far;
    void *q, *out, *spare_out, *qkv;
    int32_t *positions, *pages, *zeros;
    pd_graph *graph;
    uint32_t graph_rows;

    /* The batch under test. */
    pd_attn_seq seqs[MAX_SEQS];
    uint32_t n_seqs, n_tokens, n_rows, first_page, n_used_pages;
    float *queries;
    double *scores;
};

static size_t stock_index(const scene *s, side which, uint32_t group, uint32_t seq, uint32_t head, uint32_t key) {
    uint64_t place = (((uint64_t)seq * PD_MAX_KV_GROUPS + group) * 256 + head) * 2 + which;
    return pd_random_at(s->seed, place << 32 | key) % STOCK;
}

static uint32_t first_visible(const scene *s, uint32_t group, uint32_t position) {
    uint32_t window = s->config.windows[group];
    return window && position >= window ? position + 1 - window : 0;
}

static pd_kv_layer new_layer(const scene *s, size_t n_pages) {
    return (pd_kv_layer){rig_alloc(n_pages * s->page_bytes), rig_alloc(n_pages * s->page_bytes), s->scales[KEYS],
                         s->scales[VALUES]};
}

static void allocate(scene *s) {
    const pd_attn_config *c = &s->config;
    size_t max_rows = PD_MAX(c->max_rows, pd_attn_decode_bucket(c->max_seqs)), size = pd_dtype_size(c->kv.type);
    s->stock = rig_random(STOCK + MAX_DIM, 0, 1, c->kv.type);
    s->stored_stock = check_alloc(STOCK + MAX_DIM, size);
    pd_from_f32(s->stored_stock, c->kv.type, s->stock, STOCK + MAX_DIM);
    s->stored_stray = check_alloc(MAX_DIM, size);
    for (size_t i = 0; i < MAX_DIM; i++) pd_from_f32(s->stored_stray + i * size, c->kv.type, &(float){STRAY_VALUE}, 1);
    s->host_pool = check_alloc(s->n_pages, s->page_bytes);
    s->queries = check_alloc(max_rows * s->width, sizeof *s->queries);
    s->scores = check_alloc(c->max_keys, sizeof *s->scores);
    s->near = new_layer(s, s->n_pages);
    s->q = rig_alloc(rig_bytes(max_rows * s->width));
    s->out = rig_alloc(rig_bytes((max_rows + 1) * s->width));
    s->spare_out = rig_alloc(rig_bytes(max_rows * s->width));
    s->qkv = rig_alloc(rig_bytes(max_rows * s->width * 3));
    s->positions = rig_alloc(max_rows * sizeof(int32_t));
    s->pages = rig_alloc(max_rows * sizeof(int32_t));
    s->zeros = rig_alloc(max_rows * sizeof(int32_t));
    rig_reserve((pd_device_limits){(uint32_t)max_rows, (uint32_t)s->width, (uint32_t)s->width * 3, 1, 8});
}

scene *scene_new(pd_attn_config config, uint32_t pool_tokens, uint64_t effort) {
    static const char *const names[] = {"native", "cudnn", "auto"};
    static const pd_attn_choice choices[] = {PD_ATTN_NATIVE, PD_ATTN_CUDNN, PD_ATTN_AUTO};
    const pd_kv_format *kv = &config.kv;
    size_t choice = rig_setting("PD_TEST_ATTENTION", names, PD_COUNT(names));
    bool scaled = kv->type == PD_FP8_E4M3;
    if (rig->deterministic) choice = 0;
    config.choice = choices[choice];
    config.scale = 1.25F / sqrtf((float)kv->head_dim);

    scene *s = check_alloc(1, sizeof *s);
    *s = (scene){.config = config, .effort = effort, .scales = {scaled ? 0.5F : 1, scaled ? 0.25F : 1}};
    snprintf(s->name, sizeof s->name, "%s heads=%u/%u dim=%u page=%u %s", names[choice], config.n_q_heads, kv->n_heads,
             kv->head_dim, kv->page_tokens, pd_dtype_name(kv->type));
    rig_case("%s", s->name);
    s->width = (size_t)config.n_q_heads * kv->head_dim;
    s->row_bytes = kv->head_dim * pd_dtype_size(kv->type);
    s->page_bytes = s->row_bytes * kv->n_heads * kv->page_tokens;
    s->n_pages = 1 + (size_t)config.n_groups * (pool_tokens / kv->page_tokens + config.max_seqs);
    if (rig_refused(pd_attn_new(rig, &config, &s->attn, &check_error))) return NULL;
    allocate(s);
    if (!rig_refused(pd_attn_ready(s->attn, &check_error))) return s;
    scene_free(s);
    return NULL;
}

void scene_free(scene *s) {
    if (s) pd_attn_free(s->attn);
}

/* ---------------------------------------------------------------- making a batch */

static void list_sequences(scene *s, const scene_seqs *list, unsigned options) {
    s->n_seqs = s->n_tokens = 0;
    for (; list->count; list++) {
        for (uint32_t i = 0; i < list->count; i++) {
            CHECK(s->n_seqs < s->config.max_seqs && list->n_keys <= s->config.max_keys);
            CHECK(!s->n_seqs || s->seqs[s->n_seqs - 1].n_queries <= list->n_queries);
            s->seqs[s->n_seqs++] = (pd_attn_seq){.n_queries = list->n_queries, .n_keys = list->n_keys};
            s->n_tokens += list->n_queries;
        }
    }
    CHECK(s->n_tokens <= s->config.max_rows);
    bool padded = s->n_tokens == s->n_seqs && !(options & SCENE_UNPADDED);
    s->n_rows = padded ? pd_attn_decode_bucket(s->n_seqs) : s->n_tokens;
}

/* In shuffled order. Pages that no query can see any more have been released. */
static void deal_pages(scene *s) {
    uint32_t page_tokens = s->config.kv.page_tokens, n = 0;
    int32_t **entries = check_alloc(s->n_pages, sizeof *entries);
    for (uint32_t i = 0; i < s->n_seqs * s->config.n_groups; i++) {
        pd_attn_seq *seq = &s->seqs[i / s->config.n_groups];
        uint32_t group = i % s->config.n_groups, n_pages = PD_DIV_UP(seq->n_keys, page_tokens);
        int32_t *table = check_alloc(n_pages, sizeof *table);
        seq->pages[group] = table;
        for (uint32_t p = first_visible(s, group, seq->n_keys - seq->n_queries) / page_tokens; p < n_pages; p++) {
            CHECK(n + 1 < s->n_pages);
            uint32_t other = pd_rng_below(&rig_rng, n + 1);
            entries[n++] = entries[other];
            entries[other] = &table[p];
        }
    }
    for (uint32_t i = 0; i < n; i++) *entries[i] = (int32_t)(s->first_page + i);
    s->n_used_pages = n;
}

/* The host's pool has the dummy page, and then those from first_page on. */
static void fill_page(const scene *s, side which, uint32_t group, uint32_t seq, uint32_t index, uint32_t n_keys) {
    const pd_kv_format *kv = &s->config.kv;
    char *row = s->host_pool + (1 + (size_t)s->seqs[seq].pages[group][index] - s->first_page) * s->page_bytes;
    for (uint32_t head = 0; head < kv->n_heads; head++) {
        for (uint32_t key = index * kv->page_tokens; key < (index + 1) * kv->page_tokens; key++, row += s->row_bytes) {
            const char *own = s->stored_stock + stock_index(s, which, group, seq, head, key) * pd_dtype_size(kv->type);
            memcpy(row, which == VALUES && key >= n_keys ? s->stored_stray : own, s->row_bytes);
        }
    }
}

static void fill_pool(const scene *s, side which, char *pool, unsigned options) {
    for (size_t at = 0; at < s->page_bytes; at += s->row_bytes)
        memcpy(s->host_pool + at, s->stored_stray, s->row_bytes);
    for (uint32_t i = 0; i < s->n_seqs * s->config.n_groups; i++) {
        uint32_t seq = i / s->config.n_groups, group = i % s->config.n_groups, n_keys = s->seqs[seq].n_keys;
        for (uint32_t index = 0; index < PD_DIV_UP(n_keys, s->config.kv.page_tokens); index++)
            if (s->seqs[seq].pages[group][index])
                fill_page(s, which, group, seq, index, n_keys - (options & SCENE_STORED ? s->seqs[seq].n_queries : 0));
    }
    rig->ops->write(rig, pool, s->host_pool, s->page_bytes);
    rig->ops->write(rig, pool + s->first_page * s->page_bytes, s->host_pool + s->page_bytes,
                    s->n_used_pages * s->page_bytes);
}

typedef struct {
    uint32_t group, seq, position;
    size_t row;
} token;

static token first_token(const scene *s, uint32_t group) {
    return (token){group, 0, s->seqs[0].n_keys - s->seqs[0].n_queries, 0};
}

static void next_token(const scene *s, token *t) {
    t->row++;
    if (++t->position == s->seqs[t->seq].n_keys && ++t->seq < s->n_seqs)
        t->position = s->seqs[t->seq].n_keys - s->seqs[t->seq].n_queries;
}

static const float *stock_of(const scene *s, side which, const token *t, uint32_t kv_head, uint32_t key) {
    return s->stock + stock_index(s, which, t->group, t->seq, kv_head, key);
}

static uint32_t kv_head_of(const scene *s, uint32_t head) {
    return head / (s->config.n_q_heads / s->config.kv.n_heads);
}

static void make_query(const scene *s, const token *t, uint32_t head) {
    uint32_t dim = s->config.kv.head_dim, first = first_visible(s, t->group, t->position);
    float *q = memcpy(s->queries + t->row * s->width + (size_t)head * dim, s->stock + pd_rng_below(&rig_rng, STOCK),
                      dim * sizeof *q);
    if ((t->row + head) % 2) return;
    const uint32_t borders[] = {first - 1, first, t->position, t->position + 1};
    float pull = fminf(logf((float)(t->position - first + 1)) / sqrtf((float)dim), 0.6F);
    for (size_t b = 0; b < PD_COUNT(borders); b++) {
        const float *key = stock_of(s, KEYS, t, kv_head_of(s, head), borders[b]);
        for (uint32_t i = 0; i < dim; i++) q[i] += pull * key[i];
    }
}

/* Rows that pad the bucket hold NaN. */
static void write_queries(const scene *s, uint32_t group, unsigned options) {
    for (token t = first_token(s, group); t.row < s->n_tokens; next_token(s, &t))
        for (uint32_t head = 0; head < s->config.n_q_heads; head++) make_query(s, &t, head);
    rig_round(s->queries, s->n_tokens * s->width, rig->activation_type);
    rig_poison(s->q, rig_bytes(s->n_rows * s->width));
    if (!(options & SCENE_STORED)) rig_write_activations(s->q, s->queries, s->n_tokens * s->width);
}

static void write_store_inputs(const scene *s, uint32_t group) {
    const pd_kv_format *kv = &s->config.kv;
    size_t width = s->width + (size_t)2 * kv->n_heads * kv->head_dim;
    float *qkv = check_alloc(s->n_rows * width, sizeof *qkv), *to = qkv;
    int32_t *positions = check_alloc(s->n_rows, sizeof *positions), *pages = check_alloc(s->n_rows, sizeof *pages);
    memset(pages, 0xff, s->n_rows * sizeof *pages);
    for (token t = first_token(s, group); t.row < s->n_tokens; next_token(s, &t)) {
        positions[t.row] = (int32_t)t.position;
        pages[t.row] = s->seqs[t.seq].pages[group][t.position / kv->page_tokens];
        to = mempcpy(to, s->queries + t.row * s->width, s->width * sizeof *to);
        for (uint32_t head = 0; head < 2 * kv->n_heads; head++) {
            side which = head < kv->n_heads ? KEYS : VALUES;
            const float *from = stock_of(s, which, &t, head - which * kv->n_heads, t.position);
            for (uint32_t i = 0; i < kv->head_dim; i++) *to++ = from[i] * s->scales[which];
        }
    }
    rig_write_activations(s->qkv, qkv, s->n_rows * width);
    rig->ops->write(rig, s->positions, positions, s->n_rows * sizeof *positions);
    rig->ops->write(rig, s->pages, pages, s->n_rows * sizeof *pages);
}

/* ---------------------------------------------------------------- running and checking it */

static void queue_layer(const scene *s, uint32_t group, const pd_kv_layer *layer, unsigned options) {
    if (options & SCENE_STORED)
        rig->ops->store_kv(rig, &(pd_store_kv_op){s->q, s->qkv, *layer, s->config.kv, .rotation_gain = 1, s->positions,
                                                  s->pages, s->zeros, s->zeros, s->n_rows, s->config.n_q_heads});
    pd_attn_run(s->attn, group, layer, s->q, s->out);
}

static void run_layer(scene *s, uint32_t group, const pd_kv_layer *layer, unsigned options) {
    if (!(options & SCENE_IN_GRAPH) || !rig->ops->begin_graph) {
        queue_layer(s, group, layer, options);
        return;
    }
    if (s->graph_rows != s->n_rows) {
        rig->ops->begin_graph(rig);
        queue_layer(s, group, layer, options);
        CHECK_OK(rig->ops->end_graph(rig, &s->graph, &check_error));
        s->graph_rows = s->n_rows;
    }
    rig->ops->replay(rig, s->graph);
}

static void compare_head(const scene *s, const token *t, uint32_t head, const float *got, rig_tally *tally) {
    uint32_t dim = s->config.kv.head_dim, first = first_visible(s, t->group, t->position),
             kv_head = kv_head_of(s, head);
    const float *q = s->queries + t->row * s->width + (size_t)head * dim;
    double largest = -INFINITY, total = 0, squares = 0, sums[MAX_DIM] = {0};
    for (uint32_t key = first; key <= t->position; key++) {
        const float *k = stock_of(s, KEYS, t, kv_head, key);
        double dot = 0;
        for (uint32_t i = 0; i < dim; i++) dot += (double)q[i] * k[i];
        s->scores[key] = dot * s->scales[KEYS] * s->config.scale;
        largest = fmax(largest, s->scores[key]);
    }
    for (uint32_t key = first; key <= t->position; key++) {
        const float *v = stock_of(s, VALUES, t, kv_head, key);
        double weight = exp(s->scores[key] - largest);
        for (uint32_t i = 0; i < dim; i++) sums[i] += weight * v[i];
        total += weight;
        squares += weight * weight;
    }
    /* An average of many values is small, and so is the error that it may have. */
    double spread = sqrt(squares) / total, gain = s->scales[VALUES];
    for (uint32_t i = 0; i < dim; i++)
        rig_compare(tally, t->row, (size_t)head * dim + i, got[i], gain * sums[i] / total,
                    gain * rig_tolerance(rig->activation_type) * (2 * spread + fabs(sums[i] / total)));
}

/* Each sequence gets an equal part of the effort. One head of its first and of its last query is always compared. */
static bool is_compared(const scene *s, const token *t, uint32_t head) {
    const pd_attn_seq *seq = &s->seqs[t->seq];
    bool outermost = t->position + 1 == seq->n_keys || t->position + seq->n_queries == seq->n_keys;
    if (outermost && head == t->row % s->config.n_q_heads) return true;
    double cost = 2.0 * (t->position + 1 - first_visible(s, t->group, t->position)) * (double)s->width * seq->n_queries;
    return pd_rng_unit(&rig_rng) * cost * s->n_seqs < (double)s->effort;
}

static void expect_output(const scene *s, uint32_t group) {
    const float *got = rig_get_floats(s->out, rig->activation_type, s->n_tokens * s->width);
    size_t dim = s->config.kv.head_dim;
    rig_tally tally = {.name = "out"};
    token first_wrong = {0};
    for (token t = first_token(s, group); t.row < s->n_tokens; next_token(s, &t)) {
        if (!tally.n_wrong) first_wrong = t;
        for (uint32_t head = 0; head < s->config.n_q_heads; head++, got += dim) {
            if (is_compared(s, &t, head))
                compare_head(s, &t, head, got, &tally);
            else
                for (size_t i = 0; i < dim; i++) rig_compare(&tally, t.row, head * dim + i, got[i], 0, PLAUSIBLE_SIZE);
        }
    }
    char name[128];
    snprintf(name, sizeof name, "sequence %u (%u queries, %u keys), position %u: out", first_wrong.seq,
             s->seqs[first_wrong.seq].n_queries, s->seqs[first_wrong.seq].n_keys, first_wrong.position);
    tally.name = name;
    rig_conclude(&tally);
    rig_expect_poison("what follows out", (char *)s->out + rig_bytes(s->n_rows * s->width), rig_bytes(s->width));
}

/* `row` is that of the sequence's first query. */
static void expect_same_alone(const scene *s, uint32_t group, const pd_kv_layer *layer, pd_attn_seq seq, size_t row) {
    const size_t bytes = rig_bytes(seq.n_queries * s->width), at = rig_bytes(row * s->width);
    const void *among_others = memcpy(check_alloc(bytes, 1), rig_get((char *)s->out + at, bytes), bytes);
    rig_poison(s->spare_out, bytes);
    pd_attn_prepare(s->attn, &(pd_attn_batch){&seq, 1, seq.n_queries});
    pd_attn_run(s->attn, group, layer, (char *)s->q + at, s->spare_out);
    if (memcmp(rig_get(s->spare_out, bytes), among_others, bytes) != 0)
        rig_report("the last %u of %u keys give other bits alone", seq.n_queries, seq.n_keys);
}

/* A few sequences' last query as a decode, another query as one, and a stretch as a chunk. */
static void expect_repeats(const scene *s, uint32_t group, const pd_kv_layer *layer) {
    for (uint32_t i = 0, row = 0; i < s->n_seqs; row += s->seqs[i++].n_queries) {
        const pd_attn_seq *seq = &s->seqs[i];
        if (i > 0 && seq->n_keys == seq[-1].n_keys) continue;
        for (uint32_t way = 0; way < PD_MIN(seq->n_queries, 3); way++) {
            const uint32_t first = way ? pd_rng_below(&rig_rng, seq->n_queries) : seq->n_queries - 1;
            pd_attn_seq part = *seq;
            part.n_queries = way == 2 ? 1 + pd_rng_below(&rig_rng, seq->n_queries - first) : 1;
            part.n_keys = seq->n_keys - seq->n_queries + first + part.n_queries;
            expect_same_alone(s, group, layer, part, row + first);
        }
    }
}

void scene_check(scene *s, const char *name, unsigned options, const scene_seqs *list) {
    if (!s) return;
    rig_case("%s, %s", s->name, name);
    s->seed = pd_rng_next(&rig_rng);
    s->first_page = 1;
    if (options & SCENE_FAR_PAGES) {
        s->first_page += (uint32_t)((pd_dtype_size(s->config.kv.type) << 31) / s->page_bytes);
        if (!s->far.keys) s->far = new_layer(s, s->first_page + s->n_pages);
    }
    const pd_kv_layer *layer = options & SCENE_FAR_PAGES ? &s->far : &s->near;
    list_sequences(s, list, options);
    deal_pages(s);
    fill_pool(s, KEYS, layer->keys, options);
    fill_pool(s, VALUES, layer->values, options);
    /* A graph is tried on the last group alone, which has a window if any has. */
    for (uint32_t group = options & SCENE_IN_GRAPH ? s->config.n_groups - 1 : 0; group < s->config.n_groups; group++) {
        rig_case("%s window=%u, %s (%u sequences, %u rows)", s->name, s->config.windows[group], name, s->n_seqs,
                 s->n_rows);
        write_queries(s, group, options);
        if (options & SCENE_STORED) write_store_inputs(s, group);
        rig_poison(s->out, rig_bytes((s->n_rows + 1) * s->width));
        if (!group || rig->deterministic || options & (SCENE_IN_GRAPH | SCENE_FOLLOWED))
            pd_attn_prepare(s->attn, &(pd_attn_batch){s->seqs, s->n_seqs, s->n_rows});
        run_layer(s, group, layer, options);
        if (options & SCENE_FOLLOWED) {
            const pd_attn_seq *last = &s->seqs[s->n_seqs - 1];
            pd_attn_prepare(s->attn, &(pd_attn_batch){last, 1, last->n_queries});
            pd_attn_run(s->attn, group, layer, s->q, s->spare_out);
        }
        expect_output(s, group);
        if (rig->deterministic) expect_repeats(s, group, layer);
    }
}
