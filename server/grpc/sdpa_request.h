/* An SdpaRequest as the attention library takes it. The library trusts its arguments, so every size, length, offset
 * and page is checked here against the tensors that were sent. */
#ifndef PD_SERVER_GRPC_SDPA_REQUEST_H
#define PD_SERVER_GRPC_SDPA_REQUEST_H

#include "attention/paged_attention.h"
#include "server/grpc/tensor.h"

enum { PD_SDPA_MAX_OPERANDS = 64 };

/* What one pointer of pd_sdpa_args leads to. */
typedef struct {
    size_t argument;  /* its offset in pd_sdpa_args */
    const void *data; /* NULL for a result */
    size_t bytes;
} pd_sdpa_operand;

/* Its operands point into the request and into itself, so neither may move. */
typedef struct {
    pd_sdpa_desc forward, backward;
    bool runs_forward, runs_backward;
    pd_sdpa_backend backend;
    paged_v1_DType out_type;
    uint32_t o_shape[4], stats_shape[3]; /* with the axes of q, and with one fewer */
    pd_sdpa_operand operands[PD_SDPA_MAX_OPERANDS];
    size_t n_operands;

    uint32_t whole_offsets[2][2];
    uint32_t *full_lengths;
    float dropout_scale;
} pd_sdpa_task;

/* Fills a zeroed task. Free it in either case. */
pd_status pd_sdpa_task_read(const paged_v1_SdpaRequest *request, pd_sdpa_task *task, pd_error *err);
void pd_sdpa_task_free(pd_sdpa_task *task);

#endif
