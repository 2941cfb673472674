/* The disk tier: a store that keeps its index in memory, and leaves all file work after start-up to its own threads.
 *
 * The index is this process's view. It takes in every entry found at start-up, whichever model wrote it, so those of
 * other models count against the cap and age out. An entry that another process has since removed is a miss. */
#ifndef PD_KVCACHE_DISK_H
#define PD_KVCACHE_DISK_H

#include "kvcache/store.h"

pd_status pd_kv_disk_open(const char *path, uint64_t capacity_bytes, size_t page_bytes, pd_kv_store **out,
                          pd_error *err);
/* Waits for the reads and writes that were started. Takes NULL. */
void pd_kv_disk_close(pd_kv_store *store);

#endif
