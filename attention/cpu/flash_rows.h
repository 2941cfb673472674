/* How the flash loops find the rows of tensors, and turn them into floats and back. */
#ifndef PD_ATTENTION_CPU_FLASH_ROWS_H
#define PD_ATTENTION_CPU_FLASH_ROWS_H

#include "attention/cpu/elements.h"
#include "attention/cpu/flash.h"

enum { TILE_QUERIES = PD_FLASH_TILE_QUERIES, BLOCK_KEYS = PD_FLASH_BLOCK_KEYS, CACHE_LINE = 64 };

/* Runs the statement with `constant` as the type, which makes a copy of its loops for each. */
#define FOR_TYPE(type, constant, statement)             \
    switch (type) {                                     \
        FOR_TYPE_CASE(PD_F32, constant, statement)      \
        FOR_TYPE_CASE(PD_F16, constant, statement)      \
        FOR_TYPE_CASE(PD_BF16, constant, statement)     \
        FOR_TYPE_CASE(PD_FP8_E4M3, constant, statement) \
    }
#define FOR_TYPE_CASE(value, constant, statement) \
    case value: {                                 \
        const pd_dtype constant = value;          \
        statement;                                \
    } break;

static inline size_t whole_vectors(size_t count) { return PD_ROUND_UP(count, VEC_LANES); }

/* Hands out the next part of a loop's scratch. */
static inline float *take_floats(float **scratch, size_t count) { return (*scratch += count) - count; }

/* ---------------------------------------------------------------- elements */

static inline bool fits_vectors(pd_sdpa_type type, int64_t stride) {
    return type != PD_SDPA_FP8_E5M2 && stride == (int64_t)pd_sdpa_type_size(type);
}

/* The last vector overlaps the one before. */
VEC_INLINE void read_vectors(float *to, const char *from, size_t count, pd_dtype type) {
    const size_t size = pd_dtype_size(type), last = count - VEC_LANES;
    for (size_t i = 0; i < last; i += VEC_LANES) vec_store(to + i, load_elements(from + i * size, type));
    vec_store(to + last, load_elements(from + last * size, type));
}

static void read_row(float *to, const char *from, pd_sdpa_type type, int64_t stride, size_t count) {
    if (count >= VEC_LANES && fits_vectors(type, stride)) {
        FOR_TYPE(pd_flash_dtype(type), t, read_vectors(to, from, count, t))
    } else {
        pd_flash_read_elements(to, from, type, stride, count);
    }
}

VEC_INLINE void fetch_soon(const char *from, size_t bytes) {
    VEC_UNROLL for (size_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(from + at, 0, 2);
}

/* With zeros up to a whole vector. */
static void read_padded(float *to, const pd_flash_tensor *tensor, int64_t offset) {
    if (tensor->dim % VEC_LANES) vec_store(to + whole_vectors(tensor->dim) - VEC_LANES, vec_splat(0));
    read_row(to, tensor->data + offset, tensor->type, tensor->strides.dim, tensor->dim);
}

/* ---------------------------------------------------------------- rows */

/* Rows that vectors can load. */
typedef struct {
    const char *base;
    const int64_t *offsets;
    pd_dtype type;
    size_t dim; /* in whole vectors' elements */
} rows;

/* Room for the rows that vectors cannot load where they lie. */
typedef struct {
    float *floats;
    size_t width;
    int64_t offsets[TILE_QUERIES];
} stage;

static inline bool is_loadable(const pd_flash_tensor *tensor) {
    return fits_vectors(tensor->type, tensor->strides.dim) && tensor->dim % VEC_LANES == 0;
}

/* Only those from `from` to `to` may be used. */
static inline rows rows_of(const pd_flash_tensor *tensor, const int64_t *offsets, size_t from, size_t to, stage *room) {
    if (is_loadable(tensor)) return (rows){tensor->data, offsets, pd_flash_dtype(tensor->type), tensor->dim};
    for (size_t i = from; i < to; i++) {
        read_padded(room->floats + i * room->width, tensor, offsets[i]);
        room->offsets[i] = (int64_t)(i * room->width * sizeof(float));
    }
    return (rows){(const char *)room->floats, room->offsets, PD_F32, whole_vectors(tensor->dim)};
}

/* Lanes past the tile's last query repeat it. */
static inline const pd_flash_query *query_at(const pd_flash_tile *tile, size_t index) {
    return &tile->queries[PD_MIN(index, tile->n_queries - 1)];
}

static inline int64_t query_offset(const pd_flash_tile *tile, const pd_flash_tensor *tensor, size_t index) {
    const pd_flash_query *query = query_at(tile, index);
    return pd_flash_offset(tensor, tile->seq.index, query->head, (int64_t)tile->seq.q_start + query->token);
}

/* ---------------------------------------------------------------- blocks of keys */

/* Places outside `from` and `to` repeat the nearest key, so that loops may run over them. */
typedef struct {
    int32_t base; /* the key at place 0 */
    size_t from, to;
    const int64_t *v_offsets;
    int64_t k_offsets[BLOCK_KEYS], own_v_offsets[BLOCK_KEYS];
} key_block;

static void locate_rows(const pd_flash_tile *tile, const key_block *block, const pd_flash_tensor *tensor,
                        const int32_t *table, int64_t *offsets) {
    const pd_sdpa_desc *d = tile->call->desc;
    const size_t page_tokens = d->page_tokens, from = block->from, to = block->to;
    const int64_t step = tensor->strides.token;
    for (size_t i = from; i < to;) {
        const size_t key = block->base + i;
        size_t batch = tile->seq.index, token = tile->seq.kv_start + key, end = to;
        if (table) {
            batch = table[batch * d->table_stride + (key >> __builtin_ctzl(page_tokens))];
            token = key & (page_tokens - 1);
            end = PD_MIN(to, i + page_tokens - token);
        }
        int64_t offset = pd_flash_offset(tensor, (int64_t)batch, tile->kv_head, (int64_t)token);
        for (; i < end; i++, offset += step) offsets[i] = offset;
    }
    for (size_t i = 0; i < from; i++) offsets[i] = offsets[from];
    for (size_t i = to; i < BLOCK_KEYS; i++) offsets[i] = offsets[to - 1];
}

/* The block that holds `key`, from there on. False at the end of the tile's keys, which leaves `block` alone. */
static bool locate_block(const pd_flash_tile *tile, int32_t key, key_block *block) {
    if (key >= tile->keys.end) return false;
    const pd_flash_call *call = tile->call;
    block->base = key / BLOCK_KEYS * BLOCK_KEYS;
    block->from = key - block->base;
    block->to = PD_MIN(tile->keys.end - block->base, BLOCK_KEYS);
    block->v_offsets = call->kv_alike ? block->k_offsets : block->own_v_offsets;
    locate_rows(tile, block, &call->k, call->args->k_pages, block->k_offsets);
    if (!call->kv_alike) locate_rows(tile, block, &call->v, call->args->v_pages, block->own_v_offsets);
    return true;
}

#endif
