/* The global functions: Jinja's, and the two that transformers adds. */
#include "base/utf8.h"
#include "text/jinja/builtins.h"

#include <string.h>
#include <time.h>

static PD_JJ_BUILTIN(range) {
    enum { MAX_RANGE = 100000 }; /* as in Jinja's sandbox */
    bool has_start = call->arg[1].kind != PD_JJ_ABSENT;
    int64_t start = has_start ? pd_jj_need_int(run, call->arg[0]) : 0, stop = pd_jj_need_int(run, call->arg[has_start]);
    int64_t step = pd_jj_need_int(run, pd_jj_or(call->arg[2], pd_jj_int(1)));
    if (step == 0) pd_jj_fail(run, "a range's step cannot be zero");
    /* Unsigned, because the distance between two 64-bit integers needs all 64 bits. */
    uint64_t span = step > 0 ? (uint64_t)stop - (uint64_t)start : (uint64_t)start - (uint64_t)stop;
    uint64_t stride = step > 0 ? (uint64_t)step : 0 - (uint64_t)step;
    uint64_t count = (step > 0 ? start < stop : start > stop) ? (span - 1) / stride + 1 : 0;
    if (count > MAX_RANGE) pd_jj_fail(run, "a range may have at most %d items", MAX_RANGE);
    pd_jj_value *items = pd_jj_allocate(run, count, sizeof *items);
    for (uint64_t i = 0; i < count; i++) items[i] = pd_jj_int((int64_t)((uint64_t)start + i * (uint64_t)step));
    pd_jj_value result = pd_jj_sequence(PD_JJ_RANGE, items, count);
    int64_t bounds[] = {start, stop, step};
    result.bounds = pd_jj_clone(run, bounds, sizeof bounds);
    return result;
}

static void put_all(pd_jj_run *run, pd_jj_dict *dict, const pd_jj_dict *entries) {
    for (size_t i = 0; entries && i < entries->count; i++)
        pd_jj_dict_put(run, dict, entries->keys[i], entries->values[i]);
}

static PD_JJ_BUILTIN(make_dict) {
    pd_jj_value result = pd_jj_new_dict(run, 0),
                source = call->rest.list.size ? call->rest.list.items[0] : pd_jj_empty(PD_JJ_LIST);
    if (call->rest.list.size > 1) pd_jj_fail(run, "a dict or namespace is made from at most one mapping");
    pd_jj_need_defined(run, source);
    pd_jj_value pairs = source.kind == PD_JJ_DICT ? pd_jj_dict_pairs(run, source.dict) : pd_jj_to_list(run, source);
    for (size_t i = 0; i < pairs.size; i++) {
        pd_jj_value pair = pd_jj_unpack(run, pairs.items[i], 2);
        pd_jj_dict_put(run, result.dict, pair.items[0], pair.items[1]);
    }
    put_all(run, result.dict, call->rest.named);
    result.kind = (pd_jj_kind)call->variant;
    return result;
}

/* Cyclers and joiners keep their state in a namespace. */
static pd_jj_value *state(pd_jj_run *run, pd_jj_value self, const char *name) {
    return pd_jj_dict_find(run, self.dict, pd_jj_cstring(name));
}

static pd_jj_value new_state(pd_jj_run *run, pd_jj_value items) {
    pd_jj_value self = pd_jj_new_dict(run, 8);
    self.kind = PD_JJ_NAMESPACE;
    pd_jj_dict_put(run, self.dict, pd_jj_cstring("items"), items);
    pd_jj_dict_put(run, self.dict, pd_jj_cstring("pos"), pd_jj_int(0));
    return self;
}

static PD_JJ_BUILTIN(next_separator) {
    return state(run, self, "pos")->integer++ ? *state(run, self, "items") : pd_jj_cstring("");
}

static PD_JJ_BUILTIN(joiner) {
    static const pd_jj_builtin NEXT = {"joiner", next_separator, "", 0};
    return pd_jj_bind(run, &NEXT, new_state(run, pd_jj_or(call->arg[0], pd_jj_cstring(", "))));
}

static PD_JJ_BUILTIN(turn_cycler) {
    pd_jj_value items = *state(run, self, "items"), current = *state(run, self, "current"),
                *position = state(run, self, "pos");
    pd_jj_value next = pd_jj_operate(run, PD_JJ_ADD, pd_jj_int(pd_jj_need_int(run, *position)), pd_jj_int(1));
    *position = call->variant ? pd_jj_operate(run, PD_JJ_MODULO, next, pd_jj_int((int64_t)pd_jj_length(run, items)))
                              : pd_jj_int(0);
    pd_jj_namespace_put(run, self.dict, pd_jj_cstring("current"), pd_jj_get_item(run, items, *position));
    return call->variant ? current : pd_jj_none();
}

static PD_JJ_BUILTIN(cycler) {
    static const pd_jj_builtin NEXT = {"next", turn_cycler, "", true}, RESET = {"reset", turn_cycler, "", false};
    if (!call->rest.list.size) pd_jj_fail(run, "a cycler needs something to cycle through");
    pd_jj_value result = new_state(run, call->rest.list);
    pd_jj_dict_put(run, result.dict, pd_jj_cstring("current"), call->rest.list.items[0]);
    pd_jj_dict_put(run, result.dict, pd_jj_cstring("next"), pd_jj_bind(run, &NEXT, result));
    pd_jj_dict_put(run, result.dict, pd_jj_cstring("reset"), pd_jj_bind(run, &RESET, result));
    return result;
}

static PD_JJ_BUILTIN(raise_exception) { pd_jj_raise(run, pd_jj_text(pd_jj_to_string(run, call->arg[0]))); }

/* Python fills in the microseconds itself, and its local time has no zone. */
static const char *strftime_pattern(pd_jj_run *run, pd_str pattern, long microseconds) {
    size_t start = run->out.size;
    for (size_t i = 0; i < pattern.size; i++) {
        size_t size = pattern.data[i] == '%' && i + 1 < pattern.size ? 2 : 1;
        pd_str piece = {pattern.data + i, size};
        if (pd_str_is(piece, "%f"))
            pd_buf_printf(&run->out, "%06ld", microseconds);
        else if (!pd_str_is(piece, "%z") && !pd_str_is(piece, "%Z"))
            pd_jj_put(run, piece);
        pd_jj_check_output(run);
        i += size - 1;
    }
    pd_jj_put_char(run, '\0');
    return pd_jj_take(run, start).text;
}

static PD_JJ_BUILTIN(strftime_now) {
    pd_str pattern = pd_jj_need_text(run, call->arg[0]);
    struct timespec now;
    struct tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &local);
    size_t capacity = 256 + 16 * pattern.size, start = run->out.size;
    char *text = pd_jj_allocate(run, capacity, 1);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    size_t size = strftime(text, capacity, strftime_pattern(run, pattern, now.tv_nsec / 1000), &local);
#pragma GCC diagnostic pop
    pd_utf8_append_lossy(&run->out, (pd_str){text, size});
    pd_jj_check_output(run);
    return pd_jj_take(run, start);
}

const pd_jj_builtin pd_jj_global_functions[] = {
    {"range", range, "start stop? step?", 0},
    {"dict", make_dict, "*", PD_JJ_DICT},
    {"namespace", make_dict, "*", PD_JJ_NAMESPACE},
    {"joiner", joiner, "sep?", 0},
    {"cycler", cycler, "*", 0},
    {"raise_exception", raise_exception, "message", 0},
    {"strftime_now", strftime_now, "format", 0},
    {0},
};
