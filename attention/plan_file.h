/* A saved plan is a file of its own, named after its key's hash: "PDPLAN\0\0", the format's version (uint32), the key,
 * the XXH3-64 of the plan (uint64), and the plan as its library serialised it. Numbers are little-endian. */
#ifndef PD_ATTENTION_PLAN_FILE_H
#define PD_ATTENTION_PLAN_FILE_H

#include "attention/plan_key.h"
#include "base/buffer.h"

pd_status pd_plan_file_write(const char *dir, const pd_plan_key *key, pd_str plan, pd_error *err);
/* Fills the empty `plan`. False if the file is absent, damaged, or of another key or version. */
bool pd_plan_file_read(const char *dir, const pd_plan_key *key, pd_buf *plan);

#endif
