/* Pages that a pool's owner lends to another thread. The two meet at a shelf, and neither ever waits for the other:
 * the borrower says how many it wants there, and the owner fills or clears the shelf when it next comes by. */
#ifndef PD_KVCACHE_LENDER_H
#define PD_KVCACHE_LENDER_H

#include "kvcache/pool.h"

typedef struct pd_kv_lender pd_kv_lender;

typedef struct {
    uint32_t n_lent; /* held in the pool on the borrower's behalf */
    uint32_t n_owed; /* wanted, but not available: the owner should make room */
} pd_kv_loan;

typedef struct {
    int32_t *pages; /* with room for the most that may be lent */
    uint32_t count;
} pd_page_stack;

typedef enum { PD_LENDER_OWNER, PD_LENDER_BORROWER } pd_lender_side;

/* NULL without memory. */
pd_kv_lender *pd_kv_lender_new(uint32_t max_pages);
/* Takes NULL. */
void pd_kv_lender_free(pd_kv_lender *lender);
/* `wake` tells that side to come by. It runs on the other's thread, and must not call the lender. Once this returns,
 * the former callback is not called again. */
void pd_kv_lender_set_wake(pd_kv_lender *lender, pd_lender_side side, void (*wake)(void *context), void *context);

/* For the borrower. Brings `spare` as near to `n_wanted` pages as the shelf allows, and orders the rest. Nothing may
 * still read or write the pages in `spare`. */
void pd_kv_lender_trade(pd_kv_lender *lender, pd_page_stack *spare, uint32_t n_wanted);
/* For the owner. Takes no lock while there is nothing to do. */
pd_kv_loan pd_kv_lender_settle(pd_kv_lender *lender, pd_kv_pool *pool);

#endif
