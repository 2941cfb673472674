/* Jansson's parser, made safe against running out of memory. Called directly, it then reports a syntax error, drops
 * bytes or aborts. */
#ifndef PD_BASE_JSON_READER_H
#define PD_BASE_JSON_READER_H

#include "base/buffer.h"

#include <jansson.h>

/* As json_loadb. `*out` is NULL after PD_INVALID and PD_NO_MEMORY, and `cause`, which may be NULL, describes either. */
pd_status pd_json_read(pd_str text, size_t flags, json_t **out, json_error_t *cause);

#endif
