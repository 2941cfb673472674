/* Scaled dot-product attention for C, on a CPU or an NVIDIA GPU. Link with -lpaged_attention; docs/attention.md has
 * examples and says what each back end supports.
 *
 *     pd_sdpa_context_new(NULL, &context);
 *     pd_sdpa_run(context, &desc, &args, NULL);     O = dropout(softmax(scale * Q K' + bias + masks)) V
 *     pd_sdpa_context_free(context);
 *
 * A description holds shapes and options, and the arguments hold pointers. Zero is the default of every field, and
 * `reserved` ones stay zero, so write structs with designated initialisers.
 *
 * Any number of threads may share a context and run its plans. Only the calls that shape a plan (filter, build, select
 * and autotune) need that plan to themselves. The library prints nothing, and its threads take no signals. */
#ifndef PAGED_ATTENTION_H
#define PAGED_ATTENTION_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PD_SDPA_API __attribute__((visibility("default")))

typedef enum {
    PD_SDPA_OK,
    PD_SDPA_INVALID,     /* makes no sense on any back end, or is damaged */
    PD_SDPA_UNSUPPORTED, /* makes sense, but not on this back end or device */
    PD_SDPA_PENDING,     /* from pd_sdpa_request_plan: not built yet */
    PD_SDPA_NO_MEMORY,
    PD_SDPA_NO_DEVICE,
    PD_SDPA_FAILED, /* the device or its library */
} pd_sdpa_status;

/* Why this thread's last call that failed did so. Valid until its next call. */
PD_SDPA_API const char *pd_sdpa_last_error(void);

/* ---------------------------------------------------------------- contexts */

typedef struct pd_sdpa_context pd_sdpa_context;
/* A cudaStream_t, or NULL for the default stream. The CPU ignores it, and works before it returns. */
typedef void *pd_sdpa_stream;

typedef enum { PD_SDPA_CPU, PD_SDPA_CUDA } pd_sdpa_device;

typedef struct {
    pd_sdpa_device device;   /* CUDA means the calling thread's current GPU */
    uint32_t threads;        /* of the CPU; 0 for all that the process may use */
    uint32_t cache_capacity; /* in plans; 0 for 1,024 */
    const char *plan_dir;    /* keeps compiled plans between runs, up to cache_capacity new ones a run; may be NULL */
    uint64_t reserved[4];
} pd_sdpa_config;

/* `config` may be NULL. */
PD_SDPA_API pd_sdpa_status pd_sdpa_context_new(const pd_sdpa_config *config, pd_sdpa_context **out);
/* After its plans have been released and their work has ended. NULL is allowed, here and in every call that frees. */
PD_SDPA_API void pd_sdpa_context_free(pd_sdpa_context *context);
/* The hardware and the versions of the libraries. Saved plans are trusted only where this is the same. */
PD_SDPA_API const char *pd_sdpa_context_identity(const pd_sdpa_context *context);

/* The device's memory, for programs that have no other way to it. It is aligned to 256 bytes. A copy goes between any
 * two of host and device, after the stream's earlier work, and is over on return. */
PD_SDPA_API pd_sdpa_status pd_sdpa_alloc(pd_sdpa_context *context, size_t bytes, void **out);
PD_SDPA_API void pd_sdpa_free(pd_sdpa_context *context, void *memory);
PD_SDPA_API pd_sdpa_status pd_sdpa_copy(pd_sdpa_context *context, void *to, const void *from, size_t bytes,
                                        pd_sdpa_stream stream);
PD_SDPA_API pd_sdpa_status pd_sdpa_synchronize(pd_sdpa_context *context, pd_sdpa_stream stream);

/* ---------------------------------------------------------------- descriptions */

typedef enum {
    PD_SDPA_DEFAULT_TYPE,
    PD_SDPA_F32,
    PD_SDPA_F16,
    PD_SDPA_BF16,
    PD_SDPA_FP8_E4M3,
    PD_SDPA_FP8_E5M2,
} pd_sdpa_type;

typedef enum { PD_SDPA_FORWARD, PD_SDPA_BACKWARD } pd_sdpa_pass;

/* How the tensors that have no strides of their own lie in memory. */
typedef enum {
    PD_SDPA_BHSD, /* [batch][head][token][dim] */
    PD_SDPA_BSHD, /* [batch][token][head][dim] */
    /* As BSHD, but a token's Q, K and V follow each other in one buffer, and dQ, dK and dV in another. Each argument
     * points at its own first element. */
    PD_SDPA_PACKED_QKV,
} pd_sdpa_layout;

/* In elements. All zero means the description's layout. */
typedef struct {
    int64_t batch, head, token, dim;
} pd_sdpa_strides;

/* A value for each score: [batch][query head][query][key]. A size of 1 is broadcast. Absent if the shape is all zero,
 * and dense if the strides are. */
typedef struct {
    int64_t shape[4], strides[4];
} pd_sdpa_grid;

/* Where the diagonal runs: through the first query and key, or through the last ones of each sequence. */
typedef enum { PD_SDPA_TOP_LEFT, PD_SDPA_BOTTOM_RIGHT } pd_sdpa_alignment;

typedef enum {
    PD_SDPA_NO_DROPOUT,
    /* Drawn from args.seed and args.offset, and scaled by 1 / (1 - dropout_probability). The same pair gives the same
     * mask forward and backward on one back end; back ends differ from each other. */
    PD_SDPA_DROPOUT_PHILOX,
    PD_SDPA_DROPOUT_GIVEN, /* args.dropout_mask and args.dropout_scale */
} pd_sdpa_dropout;

typedef struct {
    pd_sdpa_pass pass;
    pd_sdpa_layout layout;
    pd_sdpa_type type;         /* of Q. The only type without a default */
    pd_sdpa_type kv_type;      /* of K and V; by default `type` */
    pd_sdpa_type out_type;     /* of O, dO, dQ, dK and dV; by default `type` */
    pd_sdpa_type bias_type;    /* of the bias and dBias; by default `type`, or F32 with FP8 */
    pd_sdpa_type compute_type; /* of sums and the softmax; by default F32 */

    int32_t batch;
    int32_t q_heads, kv_heads; /* kv_heads divides q_heads, and is by default the same */
    int32_t q_len, kv_len;     /* of the longest sequence; kv_len is by default q_len */
    int32_t qk_dim, v_dim;     /* v_dim is by default qk_dim */

    float scale; /* by default 1 / sqrt(qk_dim) */

    /* With d the key on a query's diagonal, the query sees keys above d - left_bound and up to d + right_bound. */
    pd_sdpa_alignment alignment;
    int32_t left_bound;  /* at least 1; 0 for none */
    int32_t right_bound; /* at least 0; counts if `causal` */

    pd_sdpa_dropout dropout;
    float dropout_probability; /* for PHILOX: above 0 and below 1 */

    /* With pages, K and V are pools of [page][head][token][dim] (BHSD) or [page][token][head][dim] (BSHD), and their
     * batch stride leads to the next page. Implies `padded`. Forward only. Unused room in a page must be finite. */
    int32_t page_tokens;  /* a power of two; 0 for no pages */
    int32_t n_pages;      /* in each pool, at least */
    int32_t table_stride; /* between the rows of a page table; by default the pages that kv_len needs */

    /* Bounds on the last offsets of ragged tensors, which keep the backward workspace small. By default batch * len. */
    int32_t max_total_q, max_total_kv;
    int32_t sm_limit; /* the most multiprocessors, or CPU threads, to use; 0 for all */

    bool causal;        /* applies right_bound */
    bool alibi;         /* adds -slope[head] * |key - d| to the scaled scores */
    bool padded;        /* sequences have lengths of their own: args.q_lengths and args.kv_lengths */
    bool ragged_q;      /* Q, O, the statistics and their gradients have no batch axis: args.q_offsets */
    bool ragged_kv;     /* nor have K, V and their gradients: args.kv_offsets */
    bool device_scale;  /* the scale is args.scale */
    bool stats;         /* forward: also gives args.stats */
    bool dump_dropout;  /* with PHILOX: also gives args.dropout_dump */
    bool bias_gradient; /* backward: also gives args.d_bias */
    bool deterministic; /* backward: the same bits from run to run, as every forward pass gives */
    bool invariant;     /* forward: a query's bits depend on nothing but that query, its keys and its values */
    /* Many descriptions that differ only in batch and lengths will follow, so the back end may share compiled kernels
     * between them. It does so only where that is known to be right. */
    bool dynamic_shapes;
    /* Forward: rows beyond a sequence's length, and queries whose band holds no key, may be left undefined. That saves
     * a GPU a kernel. */
    bool loose_rows;
    bool reserved_flags[11];

    /* Ragged tensors ignore the batch stride, and lie by default as BSHD does. The statistics have no dim axis; they
     * are by default [batch][head][token], or [token][head] if ragged. A gradient lies by default as its tensor does.
     */
    pd_sdpa_strides q_strides, k_strides, v_strides, o_strides, stats_strides;
    pd_sdpa_strides dq_strides, dk_strides, dv_strides, do_strides;
    pd_sdpa_grid bias;         /* added to the scaled scores; -infinity hides a key. dBias lies the same way */
    pd_sdpa_grid mask;         /* bytes; 0 hides a key */
    pd_sdpa_grid dropout_mask; /* bytes; 0 drops a probability */
    uint64_t reserved[8];
} pd_sdpa_desc;

/* FP8's factors, each one float on the device. A stored value times its descale is the true value; a true value times
 * its scale is stored, and saturates. NULL means 1. S is the probabilities, and dP the gradient of the scores: with an
 * FP8 `type`, both are rounded to it between two products. An amax is the largest true magnitude, and may be NULL. */
typedef struct {
    const float *descale_q, *descale_k, *descale_v, *scale_s, *descale_s;
    const float *scale_o; /* this line and the next: forward */
    float *amax_s, *amax_o;
    const float *descale_o, *descale_do, *scale_dp, *descale_dp, *scale_dq, *scale_dk, *scale_dv; /* backward */
    float *amax_dq, *amax_dk, *amax_dv, *amax_dp;
} pd_sdpa_fp8_args;

/* All in the device's memory, and on a GPU aligned to 16 bytes. What the description does not ask for stays NULL.
 *
 * A query that sees no key gets zeros, statistics of -infinity and no gradient. Rows of a padded output beyond their
 * sequence's length are zero; rows between the sequences of a ragged one are undefined. On an x86 CPU, magnitudes below
 * FLT_MIN count as zero. */
typedef struct {
    const void *q, *k, *v;
    void *o;      /* backward reads these two */
    float *stats; /* the natural log of the sum of exp(score), before dropout */

    const void *d_o;
    void *d_q, *d_k, *d_v, *d_bias;

    const void *bias;
    const uint8_t *mask;
    const float *scale;        /* on a GPU, above 0 */
    const float *alibi_slopes; /* [q_heads]; NULL for those of pd_sdpa_alibi_slope */

    const int32_t *q_lengths, *kv_lengths; /* [batch]. NULL for a ragged side whose sequences leave no gaps */
    const int32_t *q_offsets, *kv_offsets; /* [batch + 1], in tokens */
    const int32_t *k_pages, *v_pages;      /* [batch][table_stride]; v_pages is by default k_pages */

    const int64_t *seed, *offset;
    float *dropout_dump; /* dense [batch][q_heads][q_len][kv_len]: 1 for kept, 0 for dropped, undefined where hidden */
    const uint8_t *dropout_mask;
    const float *dropout_scale, *dropout_scale_inverse; /* backward may be given the inverse, or computes it */

    pd_sdpa_fp8_args fp8;
    const void *reserved[8];
} pd_sdpa_args;

/* Checks all that is the same on every back end. `complete`, if not NULL, gets the description with its defaults filled
 * in, strides included. */
PD_SDPA_API pd_sdpa_status pd_sdpa_validate(const pd_sdpa_desc *desc, pd_sdpa_desc *complete);

/* The slopes of the ALiBi paper. */
PD_SDPA_API float pd_sdpa_alibi_slope(int32_t head, int32_t n_heads);

/* ---------------------------------------------------------------- the simple case */

/* Finds or builds the plan, takes a workspace in stream order, and executes. */
PD_SDPA_API pd_sdpa_status pd_sdpa_run(pd_sdpa_context *context, const pd_sdpa_desc *desc, const pd_sdpa_args *args,
                                       pd_sdpa_stream stream);

/* Splits a projection of [batch][token][Q, K and V's heads][dim] into three dense tensors, adds its bias, and scales Q.
 */
typedef struct {
    pd_sdpa_type type;     /* F32, F16 or BF16, of all five */
    pd_sdpa_layout layout; /* of the results: BHSD or BSHD */
    int32_t batch, tokens, q_heads, kv_heads, dim;
    float q_scale; /* by default 1 / sqrt(dim); attend with a scale of 1 afterwards */
    const void *qkv;
    const void *bias; /* [(q_heads + 2 * kv_heads) * dim], or NULL */
    void *q, *k, *v;
    uint64_t reserved[4];
} pd_sdpa_qkv_split;

PD_SDPA_API pd_sdpa_status pd_sdpa_split_qkv(pd_sdpa_context *context, const pd_sdpa_qkv_split *split,
                                             pd_sdpa_stream stream);

/* ---------------------------------------------------------------- back ends */

typedef enum {
    PD_SDPA_AUTO,   /* the first of the device's back ends that can */
    PD_SDPA_CUDNN,  /* NVIDIA's library */
    PD_SDPA_NATIVE, /* this library's own kernels */
} pd_sdpa_backend;

/* NULL after the last. */
PD_SDPA_API const char *pd_sdpa_backend_name(pd_sdpa_backend backend);
/* PD_SDPA_UNSUPPORTED comes with the reason. Compiles nothing. */
PD_SDPA_API pd_sdpa_status pd_sdpa_supports(pd_sdpa_context *context, const pd_sdpa_desc *desc,
                                            pd_sdpa_backend backend);

/* ---------------------------------------------------------------- cached plans */

/* A description, the engines that can compute it, and the one that does. */
typedef struct pd_sdpa_plan pd_sdpa_plan;

/* Equal for descriptions that mean the same, on contexts of the same identity. */
typedef struct {
    uint8_t bytes[16];
} pd_sdpa_key;

PD_SDPA_API pd_sdpa_status pd_sdpa_key_of(pd_sdpa_context *context, const pd_sdpa_desc *desc, pd_sdpa_backend backend,
                                          pd_sdpa_key *out);

/* A plan that is ready to execute, from the cache, from plan_dir or newly built, which can take a second on a GPU. It
 * is shared, so it cannot be shaped. It stays valid until released, also if the cache drops it. */
PD_SDPA_API pd_sdpa_status pd_sdpa_get_plan(pd_sdpa_context *context, const pd_sdpa_desc *desc, pd_sdpa_backend backend,
                                            pd_sdpa_plan **out);
/* The same, but never waits for a compiler: gives PD_SDPA_PENDING while other threads build the plan. `out` may be
 * NULL, to warm the cache. */
PD_SDPA_API pd_sdpa_status pd_sdpa_request_plan(pd_sdpa_context *context, const pd_sdpa_desc *desc,
                                                pd_sdpa_backend backend, pd_sdpa_plan **out);
PD_SDPA_API void pd_sdpa_release(pd_sdpa_plan *plan);

typedef struct {
    uint64_t hits, misses; /* a miss is a plan that had to be built or loaded */
    uint64_t loads;        /* the misses that plan_dir served */
    uint64_t build_ns;
    uint32_t n_plans;
} pd_sdpa_cache_stats;

PD_SDPA_API pd_sdpa_cache_stats pd_sdpa_get_cache_stats(pd_sdpa_context *context);

/* ---------------------------------------------------------------- executing */

/* Of the selected engine. It needs 256-byte alignment and no initial value, and serves one execution at a time. */
PD_SDPA_API size_t pd_sdpa_workspace_bytes(const pd_sdpa_plan *plan);
/* Queues the work on the stream, where it may be captured. Allocates no device memory, and waits for nothing. */
PD_SDPA_API pd_sdpa_status pd_sdpa_execute(const pd_sdpa_plan *plan, const pd_sdpa_args *args, void *workspace,
                                           pd_sdpa_stream stream);

/* One execution as a CUDA graph. The CPU's twin remembers the call. Keeps the plan alive. */
typedef struct pd_sdpa_graph pd_sdpa_graph;

PD_SDPA_API pd_sdpa_status pd_sdpa_capture(pd_sdpa_plan *plan, const pd_sdpa_args *args, void *workspace,
                                           pd_sdpa_graph **out);
/* Later launches use these pointers. */
PD_SDPA_API pd_sdpa_status pd_sdpa_rebind(pd_sdpa_graph *graph, const pd_sdpa_args *args, void *workspace);
PD_SDPA_API pd_sdpa_status pd_sdpa_launch(pd_sdpa_graph *graph, pd_sdpa_stream stream);
PD_SDPA_API void pd_sdpa_graph_free(pd_sdpa_graph *graph);

/* ---------------------------------------------------------------- choosing an engine yourself */

/* Where candidates come from, in this order. 0 means FAST | FALLBACK. */
enum {
    PD_SDPA_HEURISTIC_FAST = 1,     /* cuDNN's mode A */
    PD_SDPA_HEURISTIC_ACCURATE = 2, /* mode B: slower to ask, and better at ranking */
    PD_SDPA_HEURISTIC_FALLBACK = 4, /* engines that work, whatever their speed */
};

/* An engine's notes on its numbers, then on its behaviour. */
enum {
    PD_SDPA_NOTE_TENSOR_CORES = 1 << 0,
    PD_SDPA_NOTE_NARROWS_INPUTS = 1 << 1,
    PD_SDPA_NOTE_NARROW_SUMS = 1 << 2,
    PD_SDPA_NOTE_NONDETERMINISTIC = 1 << 3,
    PD_SDPA_NOTE_STRICT_NAN = 1 << 4,
    PD_SDPA_NOTE_COMPILES = 1 << 16, /* when it is built */
    PD_SDPA_NOTE_NATIVE_GRAPHS = 1 << 17,
};

typedef struct {
    char name[96];
    pd_sdpa_backend backend;
    uint32_t notes;
    size_t workspace_bytes; /* an estimate until it is built */
    float time_us;          /* from pd_sdpa_autotune; 0 before */
    bool built, selected;
    uint64_t reserved[2];
} pd_sdpa_engine;

/* A plan of your own, with its candidates listed, best first, and none built. */
PD_SDPA_API pd_sdpa_status pd_sdpa_plan_new(pd_sdpa_context *context, const pd_sdpa_desc *desc, pd_sdpa_backend backend,
                                            uint32_t heuristics, pd_sdpa_plan **out);
/* With its defaults filled in. */
PD_SDPA_API const pd_sdpa_desc *pd_sdpa_plan_desc(const pd_sdpa_plan *plan);
/* NULL after the last. Valid until the plan is shaped again. */
PD_SDPA_API const pd_sdpa_engine *pd_sdpa_engine_at(const pd_sdpa_plan *plan, int32_t index);

typedef struct {
    const char *name_has, *name_lacks;
    bool limit_workspace;
    size_t max_workspace_bytes; /* also holds for what engines turn out to need once they are built */
    uint32_t required_notes, banned_notes;
    uint64_t reserved[2];
} pd_sdpa_filter;

/* Drops the candidates that do not pass, and renumbers the rest. If none would be left, fails and drops nothing. */
PD_SDPA_API pd_sdpa_status pd_sdpa_filter_engines(pd_sdpa_plan *plan, const pd_sdpa_filter *filter);

enum { PD_SDPA_FIRST_THAT_BUILDS = -1, PD_SDPA_ALL_THAT_BUILD = -2 };

/* Builds the engine with this index, or as one of the two values says. Selects the first built, if none is selected. */
PD_SDPA_API pd_sdpa_status pd_sdpa_build(pd_sdpa_plan *plan, int32_t engine);
/* Makes this engine the one that executes, and builds it if need be. */
PD_SDPA_API pd_sdpa_status pd_sdpa_select(pd_sdpa_plan *plan, int32_t engine);
/* Builds all engines, times them on these arguments with a workspace of its own, and selects the fastest. */
PD_SDPA_API pd_sdpa_status pd_sdpa_autotune(pd_sdpa_plan *plan, const pd_sdpa_args *args, pd_sdpa_stream stream);

/* The description and the selected engine as bytes, to be freed with free(). They hold GPU code, so load only what you
 * would run. */
PD_SDPA_API pd_sdpa_status pd_sdpa_save(const pd_sdpa_plan *plan, void **bytes, size_t *size);
/* Gives a plan that is ready to execute. One that was saved under another identity is built anew from its description,
 * and `rebuilt`, which may be NULL, says so. Damaged bytes are PD_SDPA_INVALID. */
PD_SDPA_API pd_sdpa_status pd_sdpa_load(pd_sdpa_context *context, const void *bytes, size_t size, pd_sdpa_plan **out,
                                        bool *rebuilt);

/* ---------------------------------------------------------------- a server's batches */

/* Causal attention, aligned bottom-right, for ragged batches over paged pools: the daemon's own steps. The lengths are
 * known on the host here, so a batcher shares a batch's keys evenly over a GPU, and picks kernels for its decodes and
 * for its chunks. It builds and allocates all that it needs when it is made. One thread and one stream at a time use
 * it, and a failure of the device sticks. */
typedef struct pd_sdpa_batcher pd_sdpa_batcher;

/* Fields and their defaults are those of pd_sdpa_desc. */
typedef struct {
    pd_sdpa_backend backend;
    pd_sdpa_type type;    /* F32 on the CPU; F16 or BF16 on a GPU */
    pd_sdpa_type kv_type; /* on a GPU, `type` or FP8_E4M3 */
    int32_t q_heads, kv_heads, dim;
    int32_t page_tokens, n_pages;
    int32_t max_batch, max_total_q, max_kv_len;
    int32_t left_bound;
    float scale;
    bool invariant;
    uint64_t reserved[4];
} pd_sdpa_batcher_desc;

/* Its queries are its last q_len positions. */
typedef struct {
    int32_t q_len, kv_len;
    const int32_t *pages; /* in host memory */
} pd_sdpa_sequence;

/* Aligned to 16 bytes. */
typedef struct {
    const void *q;              /* [query][head][dim], one sequence after the other */
    const void *k, *v;          /* [page][head][token][dim], finite throughout */
    void *o;                    /* lies as Q does */
    float descale_k, descale_v; /* of FP8 pools; by default 1 */
    uint64_t reserved[4];
} pd_sdpa_layer;

/* `config` may be NULL. */
PD_SDPA_API pd_sdpa_status pd_sdpa_batcher_new(const pd_sdpa_config *config, const pd_sdpa_batcher_desc *desc,
                                               pd_sdpa_batcher **out);
PD_SDPA_API void pd_sdpa_batcher_free(pd_sdpa_batcher *batcher);
/* Once for a step, with the sequences sorted by q_len, fewest first. Keeps no pointer into them. Waits until the stream
 * has reached the batch before last. */
PD_SDPA_API pd_sdpa_status pd_sdpa_batcher_prepare(pd_sdpa_batcher *batcher, const pd_sdpa_sequence *sequences,
                                                   int32_t count, pd_sdpa_stream stream);
/* Once for each of its layers, after their keys and values have been stored. */
PD_SDPA_API pd_sdpa_status pd_sdpa_batcher_attend(pd_sdpa_batcher *batcher, const pd_sdpa_layer *layer,
                                                  pd_sdpa_stream stream);

#ifdef __cplusplus
}
#endif

#endif
