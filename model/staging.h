/* A step, copied into the flat arrays that a device reads.
 *
 * The arrays share one block, which the host and the device lay out alike around an origin:
 *
 *     results | faults, tokens, positions, owners, pages | logit rows, sample rows, biases
 *             ^ origin
 *     <-download----->
 *             <------------------------------upload------------------------------------->
 *
 * Each array is only as long as the step needs, so one short copy goes each way. Where the arrays of the middle part
 * start depends on the number of rows alone, which keeps them at fixed addresses for a bucket's graph. */
#ifndef PD_MODEL_STAGING_H
#define PD_MODEL_STAGING_H

#include "model/forward.h"

typedef struct {
    uint32_t n_rows, n_logit_rows; /* padding included */
    uint32_t n_results, n_biases;
} pd_block_shape;

typedef struct {
    pd_sample_result *results;
    pd_rows rows;
    pd_sample_row *sample_rows;
    pd_logit_bias *biases;
    size_t download_bytes; /* from `results` */
    size_t upload_bytes;   /* from `rows.faults` */
} pd_block;

/* Allocates a block that fits any step within the limits, and gives its origin. */
pd_status pd_block_allocate(pd_device *device, bool on_host, const pd_step_limits *limits, uint32_t n_groups,
                            char **origin, pd_error *err);
pd_block pd_block_at(char *origin, pd_block_shape shape, uint32_t n_groups);

typedef struct {
    uint32_t n_tokens, index;
} pd_seq_order;

typedef struct {
    uint32_t first_mask;
    uint32_t first_fault;  /* the flag of its tokens, after which each guess has its own */
    uint32_t first_sample; /* among the results */
    uint32_t n_drafts;
} pd_seq_place;

typedef struct {
    pd_step_limits limits;
    uint32_t page_tokens, n_groups;
    char *origin; /* in host memory */

    pd_block_shape shape;
    bool only_decodes; /* every sequence has one token, and samples */
    bool has_drafts;
    uint32_t n_masks;
    pd_attn_batch batch;
    pd_seq_result *results; /* in the step's order */

    pd_seq_place *places; /* in the step's order */
    pd_seq_order *order;
    pd_attn_seq *attn_seqs;
    int32_t *page_tables;
} pd_staging;

/* The most rows that a step has, once padded. */
uint32_t pd_max_step_rows(const pd_step_limits *limits);

/* On failure too, pd_staging_free undoes it. */
pd_status pd_staging_init(pd_staging *staging, pd_device *device, const pd_step_limits *limits,
                          const pd_kv_layout *layout, pd_error *err);
void pd_staging_free(pd_staging *staging);
/* Keeps no pointer into the step. With `pad`, a step of only decodes is padded to its bucket. */
void pd_staging_fill(pd_staging *staging, const pd_step *step, bool pad);
/* Once the block has been downloaded. */
const pd_seq_result *pd_staging_results(pd_staging *staging);

#endif
