#include "text/tokenizer/output.h"

#include "base/math.h"

#include <stdlib.h>

bool pd_tokens_grow(pd_tokens *tokens) {
    size_t capacity = PD_MAX(tokens->capacity * 2, 64);
    int32_t *ids = realloc(tokens->ids, capacity * sizeof *ids);
    if (!ids) return false;
    tokens->ids = ids;
    tokens->capacity = capacity;
    return true;
}

void pd_tokens_free(pd_tokens *tokens) {
    free(tokens->ids);
    *tokens = (pd_tokens){0};
}
