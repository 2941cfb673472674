/* What a kind of device and its back ends give the library. No vendor's type appears here.
 *
 * Descriptions arrive valid and complete: every default, stride and bound is filled in, a broadcast axis has stride 0,
 * and `padded` is set with pages. Arguments arrive with every pointer that the description needs, v_pages included. Any
 * function may be called from several threads at once, but a graph is used by one at a time. */
#ifndef PD_ATTENTION_SDPA_BACKEND_H
#define PD_ATTENTION_SDPA_BACKEND_H

#include "attention/paged_attention.h"
#include "base/buffer.h"
#include "device/device.h"

enum { PD_SDPA_MAX_ENGINES = 32, PD_SDPA_MAX_BACKENDS = 2 };

typedef struct pd_sdpa_platform pd_sdpa_platform;

/* A graph is a description in the back end's terms, with its candidates. A kernel is one candidate, built; it outlives
 * its graph, and may borrow the description. */
typedef struct {
    pd_sdpa_backend id;
    bool compiles; /* so its kernels are worth keeping on disk, and building in the background */

    /* Refuses with PD_UNSUPPORTED and the reason. Fills each engine's name, notes and workspace_bytes. */
    pd_status (*describe)(pd_sdpa_platform *platform, const pd_sdpa_desc *desc, uint32_t heuristics, void **graph,
                          pd_sdpa_engine engines[PD_SDPA_MAX_ENGINES], uint32_t *n_engines, pd_error *err);
    void (*free_graph)(void *graph);

    pd_status (*build)(void *graph, uint32_t engine, void **kernel, pd_error *err);
    pd_status (*save)(const void *kernel, pd_buf *out, pd_error *err);
    /* What `save` wrote under the same identity. */
    pd_status (*load)(pd_sdpa_platform *platform, const pd_sdpa_desc *desc, pd_str saved, void **kernel, pd_error *err);
    void (*free_kernel)(void *kernel);

    size_t (*workspace_bytes)(const void *kernel);
    pd_status (*execute)(const void *kernel, const pd_sdpa_args *args, void *workspace, pd_sdpa_stream stream,
                         pd_error *err);
} pd_sdpa_backend_ops;

/* Queues some work on the stream. */
typedef struct {
    pd_status (*queue)(void *context, pd_sdpa_stream stream, pd_error *err);
    void *context;
} pd_sdpa_work;

typedef struct {
    void (*close)(pd_sdpa_platform *platform);
    pd_status (*alloc)(pd_sdpa_platform *platform, size_t bytes, void **out, pd_error *err);
    void (*free)(pd_sdpa_platform *platform, void *memory);
    /* Short-lived memory, taken and returned in stream order, cheaply. */
    pd_status (*borrow)(pd_sdpa_platform *platform, size_t bytes, pd_sdpa_stream stream, void **out, pd_error *err);
    void (*give_back)(pd_sdpa_platform *platform, void *memory, pd_sdpa_stream stream);
    pd_status (*copy)(pd_sdpa_platform *platform, void *to, const void *from, size_t bytes, pd_sdpa_stream stream,
                      pd_error *err);
    pd_status (*synchronize)(pd_sdpa_platform *platform, pd_sdpa_stream stream, pd_error *err);
    /* `split` is valid and complete. */
    pd_status (*split_qkv)(pd_sdpa_platform *platform, const pd_sdpa_qkv_split *split, pd_sdpa_stream stream,
                           pd_error *err);

    /* These three are NULL on a device without graphs. `record` makes *recording if that is NULL, and else updates it.
     */
    pd_status (*record)(pd_sdpa_platform *platform, pd_sdpa_work work, void **recording, pd_error *err);
    pd_status (*replay)(void *recording, pd_sdpa_stream stream, pd_error *err);
    void (*free_recording)(void *recording);
} pd_sdpa_platform_ops;

/* The first member of each platform's own state. */
struct pd_sdpa_platform {
    const pd_sdpa_platform_ops *ops;
    const pd_sdpa_backend_ops *backends[PD_SDPA_MAX_BACKENDS]; /* the preferred first; NULL after the last */
    char identity[160];                                        /* all that decides whether a saved kernel is good */
};

/* Borrows the device. */
typedef pd_status pd_sdpa_open_fn(pd_device *device, pd_sdpa_platform **out, pd_error *err);

pd_sdpa_open_fn pd_cpu_sdpa_open;
/* The CUDA module exports a pd_sdpa_open_fn under this name. */
#define PD_CUDA_SDPA_SYMBOL "pd_cuda_sdpa_open"

#endif
