/* The factors of the flash loops' products are 32-bit words, kept in arrays of floats: a word is one float, or, if the
 * including file defines FLASH_BF16_PAIRS, two bfloat16 that are neighbours in the sum. Rows are packed `along` for a
 * sum over their elements, and `across` for a sum over the rows. */
#ifndef PD_ATTENTION_CPU_FLASH_WORDS_H
#define PD_ATTENTION_CPU_FLASH_WORDS_H

#include "attention/cpu/flash_rows.h"

/* The including file defines FLASH_AMX for products in AMX's registers, which take a whole vector of words at a time.
 */
#ifdef FLASH_AMX
enum { USES_AMX = true, DEPTH_MULTIPLE = VEC_LANES };
#else
enum { USES_AMX = false, DEPTH_MULTIPLE = 1 };
#endif

#ifdef FLASH_BF16_PAIRS
enum { PER_WORD = 2 };

/* Spelt in assembly, so that this file needs no flags beyond those of AVX-512. */
VEC_INLINE vec multiply_add(vec sum, const float *word, vec words) {
    int32_t bits;
    memcpy(&bits, word, sizeof bits);
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(words), "v"(_mm512_set1_epi32(bits)));
    return sum;
}

VEC_INLINE vec words_across(const vec v[PER_WORD]) {
    static const uint16_t order[] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                     8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    __m512i halves;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(v[0]), "v"(v[1]));
    return (vec)_mm512_permutexvar_epi16(_mm512_loadu_si512(order), halves);
}

VEC_INLINE void store_along(float *to, vec v) {
    __m256i halves;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(v));
    _mm256_storeu_si256((__m256i *)to, halves);
}
#else
enum { PER_WORD = 1 };

VEC_INLINE vec multiply_add(vec sum, const float *word, vec words) { return vec_fma(words, vec_splat(*word), sum); }
VEC_INLINE vec words_across(const vec v[PER_WORD]) { return v[0]; }
VEC_INLINE void store_along(float *to, vec v) { vec_store(to, v); }
#endif

static inline size_t words_for(size_t count) { return PD_ROUND_UP(PD_DIV_UP(count, PER_WORD), DEPTH_MULTIPLE); }

VEC_INLINE void pack_row_along(float *to, const char *row, size_t dim, pd_dtype type) {
    for (size_t i = 0; i < dim; i += VEC_LANES) {
        if (PER_WORD == 2 && type == PD_BF16)
            memcpy(to + i / 2, row + 2 * i, sizeof(vec) / 2);
        else
            store_along(to + i / PER_WORD, load_elements(row + i * pd_dtype_size(type), type));
    }
    if (dim / PER_WORD < words_for(dim)) store_along(to + dim / PER_WORD, vec_splat(0));
}

static void pack_along(float *out, size_t width, rows r, size_t from, size_t to) {
    FOR_TYPE(r.type, type,
             for (size_t i = from; i < to; i++) pack_row_along(out + i * width, r.base + r.offsets[i], r.dim, type))
}

VEC_INLINE void pack_rows_across(float *to, const char *first, const char *last, size_t dim, pd_dtype type) {
    for (size_t i = 0, size = pd_dtype_size(type); i < dim; i += VEC_LANES) {
        if (PER_WORD == 2 && type == PD_BF16)
            vec_store(to + i, (vec)(vec_load_u16(first + i * size) | vec_load_u16(last + i * size) << 16));
        else
            vec_store(to + i, words_across((vec[]){load_elements(first + i * size, type),
                                                   load_elements(last + i * size, type)}));
    }
}

static void pack_across(float *out, size_t width, rows r, size_t from, size_t to) {
    FOR_TYPE(r.type, type,
             for (size_t i = from; i < to; i += PER_WORD) pack_rows_across(
                 out + i / PER_WORD * width, r.base + r.offsets[i], r.base + r.offsets[i + PER_WORD - 1], r.dim, type))
}

/* ---------------------------------------------------------------- matrices */

#define ZIP_4(i) (i), (i) + VEC_LANES, (i) + 1, (i) + 1 + VEC_LANES
#if VEC_LANES == 16
#define ZIP(i) ZIP_4(i), ZIP_4((i) + 2), ZIP_4((i) + 4), ZIP_4((i) + 6)
#elif VEC_LANES == 8
#define ZIP(i) ZIP_4(i), ZIP_4((i) + 2)
#else
#define ZIP(i) ZIP_4(i)
#endif

/* Interleaving the two halves of a square, once for each bit of a row's number, exchanges rows and columns. */
static void transpose_square(float *to, size_t to_stride, const float *from, size_t from_stride) {
    vec v[VEC_LANES], zipped[VEC_LANES];
    VEC_UNROLL for (size_t i = 0; i < VEC_LANES; i++) v[i] = vec_load(from + i * from_stride);
    VEC_UNROLL for (size_t bit = 1; bit < VEC_LANES; bit *= 2) {
        VEC_UNROLL for (size_t i = 0; i < VEC_LANES / 2; i++) {
            zipped[2 * i] = __builtin_shufflevector(v[i], v[i + VEC_LANES / 2], ZIP(0));
            zipped[2 * i + 1] = __builtin_shufflevector(v[i], v[i + VEC_LANES / 2], ZIP(VEC_LANES / 2));
        }
        VEC_UNROLL for (size_t i = 0; i < VEC_LANES; i++) v[i] = zipped[i];
    }
    VEC_UNROLL for (size_t i = 0; i < VEC_LANES; i++) vec_store(to + i * to_stride, v[i]);
}

/* Both sizes are those of `from`, and run on to whole vectors. */
static void transpose(float *to, size_t to_stride, const float *from, size_t from_stride, size_t n_rows,
                      size_t n_columns) {
    for (size_t i = 0; i < n_rows; i += VEC_LANES)
        for (size_t j = 0; j < n_columns; j += VEC_LANES)
            transpose_square(to + j * to_stride + i, to_stride, from + i * from_stride + j, from_stride);
}

/* out[i] becomes, or grows by, the sum over j below `depth` of a[i * a_row + j * a_step] times the row b[j]. */
typedef struct {
    float *out;
    const float *a, *b;
    size_t out_stride, a_row, a_step, b_stride, depth;
    bool adds;
    const vec *keep; /* if not NULL, multiplies the columns of `out` first */
} product;

#endif
