/* A CPU or a GPU behind one table of operations.
 *
 * Work is queued on a stream and runs in order; the CPU does it before returning. Queuing cannot fail in place: the
 * first failure sticks, later work is dropped, and `poll`, `wait` and `sync` report it. One thread at a time uses a
 * device. */
#ifndef PD_DEVICE_DEVICE_H
#define PD_DEVICE_DEVICE_H

#include "base/status.h"
#include "device/ops.h"

typedef enum { PD_DEVICE_AUTO, PD_DEVICE_CPU, PD_DEVICE_CUDA } pd_device_kind;

/* Operations run on the first. The others carry pages to and from the host beside them. */
typedef enum { PD_STREAM_COMPUTE, PD_STREAM_SAVE, PD_STREAM_RESTORE, PD_N_STREAMS } pd_stream;

typedef struct pd_device pd_device;
typedef struct pd_event pd_event;
typedef struct pd_graph pd_graph;

typedef struct {
    pd_device_kind kind;
    pd_dtype dtype;     /* of a GPU's weights and activations; the CPU keeps weights as stored and computes in float */
    uint32_t n_threads; /* 0 for the processors that we may use */
    /* A row's results depend on nothing else in its batch, bit for bit, in attention too. Not for FP8 or experts. */
    bool deterministic;
} pd_device_config;

/* The largest operations to come. */
typedef struct {
    uint32_t max_rows;       /* for any matrix but the output head */
    uint32_t max_inputs;     /* of any matrix */
    uint32_t max_outputs;    /* stacked, of any matrix but the output head */
    uint32_t max_logit_rows; /* for the output head and for sampling */
    uint32_t vocab_size;
} pd_device_limits;

/* `n_runs` runs of `run_bytes`, between any two of device memory and memory from alloc_host. */
typedef struct {
    void *to;
    const void *from;
    size_t run_bytes, n_runs, to_stride, from_stride;
} pd_strided_copy;

typedef struct {
    void (*close)(pd_device *device);
    void (*memory)(pd_device *device, uint64_t *free_bytes, uint64_t *total_bytes);

    /* For start-up. Memory comes zeroed and aligned to 256 bytes, and lasts until the device is closed, as matrices,
     * events and graphs do. The CPU maps it lazily. alloc_host gives memory that copies need not stage. */
    pd_status (*alloc)(pd_device *device, size_t bytes, void **out, pd_error *err);
    pd_status (*alloc_host)(pd_device *device, size_t bytes, void **out, pd_error *err);
    /* A matrix may fill in the background until finish_loading. */
    pd_status (*load_matrix)(pd_device *device, const pd_matrix_source *source, pd_matrix **out, pd_error *err);
    /* For `experts`: matrices that are alike in their shapes and in `fp8`, without biases. */
    pd_status (*load_stack)(pd_device *device, const pd_matrix_source *sources, uint32_t n_sources, pd_matrix **out,
                            pd_error *err);
    pd_status (*finish_loading)(pd_device *device, pd_error *err);
    /* Allocates scratch space. Once, before the first operation. */
    pd_status (*reserve)(pd_device *device, const pd_device_limits *limits, pd_error *err);
    /* After reserve, whose limits count the router and the inputs of the experts' matrices. */
    pd_status (*reserve_experts)(pd_device *device, const pd_experts_shape *shape, pd_experts_scratch **out,
                                 pd_error *err);

    /* On the compute stream. The host side is from alloc_host and untouched until the copy is over. */
    void (*upload)(pd_device *device, void *to, const void *host, size_t bytes);
    void (*download)(pd_device *device, void *host, const void *from, size_t bytes);
    /* On the compute stream, from any host memory, which is free again on return. May wait for the stream. */
    void (*write)(pd_device *device, void *to, const void *host, size_t bytes);
    void (*copy)(pd_device *device, pd_stream stream, const pd_strided_copy *copy);

    void (*embed)(pd_device *device, const pd_embed_op *op);
    void (*linear)(pd_device *device, const pd_linear_op *op);
    void (*experts)(pd_device *device, const pd_experts_op *op);
    void (*add_norm)(pd_device *device, const pd_add_norm_op *op);
    void (*gather)(pd_device *device, const pd_gather_op *op);
    void (*store_kv)(pd_device *device, const pd_store_kv_op *op);
    void (*sample)(pd_device *device, const pd_sample_op *op);

    pd_status (*new_event)(pd_device *device, pd_event **out, pd_error *err);
    void (*record)(pd_device *device, pd_stream stream, pd_event *event);
    pd_status (*poll)(pd_device *device, pd_event *event, bool *reached, pd_error *err);
    pd_status (*wait)(pd_device *device, pd_event *event, pd_error *err);
    pd_status (*sync)(pd_device *device, pd_error *err); /* every stream */
    /* Between two events that have been reached. NULL on a device that works before it returns. */
    uint64_t (*elapsed_ns)(pd_device *device, pd_event *from, pd_event *to);

    /* NULL on a device without graphs. Between begin and end, operations and attention are recorded, not run. */
    void (*begin_graph)(pd_device *device);
    pd_status (*end_graph)(pd_device *device, pd_graph **out, pd_error *err);
    void (*replay)(pd_device *device, pd_graph *graph);
} pd_device_ops;

/* The first member of each back end's own state. */
struct pd_device {
    const pd_device_ops *ops;
    pd_device_kind kind;
    pd_dtype activation_type;
    bool deterministic;    /* as configured; set by pd_device_open */
    void *module;          /* the CUDA module's handle; NULL on the CPU */
    void *stream;          /* the compute stream, as the attention library takes it; NULL on the CPU */
    char description[160]; /* for the log: the hardware, and the libraries or instruction set in use */
    char reason[256];      /* for the log: why this device was chosen */
};

/* PD_DEVICE_AUTO takes a GPU if one works and the type is not float32, and the CPU otherwise. It fails on a GPU that
 * works but cannot be deterministic when it should. */
pd_status pd_device_open(const pd_device_config *config, pd_device **out, pd_error *err);
void pd_device_close(pd_device *device);

#endif
