/* A back end with a pool of random keys and values, on which batches are run and checked against float64.
 * On a deterministic device, parts of each batch are run again alone and must give the same bits.
 * PD_TEST_ATTENTION=native|cudnn|auto picks the back end. */
#ifndef PD_TESTS_ATTENTION_SCENE_H
#define PD_TESTS_ATTENTION_SCENE_H

#include "attention/attention.h"
#include "tests/device/rig.h"

typedef struct scene scene;

/* `count` sequences alike. A list of them ends with a count of 0. */
typedef struct {
    uint32_t count, n_queries, n_keys;
} scene_seqs;

enum {
    SCENE_UNPADDED = 1,  /* decodes are not padded to their bucket */
    SCENE_STORED = 2,    /* store_kv writes the queries and the new keys just before, with no wait between */
    SCENE_IN_GRAPH = 4,  /* recorded if the rows differ from the last recording's, and then replayed */
    SCENE_FOLLOWED = 8,  /* another batch is prepared and run before the device has finished this one */
    SCENE_FAR_PAGES = 16 /* on pages more than 2^31 elements into the pool */
};

/* Follows rig_open. Sets the choice and the scale. NULL if the back end refuses. The pool holds `pool_tokens` for each
 * group. `effort` is about how many multiply-adds the reference spends on a batch; outputs beyond that are only
 * checked to be plausible. */
scene *scene_new(pd_attn_config config, uint32_t pool_tokens, uint64_t effort);
void scene_free(scene *s);

void scene_check(scene *s, const char *name, unsigned options, const scene_seqs *list);
#define SCENE_CHECK(s, name, options, ...) scene_check(s, name, options, (const scene_seqs[]){__VA_ARGS__, {0}})

#endif
