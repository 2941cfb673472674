#include "kvcache/pool.h"
#include "tests/support/check.h"

/* All in one bucket, so that the index's chains are exercised. */
#define KEY(n) (&(pd_kv_key){.bytes[31] = (n)})

static int32_t add_cached(pd_kv_pool *pool, uint8_t n) {
    int32_t page = pd_kv_pool_take(pool);
    CHECK(pd_kv_pool_publish(pool, page, KEY(n)));
    pd_kv_pool_release(pool, page);
    return page;
}

TEST(takes_free_pages_and_then_the_least_recently_used) {
    pd_kv_pool *pool = pd_kv_pool_new(4);
    int32_t first = add_cached(pool, 1), second = add_cached(pool, 2), third = add_cached(pool, 3);
    pd_kv_pool_touch(pool, first);
    CHECK_EQ(pd_kv_pool_take(pool), 4);
    CHECK_EQ(pd_kv_pool_take(pool), second);
    CHECK_EQ(pd_kv_pool_find(pool, KEY(2)), 0);
    CHECK_EQ(pd_kv_pool_find(pool, KEY(1)), first);
    pd_kv_pool_hold(pool, third);
    CHECK_EQ(pd_kv_pool_take(pool), first);
    CHECK_EQ(pd_kv_pool_available(pool), 0);
    pd_kv_pool_check(pool);
    pd_kv_pool_free(pool);
}

TEST(a_pin_defers_eviction_without_counting_as_a_use) {
    pd_kv_pool *pool = pd_kv_pool_new(3);
    int32_t first = add_cached(pool, 1), second = add_cached(pool, 2);
    add_cached(pool, 3);
    pd_kv_pool_pin(pool, first);
    CHECK_EQ(pd_kv_pool_available(pool), 2);
    CHECK_EQ(pd_kv_pool_usage(pool).n_held, 0);
    CHECK_EQ(pd_kv_pool_take(pool), second);
    pd_kv_pool_unpin(pool, first);
    CHECK_EQ(pd_kv_pool_take(pool), first);
    pd_kv_pool_check(pool);
    pd_kv_pool_free(pool);
}

TEST(a_promise_keeps_its_key_until_nothing_could_fulfil_it) {
    pd_kv_pool *pool = pd_kv_pool_new(2);
    int32_t page = pd_kv_pool_take(pool), twin = pd_kv_pool_take(pool);
    CHECK(pd_kv_pool_promise(pool, page, KEY(1)));
    CHECK(!pd_kv_pool_publish(pool, twin, KEY(1)));
    CHECK_EQ(pd_kv_pool_find_published(pool, KEY(1)), 0);
    pd_kv_pool_pin(pool, page);
    pd_kv_pool_release(pool, page);
    CHECK_EQ(pd_kv_pool_find(pool, KEY(1)), page);
    pd_kv_pool_unpin(pool, page);
    CHECK_EQ(pd_kv_pool_usage(pool).n_free, 1);
    CHECK(pd_kv_pool_publish(pool, twin, KEY(1)));
    pd_kv_pool_check(pool);
    pd_kv_pool_free(pool);
}
