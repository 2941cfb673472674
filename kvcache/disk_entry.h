/* The disk tier's files: one per page, named by its key, in a folder that only the user can enter.
 *
 *   magic[8]  version:u32  zero:u32  page_bytes:u64  checksum:u64  key[32]  page
 *
 * Numbers are in the machine's byte order, as the page's are. A file appears under its name only when it is whole. It
 * is not synced: what a power cut tears, the checksum (XXH3) catches. These functions wait for the disk, and are for
 * any thread. */
#ifndef PD_KVCACHE_DISK_ENTRY_H
#define PD_KVCACHE_DISK_ENTRY_H

#include "kvcache/key.h"

enum { PD_KV_ENTRY_HEADER_BYTES = 64 };

typedef struct {
    pd_kv_key key;
    uint64_t bytes;
    int64_t used_ns; /* when it was last written or read */
} pd_kv_entry_info;

/* Opens, and if need be makes, the entries' folder below `path`. */
pd_status pd_kv_entries_open(const char *path, int *folder, pd_error *err);
/* Appends a pd_kv_entry_info for each entry, the least recently used first, and removes unfinished ones. */
pd_status pd_kv_entries_list(int folder, pd_buf *infos, pd_error *err);

/* Both return 0 or an errno. An entry that is not this page, whole, is removed, and gives EBADMSG. */
int pd_kv_entry_write(int folder, const pd_kv_key *key, const void *page, size_t page_bytes);
int pd_kv_entry_read(int folder, const pd_kv_key *key, void *page, size_t page_bytes);
void pd_kv_entry_remove(int folder, const pd_kv_key *key);

#endif
