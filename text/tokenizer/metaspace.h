/* The settings that the Metaspace pre-tokenizer and decoder share. */
#ifndef PD_TEXT_TOKENIZER_METASPACE_H
#define PD_TEXT_TOKENIZER_METASPACE_H

#include "text/tokenizer/fields.h"

typedef struct {
    pd_str mark; /* stands for a space; borrowed */
    enum { PD_PREPEND_ALWAYS, PD_PREPEND_FIRST, PD_PREPEND_NEVER } prepend;
} pd_metaspace;

pd_status pd_metaspace_load(const json_t *stage, pd_metaspace *out, pd_error *err);

#endif
