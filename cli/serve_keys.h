/* The API keys of `paged serve`, from all their sources. */
#ifndef PD_CLI_SERVE_KEYS_H
#define PD_CLI_SERVE_KEYS_H

#include "base/buffer.h"
#include "cli/flags.h"

typedef struct {
    pd_text_list list; /* points into the rest, the flags and the environment */
    pd_buf pointers, file_text;
} pd_serve_keys;

/* Fills the zeroed `keys` with those that were `given` and those in `file`, which may be NULL. Free them in any case.
 */
pd_status pd_serve_keys_gather(pd_text_list given, const char *file, pd_serve_keys *keys, pd_error *err);
void pd_serve_keys_free(pd_serve_keys *keys);

#endif
