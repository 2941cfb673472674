/* Holding work to some of a GPU's SMs, with the driver's green contexts. cuDNN's own target for the number of SMs is
 * refused by all its attention engines. */
#ifndef PD_ATTENTION_CUDA_PARTITION_H
#define PD_ATTENTION_CUDA_PARTITION_H

#include "attention/sdpa/backend.h"

enum { PD_SMS_PER_GROUP = 8 }; /* a partition is made of whole groups */

typedef struct pd_partitions pd_partitions;
typedef struct pd_partition pd_partition;

/* Asks nothing of the driver yet. */
pd_status pd_partitions_new(pd_partitions **out, pd_error *err);
void pd_partitions_free(pd_partitions *partitions);

/* The largest within the limit, on the thread's current GPU. It lasts as long as `partitions`. */
pd_status pd_partition_within(pd_partitions *partitions, uint32_t sm_limit, const pd_partition **out, pd_error *err);
/* Runs the work there, in the order of `stream`. */
pd_status pd_partition_queue(const pd_partition *partition, pd_sdpa_work work, pd_sdpa_stream stream, pd_error *err);

#endif
