/* A list of headers in one buffer, as name, NUL, value, NUL, and so on. Names are in lower case. */
#ifndef PD_SERVER_HTTP_HEADERS_H
#define PD_SERVER_HTTP_HEADERS_H

#include "base/buffer.h"

/* Neither text may hold a NUL. */
void pd_headers_add(pd_buf *headers, pd_str name, pd_str value);
/* Takes the first header off `rest`, or returns false. */
bool pd_headers_next(pd_str *rest, pd_str *name, pd_str *value);
/* The first of that name. `data` is NULL if there is none. */
pd_str pd_headers_find(const pd_buf *headers, const char *name);
size_t pd_headers_count(const pd_buf *headers, const char *name);

/* Ignores case. False for an absent value. */
bool pd_header_is(pd_str value, const char *text);

#endif
