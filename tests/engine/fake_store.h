/* A small store in memory whose work ends late and in any order, and which now and then finds an entry damaged. */
#ifndef PD_TESTS_ENGINE_FAKE_STORE_H
#define PD_TESTS_ENGINE_FAKE_STORE_H

#include "kvcache/store.h"

pd_kv_store *fake_store_new(uint32_t n_pages, size_t page_bytes, uint64_t seed);
void fake_store_free(pd_kv_store *store);

#endif
