/* Checking descriptions and arguments, and filling in their defaults. */
#ifndef PD_ATTENTION_SDPA_DESC_H
#define PD_ATTENTION_SDPA_DESC_H

#include "attention/paged_attention.h"
#include "base/status.h"

/* Descriptions that mean the same come out as the same bytes, and a complete one comes out unchanged. */
pd_status pd_sdpa_complete(pd_sdpa_desc *desc, pd_error *err);
bool pd_sdpa_same(const pd_sdpa_desc *a, const pd_sdpa_desc *b);
/* Refuses a missing pointer, and one that the complete description would leave unused. */
pd_status pd_sdpa_complete_args(const pd_sdpa_desc *desc, pd_sdpa_args *args, pd_error *err);
pd_status pd_sdpa_complete_split(pd_sdpa_qkv_split *split, pd_error *err);

#endif
