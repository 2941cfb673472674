/* The KV files that we store. The first part damages a good entry, where a dot leaves a byte as it is. The second ends
 * the name of a stray file. Only an unchanged file may be accepted. */
#include "base/file.h"
#include "kvcache/disk_entry.h"
#include "tests/fuzz/fuzz.h"

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#define ZEROS "00000000000000000000000000000000"

static const char page[] = "the keys and values of one page";

/* The file takes the size of the mask. Returns whether it is still the same. */
static bool damage(const char *name, pd_str mask) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", fuzz_folder(), name);
    pd_buf good = {0}, bad = {0};
    PD_ASSERT(pd_file_read(path, SIZE_MAX, &good, NULL) == PD_OK);
    for (size_t i = 0; i < mask.size; i++)
        pd_buf_putc(&bad, (char)((mask.data[i] ^ '.') ^ (i < good.size ? good.data[i] : 0)));
    fuzz_put_file(name, pd_buf_str(&bad));
    bool intact = good.size == bad.size && memcmp(good.data, pd_buf_str(&bad).data, good.size) == 0;
    pd_buf_free(&good);
    pd_buf_free(&bad);
    return intact;
}

static void list_beside_stray(int folder, pd_str suffix) {
    char name[NAME_MAX];
    snprintf(name, sizeof name, "pages/" ZEROS "f%.*s", (int)suffix.size, suffix.data);
    if (strchr(name + strlen("pages/"), '/')) return;
    fuzz_put_file(name, pd_str_of("stray"));
    pd_buf infos = {0};
    PD_ASSERT(pd_kv_entries_list(folder, &infos, NULL) == PD_OK && infos.size <= 2 * sizeof(pd_kv_entry_info));
    pd_buf_free(&infos);
    fuzz_put_file(name, (pd_str){0});
}

static void read_entry(pd_str mask, pd_str suffix) {
    int folder;
    pd_kv_key key = {0};
    char got[sizeof page];
    PD_ASSERT(pd_kv_entries_open(fuzz_folder(), &folder, NULL) == PD_OK);
    PD_ASSERT(pd_kv_entry_write(folder, &key, page, sizeof page) == 0);
    bool intact = damage("pages/" ZEROS ZEROS, mask);
    list_beside_stray(folder, suffix);
    PD_ASSERT((pd_kv_entry_read(folder, &key, got, sizeof got) == 0) == intact);
    PD_ASSERT(intact ? memcmp(got, page, sizeof page) == 0 : faccessat(folder, ZEROS ZEROS, F_OK, 0) != 0);
    close(folder);
}

void fuzz_one(pd_str input) {
    pd_str mask = fuzz_next_part(&input);
    read_entry(mask, fuzz_next_part(&input));
}
