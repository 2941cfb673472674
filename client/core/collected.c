#include "client/core/collected.h"

enum { MAX_BODY_BYTES = 16 << 20 };

static void collect(void *context, pd_str data) {
    pd_collected *collected = context;
    if (collected->body.size < MAX_BODY_BYTES) pd_buf_append(&collected->body, data.data, data.size);
}

static void end_collecting(void *context, const pd_error *result) {
    pd_collected *collected = context;
    collected->result = *result;
    collected->ended = true;
}

pd_call_handler pd_collector(pd_collected *collected) { return (pd_call_handler){collect, end_collecting, collected}; }
