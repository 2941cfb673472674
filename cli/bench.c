#include "base/file.h"
#include "cli/bench_flags.h"
#include "cli/bench_print.h"
#include "cli/commands.h"
#include "client/bench/report.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_OVERLAY_BYTES = 1 << 30 };

static bool is_stdout(const char *path) { return path && strcmp(path, "-") == 0; }

/* A long run must not be lost to a mistyped path, nor an earlier result to a run that cannot start. */
static pd_status check_writable(const char *path, pd_error *err) {
    if (!path || is_stdout(path)) return PD_OK;
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd >= 0) {
        close(fd);
        unlink(path);
        return PD_OK;
    }
    struct stat existing;
    if (errno == EEXIST && stat(path, &existing) == 0 && S_ISDIR(existing.st_mode)) errno = EISDIR;
    if (errno == EEXIST && access(path, W_OK) == 0) return PD_OK;
    return pd_fail(err, PD_IO, "cannot write %s: %s", path, strerror(errno));
}

static pd_status save(const char *path, const pd_buf *content, pd_error *err) {
    if (content->failed) return pd_fail_no_memory(err);
    FILE *file = is_stdout(path) ? stdout : fopen(path, "we");
    bool saved = file && fwrite(content->data, 1, content->size, file) == content->size;
    if (file) saved &= (file == stdout ? fflush(file) : fclose(file)) == 0;
    return saved ? PD_OK : pd_fail(err, PD_IO, "cannot write %s: %s", path, strerror(errno));
}

static pd_status read_overlays(pd_text_list paths, pd_buf *results, pd_error *err) {
    pd_status status = PD_OK;
    for (size_t i = 0; i < paths.count && status == PD_OK; i++) {
        pd_buf json = {0};
        status = pd_file_read(paths.items[i], MAX_OVERLAY_BYTES, &json, err);
        if (status == PD_OK) status = pd_bench_page_add(results, pd_buf_str(&json), paths.items[i], err);
        pd_buf_free(&json);
    }
    return status;
}

static pd_status save_page(const char *path, const pd_buf *results, pd_error *err) {
    pd_buf page = {0};
    pd_bench_write_page(pd_buf_str(results), &page);
    pd_status status = save(path, &page, err);
    pd_buf_free(&page);
    return status;
}

static pd_status report(const pd_bench_flags *flags, const pd_benchmark *benchmark, const pd_target *target,
                        pd_buf *page_results, pd_error *err) {
    pd_bench_print_results(is_stdout(flags->json) || is_stdout(flags->html) ? stderr : stdout, benchmark, target);
    pd_buf json = {0};
    pd_bench_write_json(benchmark, target, &json);
    pd_status status = flags->json ? save(flags->json, &json, err) : PD_OK;
    if (status == PD_OK && flags->html) status = pd_bench_page_add(page_results, pd_buf_str(&json), "this run", err);
    pd_buf_free(&json);
    return status;
}

/* Some failed requests are a finding about the server, and no failure of the benchmark. */
static int exit_code_of(const pd_benchmark *benchmark, const pd_target *target) {
    if (target->interrupted) return PD_EXIT_INTERRUPTED;
    bool succeeded =
        benchmark->options->sweep.enabled ? benchmark->result->passed : benchmark->result->summary.n_completed;
    return succeeded ? PD_EXIT_OK : PD_EXIT_FAILURE;
}

static pd_status measure(const pd_bench_flags *flags, pd_buf *page_results, int *code, pd_error *err) {
    pd_benchmark benchmark = {0};
    pd_target *target = NULL;
    pd_status status = pd_benchmark_plan(&flags->benchmark, &benchmark, err);
    if (status == PD_OK && flags->is_dry_run) {
        pd_bench_print_plan(stdout, &benchmark);
    } else if (status == PD_OK) {
        status = pd_target_open(&flags->target, &target, err);
        if (status == PD_OK) status = pd_benchmark_run(&benchmark, target, err);
        if (status == PD_OK) status = report(flags, &benchmark, target, page_results, err);
        if (status == PD_OK) *code = exit_code_of(&benchmark, target);
    }
    pd_target_close(target);
    pd_benchmark_free(&benchmark);
    return status;
}

static int run(const void *data) {
    pd_bench_flags flags = *(const pd_bench_flags *)data;
    pd_bench_flag_text text;
    pd_error err;
    if (pd_bench_flags_resolve(&flags, &text, &err) != PD_OK)
        return pd_command_misuse(&pd_bench_command, "%s", err.message);
    if (!flags.hides_progress) flags.benchmark.run.on_progress = pd_bench_print_progress;
    flags.benchmark.on_sweep_run = pd_bench_print_sweep_run;

    int code = PD_EXIT_OK;
    pd_buf page_results = {0};
    pd_status status = flags.result_dir ? pd_make_dirs(flags.result_dir, 0777, &err) : PD_OK;
    if (status == PD_OK) status = check_writable(flags.json, &err);
    if (status == PD_OK) status = check_writable(flags.html, &err);
    if (status == PD_OK) status = read_overlays(flags.overlays, &page_results, &err);
    if (status == PD_OK && flags.runs) status = measure(&flags, &page_results, &code, &err);
    if (status == PD_OK && flags.html && !flags.is_dry_run) status = save_page(flags.html, &page_results, &err);
    pd_buf_free(&page_results);
    if (status == PD_CANCELLED) return PD_EXIT_INTERRUPTED;
    return status == PD_OK ? code : pd_command_failure(&pd_bench_command, &err);
}

const pd_command pd_bench_command = {
    .name = "bench",
    .summary = "Measure a server under load",
    .details = "A grpc:// URL measures paged over gRPC, and an http:// URL any OpenAI-compatible server.\n"
               "Ctrl-C ends a run early and reports what it has.\n\n"
               "  paged bench --max-concurrency 16 --num-prompts 200\n"
               "  paged bench --trace azure.csv --speedup 4 --json run.json --html run.html\n"
               "  paged bench --sweep --goodput ttft:500 tpot:50",
    .groups = pd_bench_flag_groups,
    .options_size = sizeof(pd_bench_flags),
    .run = run,
};
