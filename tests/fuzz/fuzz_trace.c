/* What `paged bench` reads: the input is a trace, and also a stream of server-sent events. */
#include "base/math.h"
#include "client/bench/trace.h"
#include "client/core/events.h"
#include "tests/fuzz/fuzz.h"

#include <math.h>

enum { MAX_SPELLED_TOKENS = 256, MAX_EVENT_SIZE = 200 };

static void read_trace(pd_str bytes, pd_trace_options options) {
    pd_workload workload = {0};
    pd_error err = {0};
    if (!fuzz_accepted(pd_trace_parse(bytes, &options, &workload, &err), &err)) return;
    for (size_t i = 0; i < workload.n_requests; i++) {
        const pd_bench_request *request = &workload.requests[i];
        PD_ASSERT(isfinite(request->at_seconds));
        PD_ASSERT(i ? request->at_seconds >= request[-1].at_seconds : request->at_seconds == 0);
        PD_ASSERT(request->input_len <= PD_BENCH_MAX_TOKENS && request->output_len <= PD_BENCH_MAX_TOKENS);
        uint32_t tokens[MAX_SPELLED_TOKENS];
        if (request->input_len <= MAX_SPELLED_TOKENS) pd_workload_prompt(&workload, i, 1, 1000, tokens);
    }
    pd_workload_free(&workload);
}

static pd_buf read_events(pd_str bytes, size_t piece_size) {
    pd_buf all = {0};
    pd_event_reader reader = {0};
    pd_status status = PD_OK;
    for (size_t at = 0; at < bytes.size; at += piece_size) {
        pd_str piece = {bytes.data + at, PD_MIN(piece_size, bytes.size - at)}, data;
        while (status == PD_OK && piece.size) {
            status = pd_event_next(&reader, &piece, MAX_EVENT_SIZE, &data, NULL);
            if (status == PD_OK && data.data) pd_buf_printf(&all, "%zu %.*s", data.size, (int)data.size, data.data);
        }
    }
    pd_event_reader_free(&reader);
    return all;
}

void fuzz_one(pd_str input) {
    read_trace(input, (pd_trace_options){.block_tokens = 4});
    read_trace(input, (pd_trace_options){(pd_time_unit)(1 + input.size % 3), (pd_date_order)(1 + input.size % 2), 512});
    pd_buf whole = read_events(input, input.size), pieced = read_events(input, 3);
    fuzz_check_equal(&whole, &pieced);
    pd_buf_free(&whole);
    pd_buf_free(&pieced);
}
