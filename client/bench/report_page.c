/* The page is page.html with the results put in; its script draws them. */
#include "client/bench/report.h"

#include "base/json_reader.h"
#include "base/math.h"

#include <jansson.h>
#include <string.h>

static const char slot[] = "@RESULTS@";

/* In JSON a `<` can only be inside a string. Without any, no text can end the element that holds the results. */
static int append_inert(const char *text, size_t size, void *out) {
    for (size_t i = 0; i < size; i++)
        if (text[i] == '<')
            pd_buf_puts(out, "\\u003c");
        else
            pd_buf_putc(out, text[i]);
    return 0;
}

pd_status pd_bench_page_add(pd_buf *results, pd_str json, const char *name, pd_error *err) {
    static const char *const undrawn[] = {"input_lens", "output_lens", "start_times", "ttfts",          "latencies",
                                          "itls",       "errors",      "queue_times", "generated_texts"};
    json_error_t cause;
    json_t *result;
    if (pd_json_read(json, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &result, &cause) == PD_NO_MEMORY)
        return pd_fail_no_memory(err);
    if (!result) return pd_fail(err, PD_INVALID, "%s: line %d: %s", name, cause.line, cause.text);
    pd_status status = PD_OK;
    if (!json_is_number(json_object_get(result, "completed")))
        status = pd_fail(err, PD_INVALID, "%s is not the result of a benchmark", name);
    else if (json_number_value(json_object_get(result, "format_version")) > 1)
        status = pd_fail(err, PD_UNSUPPORTED, "%s was written by a newer version", name);
    if (status == PD_OK) {
        for (size_t i = 0; i < PD_COUNT(undrawn); i++) json_object_del(result, undrawn[i]);
        const char *slash = strrchr(name, '/');
        if (!json_is_string(json_object_get(result, "label")))
            json_object_set_new(result, "label", json_string(slash ? slash + 1 : name));
        if (results->size) pd_buf_putc(results, ',');
        if (json_dump_callback(result, append_inert, results, JSON_COMPACT | JSON_REAL_PRECISION(9)) != 0 ||
            results->failed)
            status = pd_fail_no_memory(err);
    }
    json_decref(result);
    return status;
}

void pd_bench_write_page(pd_str results, pd_buf *out) {
    pd_str page = pd_bench_page_template;
    const char *at = memmem(page.data, page.size, slot, strlen(slot));
    PD_ASSERT(at);
    const char *after = at + strlen(slot);
    pd_buf_append(out, page.data, (size_t)(at - page.data));
    pd_buf_append(out, results.data, results.size);
    pd_buf_append(out, after, (size_t)(page.data + page.size - after));
}
