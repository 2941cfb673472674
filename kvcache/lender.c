#include "kvcache/lender.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

typedef struct {
    void (*wake)(void *context);
    void *context;
} bell;

struct pd_kv_lender {
    pd_kv_loan loan; /* the owner's */
    atomic_bool is_unsettled;

    pthread_mutex_t mutex; /* guards what follows */
    bell bells[2];         /* by side */
    uint32_t n_ordered, n_shelved;
    int32_t shelf[];
};

pd_kv_lender *pd_kv_lender_new(uint32_t max_pages) {
    pd_kv_lender *lender = calloc(1, sizeof *lender + max_pages * sizeof *lender->shelf);
    if (lender) pthread_mutex_init(&lender->mutex, NULL);
    return lender;
}

void pd_kv_lender_free(pd_kv_lender *lender) {
    if (!lender) return;
    pthread_mutex_destroy(&lender->mutex);
    free(lender);
}

static void ring(const pd_kv_lender *lender, pd_lender_side side) {
    if (lender->bells[side].wake) lender->bells[side].wake(lender->bells[side].context);
}

void pd_kv_lender_set_wake(pd_kv_lender *lender, pd_lender_side side, void (*wake)(void *context), void *context) {
    pthread_mutex_lock(&lender->mutex);
    lender->bells[side] = (bell){wake, context};
    pthread_mutex_unlock(&lender->mutex);
}

void pd_kv_lender_trade(pd_kv_lender *lender, pd_page_stack *spare, uint32_t n_wanted) {
    pthread_mutex_lock(&lender->mutex);
    while (spare->count > n_wanted) lender->shelf[lender->n_shelved++] = spare->pages[--spare->count];
    while (spare->count < n_wanted && lender->n_shelved)
        spare->pages[spare->count++] = lender->shelf[--lender->n_shelved];
    lender->n_ordered = n_wanted - spare->count;
    if (lender->n_ordered != lender->n_shelved && !atomic_exchange(&lender->is_unsettled, true))
        ring(lender, PD_LENDER_OWNER);
    pthread_mutex_unlock(&lender->mutex);
}

pd_kv_loan pd_kv_lender_settle(pd_kv_lender *lender, pd_kv_pool *pool) {
    if (!atomic_load(&lender->is_unsettled)) return lender->loan;
    pthread_mutex_lock(&lender->mutex);
    uint32_t n_before = lender->n_shelved;
    while (lender->n_shelved > lender->n_ordered) pd_kv_pool_release(pool, lender->shelf[--lender->n_shelved]);
    while (lender->n_shelved < lender->n_ordered && pd_kv_pool_available(pool))
        lender->shelf[lender->n_shelved++] = pd_kv_pool_take(pool);
    lender->loan.n_lent += lender->n_shelved - n_before;
    lender->loan.n_owed = lender->n_ordered - lender->n_shelved;
    atomic_store(&lender->is_unsettled, lender->loan.n_owed > 0);
    if (lender->n_shelved > n_before) ring(lender, PD_LENDER_BORROWER);
    pthread_mutex_unlock(&lender->mutex);
    return lender->loan;
}
