/* How cuDNN computes a description: every tensor that its graph names, and where an execution finds it. What cuDNN
 * cannot take as the caller has it, our kernels stage in the workspace. */
#ifndef PD_ATTENTION_CUDNN_RECIPE_H
#define PD_ATTENTION_CUDNN_RECIPE_H

#include "attention/sdpa/sdpa.h"

#include <cudnn.h>

/* Saved plans hold the tensors' numbers and layouts. Raise this when either changes for some description. */
enum { PD_CUDNN_RECIPE_VERSION = 3 };

enum { PD_HOPPER = 90 }; /* its compute capability */
enum { PD_AXIS_BATCH, PD_AXIS_HEAD, PD_AXIS_ROW, PD_AXIS_COLUMN, PD_RANK };

typedef enum {
    PD_T_NONE,
    /* These nine have a row for each token. */
    PD_T_Q,
    PD_T_K,
    PD_T_V,
    PD_T_O,
    PD_T_DO,
    PD_T_DQ,
    PD_T_DK,
    PD_T_DV,
    PD_T_STATS,
    PD_T_OFFSETS, /* and the next eight: where those tensors' ragged sequences start, in elements */
    PD_T_Q_LENGTHS = PD_T_OFFSETS + PD_T_STATS,
    PD_T_KV_LENGTHS,
    PD_T_K_PAGES,
    PD_T_V_PAGES,
    PD_T_SCALE,
    PD_T_BIAS,
    PD_T_DBIAS,
    PD_T_SLOPES,
    PD_T_SHIFTS, /* of each sequence's diagonal */
    PD_T_MINUS_INFINITY,
    PD_T_LEFT_BOUND,
    PD_T_RIGHT_BOUND,
    PD_T_SEED,
    PD_T_RNG_OFFSET,
    PD_T_KEPT, /* dropout's mask, dumped or given */
    PD_T_DROPOUT_SCALE,
    PD_T_DROPOUT_INVERSE,
    /* The backward pass's own sums. */
    PD_T_ROW_SUMS,
    PD_T_DQ_SUMS,
    PD_T_DK_PARTS,
    PD_T_DV_PARTS,
    /* In the order of pd_sdpa_fp8_args. */
    PD_T_DESCALE_Q,
    PD_T_DESCALE_K,
    PD_T_DESCALE_V,
    PD_T_SCALE_S,
    PD_T_DESCALE_S,
    PD_T_SCALE_O,
    PD_T_AMAX_S,
    PD_T_AMAX_O,
    PD_T_DESCALE_O,
    PD_T_DESCALE_DO,
    PD_T_SCALE_DP,
    PD_T_DESCALE_DP,
    PD_T_SCALE_DQ,
    PD_T_SCALE_DK,
    PD_T_SCALE_DV,
    PD_T_AMAX_DQ,
    PD_T_AMAX_DK,
    PD_T_AMAX_DV,
    PD_T_AMAX_DP,
    PD_N_TENSORS,
} pd_tensor_id;

typedef enum {
    PD_ABSENT,
    PD_CALLERS,
    PD_STAGED,   /* in the workspace */
    PD_OPTIONAL, /* the caller's if given, and otherwise staged */
    PD_CONSTANT, /* in the recipe */
} pd_tensor_home;

typedef struct {
    int64_t of[PD_RANK];
} pd_extents;

typedef struct {
    pd_tensor_home home;
    cudnnDataType_t type;
    pd_extents sizes, strides;
    pd_tensor_id offsets; /* if it is ragged */
    size_t staged_at;
    union {
        float real;
        int32_t whole;
    } constant;
} pd_recipe_tensor;

typedef struct {
    pd_sdpa_desc desc;     /* without the bounds that hide nothing */
    bool clears_rows;      /* some queries or keys may take no part, and cuDNN leaves their results undefined */
    bool sums_atomically;  /* dQ, which cuDNN's own notes do not say */
    bool shifts_stats;     /* by the part of ALiBi that the graph leaves out */
    int64_t staged_tokens; /* of ragged statistics */
    size_t staged_bytes;
    pd_recipe_tensor tensors[PD_N_TENSORS];
} pd_recipe;

/* Refuses what cuDNN is known to lack or to get wrong, with the reason. */
pd_status pd_cudnn_check(const pd_sdpa_desc *desc, int capability, pd_error *err);
/* Of a description that has passed that check. */
void pd_recipe_make(pd_recipe *recipe, const pd_sdpa_desc *desc, int capability);

static inline bool pd_recipe_has(const pd_recipe *recipe, pd_tensor_id id) { return recipe->tensors[id].home; }

static inline pd_extents pd_row_major(pd_extents sizes) {
    pd_extents strides = {{0, 0, 0, 1}};
    for (int axis = PD_RANK - 1; axis > 0; axis--) strides.of[axis - 1] = strides.of[axis] * sizes.of[axis];
    return strides;
}

#endif
