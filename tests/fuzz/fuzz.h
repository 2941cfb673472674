/* What the fuzz targets share. They run from the checkout's root, and report a wrong result with PD_ASSERT. */
#ifndef PD_TESTS_FUZZ_FUZZ_H
#define PD_TESTS_FUZZ_FUZZ_H

#include "base/buffer.h"

#include <stdint.h>

/* Each target defines this. */
void fuzz_one(pd_str input);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Takes what comes before the next line of four dashes off the front of `input`, and that line too. The part is a copy
 * of its exact size, so that reading beyond it is caught, and lasts until fuzz_one returns. */
pd_str fuzz_next_part(pd_str *input);
/* The same, with each %XX turned into its byte. That keeps binary seeds readable. */
pd_str fuzz_next_bytes(pd_str *input);
/* The index in `names` of the next part, or `count`. */
size_t fuzz_next_choice(pd_str *input, const char *const *names, size_t count);

/* A folder in memory, which is removed at exit. */
const char *fuzz_folder(void);
/* Writes a file there, or removes it if `content` is empty. */
void fuzz_put_file(const char *name, pd_str content);

/* A failure must be the input's fault, and fill `err`. Returns whether the status is PD_OK. */
bool fuzz_accepted(pd_status status, const pd_error *err);
void fuzz_check_equal(const pd_buf *a, const pd_buf *b);

/* The socket of a server for the counting model, which starts at the first call and stops at exit. */
const char *fuzz_server(void);

#endif
