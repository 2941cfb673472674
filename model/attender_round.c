/* A round: its copies, one store of all its keys and values, and a call of the library for each batch. A batch is the
 * pieces of one variant and, if that has plans, of one kind. */
#include "model/attender_state.h"

#include "base/math.h"

#include <stdlib.h>
#include <string.h>

static void upload(pd_device *device, pd_mirror mirror, size_t bytes) {
    if (mirror.host != mirror.device) device->ops->upload(device, mirror.device, mirror.host, bytes);
}

static void download(pd_device *device, pd_mirror mirror, size_t bytes) {
    if (mirror.host != mirror.device) device->ops->download(device, mirror.host, mirror.device, bytes);
}

/* What turns a page of this layer into an entry of the whole pool. */
static int32_t first_entry(const pd_attender_state *self, uint32_t layer) {
    return (int32_t)(2 * self->kv->places[layer].slab * self->kv->layout.n_pages);
}

static pd_kv_layer whole_pool(const pd_attender_state *self) {
    PD_ASSERT(first_entry(self, 0) == 0);
    return pd_kv_memory_layer(self->kv, 0);
}

/* ---------------------------------------------------------------- storing */

static void stage_row(char *to, pd_dtype type, pd_host_rows from, size_t row, size_t width) {
    pd_convert(to, type, (const char *)from.data + row * width * pd_dtype_size(from.type), from.type, width);
}

static void store(pd_attender_state *self, const pd_attend_round *round) {
    const pd_attend_geometry *geometry = &self->base.geometry;
    size_t width = (size_t)geometry->kv.n_heads * geometry->kv.head_dim, max_rows = self->base.limits.max_rows;
    size_t half_bytes = width * pd_dtype_size(geometry->q_type);
    int32_t *slots = self->slots.host;
    uint32_t n_rows = 0;
    for (const pd_attend_piece *piece = round->pieces; piece < round->pieces + round->n_pieces; piece++)
        for (uint32_t i = 0; i < piece->n_new; i++, n_rows++) {
            char *row = (char *)self->new_rows.host + 2 * half_bytes * n_rows;
            uint32_t position = piece->first_new + i;
            stage_row(row, geometry->q_type, piece->k, i, width);
            stage_row(row + half_bytes, geometry->q_type, piece->v, i, width);
            slots[PD_SLOT_POSITIONS * max_rows + n_rows] = (int32_t)position;
            slots[PD_SLOT_PAGES * max_rows + n_rows] =
                first_entry(self, piece->layer) + piece->pages[position / geometry->kv.page_tokens];
        }
    if (!n_rows) return;
    upload(self->device, self->new_rows, 2 * half_bytes * n_rows);
    upload(self->device, self->slots, (PD_SLOT_PAGES * max_rows + n_rows) * sizeof *slots);
    slots = self->slots.device;
    /* The values have been checked, so no row faults, and all have owner 0. */
    self->device->ops->store_kv(self->device, &(pd_store_kv_op){.q = self->queries.device,
                                                                .qkv = self->new_rows.device,
                                                                .layer = whole_pool(self),
                                                                .format = geometry->kv,
                                                                .positions = slots + PD_SLOT_POSITIONS * max_rows,
                                                                .pages = slots + PD_SLOT_PAGES * max_rows,
                                                                .owners = slots + PD_SLOT_OWNERS * max_rows,
                                                                .faults = self->faults,
                                                                .n_rows = n_rows});
}

/* ---------------------------------------------------------------- attending */

typedef struct {
    const pd_attend_piece *const *pieces;
    uint32_t n_pieces;
    uint32_t bucket;
} batch;

static pd_attend_kind kind_of(const pd_attend_piece *piece) {
    return piece->n_queries == 1 ? PD_ATTEND_DECODES : PD_ATTEND_CHUNKS;
}

static size_t query_width(const pd_attender_state *self) {
    return (size_t)self->base.geometry.n_q_heads * self->base.geometry.kv.head_dim;
}

/* What lies beyond a sequence's pages is from earlier batches, so it names pages too, and all pages are finite. */
static void stage_tables(pd_attender_state *self, batch b) {
    uint32_t widest = 0;
    for (uint32_t i = 0; i < b.n_pieces; i++) {
        const pd_attend_piece *piece = b.pieces[i];
        int32_t *row = (int32_t *)self->table.host + (size_t)i * self->table_width;
        int32_t first = first_entry(self, piece->layer);
        uint32_t n_pages = PD_DIV_UP(piece->n_keys, self->kv->format.page_tokens);
        for (uint32_t page = 0; page < n_pages; page++) row[page] = first + piece->pages[page];
        self->sequences[i] = (pd_sdpa_sequence){(int32_t)piece->n_queries, (int32_t)piece->n_keys, row};
        widest = PD_MAX(widest, n_pages);
    }
    if (self->table.host == self->table.device || b.pieces[0]->variant->batcher) return;
    size_t stride = self->table_width * sizeof(int32_t);
    pd_strided_copy rows = {self->table.device, self->table.host, widest * sizeof(int32_t), b.n_pieces, stride, stride};
    self->device->ops->copy(self->device, PD_STREAM_COMPUTE, &rows);
}

/* Returns the rows. */
static size_t stage_queries(pd_attender_state *self, batch b) {
    pd_dtype type = self->base.geometry.q_type;
    size_t words = pd_attender_list_words(self), width = query_width(self), n_rows = 0;
    int32_t *lists = self->lists.host, *offsets = lists + PD_BATCH_OFFSETS * words;
    for (uint32_t i = 0; i < self->buckets[b.bucket]; i++) {
        const pd_attend_piece *piece = i < b.n_pieces ? b.pieces[i] : NULL;
        lists[PD_BATCH_QUERIES * words + i] = piece ? (int32_t)piece->n_queries : 0;
        lists[PD_BATCH_KEYS * words + i] = piece ? (int32_t)piece->n_keys : 0;
        if (piece) {
            char *to = (char *)self->queries.host + n_rows * width * pd_dtype_size(type);
            pd_convert(to, type, piece->q.data, piece->q.type, piece->n_queries * width);
            n_rows += piece->n_queries;
        }
        offsets[i + 1] = (int32_t)n_rows;
    }
    upload(self->device, self->lists, PD_N_BATCH_LISTS * words * sizeof *lists);
    upload(self->device, self->queries, n_rows * width * pd_dtype_size(type));
    return n_rows;
}

static void hand_out(const pd_attender_state *self, batch b) {
    pd_dtype type = self->base.geometry.q_type;
    size_t width = query_width(self), n_heads = self->base.geometry.n_q_heads, row = 0;
    for (uint32_t i = 0; i < b.n_pieces; row += b.pieces[i++]->n_queries) {
        const pd_attend_piece *piece = b.pieces[i];
        const char *from = (const char *)self->out.host + row * width * pd_dtype_size(type);
        pd_convert(piece->o, piece->q.type, from, type, piece->n_queries * width);
        if (piece->stats)
            memcpy(piece->stats, (float *)self->stats.host + row * n_heads, piece->n_queries * n_heads * sizeof(float));
    }
}

static pd_sdpa_status run_plan(const pd_attender_state *self, batch b) {
    const pd_attend_variant *variant = b.pieces[0]->variant;
    pd_attend_kind kind = kind_of(b.pieces[0]);
    size_t words = pd_attender_list_words(self);
    const int32_t *lists = self->lists.device;
    pd_kv_layer pool = whole_pool(self);
    pd_sdpa_args args = {
        .q = self->queries.device,
        .k = pool.keys,
        .v = pool.values,
        .o = self->out.device,
        .stats = self->stats.device,
        .q_lengths = lists + PD_BATCH_QUERIES * words,
        .kv_lengths = lists + PD_BATCH_KEYS * words,
        .q_offsets = kind == PD_ATTEND_CHUNKS ? lists + PD_BATCH_OFFSETS * words : NULL,
        .k_pages = self->table.device,
    };
    return pd_sdpa_execute(variant->plans[kind][b.bucket], &args, variant->workspace, self->device->stream);
}

static pd_sdpa_status run_batcher(const pd_attender_state *self, batch b) {
    pd_sdpa_batcher *batcher = b.pieces[0]->variant->batcher->batcher;
    pd_sdpa_stream stream = self->device->stream;
    pd_kv_layer pool = whole_pool(self);
    pd_sdpa_layer layer = {.q = self->queries.device, .k = pool.keys, .v = pool.values, .o = self->out.device};
    pd_sdpa_status status = pd_sdpa_batcher_prepare(batcher, self->sequences, (int32_t)b.n_pieces, stream);
    return status == PD_SDPA_OK ? pd_sdpa_batcher_attend(batcher, &layer, stream) : status;
}

static bool wants_stats(batch b) {
    for (uint32_t i = 0; i < b.n_pieces; i++)
        if (b.pieces[i]->stats) return true;
    return false;
}

static pd_status attend(pd_attender_state *self, batch b, pd_error *err) {
    pd_device *device = self->device;
    while (self->buckets[b.bucket] < b.n_pieces) b.bucket++;
    stage_tables(self, b);
    size_t n_rows = stage_queries(self, b);
    PD_TRY(pd_sdpa_check(b.pieces[0]->variant->batcher ? run_batcher(self, b) : run_plan(self, b), err));
    download(device, self->out, n_rows * query_width(self) * pd_dtype_size(self->base.geometry.q_type));
    if (wants_stats(b)) download(device, self->stats, n_rows * self->base.geometry.n_q_heads * sizeof(float));
    PD_TRY(device->ops->sync(device, err));
    hand_out(self, b);
    return PD_OK;
}

/* By variant, and then with the fewest queries first, as a batcher takes them. */
static int compare_pieces(const void *left, const void *right) {
    const pd_attend_piece *a = *(const pd_attend_piece *const *)left, *b = *(const pd_attend_piece *const *)right;
    if (a->variant != b->variant) return (uintptr_t)a->variant < (uintptr_t)b->variant ? -1 : 1;
    return (int)a->n_queries - (int)b->n_queries;
}

static bool share_a_batch(const pd_attend_piece *a, const pd_attend_piece *b) {
    return a->variant == b->variant && (a->variant->batcher || kind_of(a) == kind_of(b));
}

pd_status pd_attender_run(pd_attender *attender, const pd_attend_round *round, pd_error *err) {
    pd_attender_state *self = (pd_attender_state *)attender;
    pd_device *device = self->device;
    for (uint32_t i = 0; i < round->n_copies; i++) {
        pd_strided_copy copy = pd_kv_memory_page_copy(self->kv, round->copies[i]);
        device->ops->copy(device, PD_STREAM_COMPUTE, &copy);
    }
    store(self, round);

    const pd_attend_piece **sorted = self->sorted;
    uint32_t count = 0;
    for (uint32_t i = 0; i < round->n_pieces; i++)
        if (round->pieces[i].n_queries) sorted[count++] = &round->pieces[i];
    qsort(sorted, count, sizeof(pd_attend_piece *), compare_pieces);
    for (uint32_t first = 0, end = 0; first < count; first = end) {
        while (end < count && share_a_batch(sorted[first], sorted[end])) end++;
        PD_TRY(attend(self, (batch){.pieces = sorted + first, .n_pieces = end - first}, err));
    }
    return count ? PD_OK : device->ops->sync(device, err);
}
