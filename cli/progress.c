#include "cli/progress.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/math.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { MAX_NAME = 32, MAX_BAR = 30, MIN_BAR = 5 };
static const double redraw_seconds = 0.1, log_seconds = 10;

typedef struct {
    char text[16];
} size_text;

static size_text format_size(double bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    size_t unit = 0;
    for (; bytes >= 999.5 && unit + 1 < PD_COUNT(units); unit++) bytes /= 1000;
    size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit && bytes < 99.95 ? 1 : 0, bytes, units[unit]);
    return size;
}

static void draw_bar(const char *file, double share, const char *figures) {
    struct winsize window = {0};
    int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : 80;
    int width = PD_MIN(MAX_BAR, columns - MAX_NAME - (int)strlen(figures) - 5);
    char bar[MAX_BAR + 4] = "", line[256];
    if (width >= MIN_BAR)
        snprintf(bar, sizeof bar, "[%-*.*s] ", width, (int)(share * width), "##############################");
    snprintf(line, sizeof line, "%-*.*s %s%s", MAX_NAME, MAX_NAME, file, bar, figures);
    fprintf(stderr, "\r%.*s\x1b[K", columns - 1, line);
}

void pd_show_download(const pd_hub_progress *progress) {
    static uint64_t start_ns, shown_ns, start_bytes;
    bool is_terminal = isatty(STDERR_FILENO) && pd_log_get_format() == PD_LOG_TEXT;
    if (!start_ns) {
        start_ns = shown_ns = pd_now_ns();
        start_bytes = progress->done_bytes;
    }
    if (!progress->finished && pd_seconds_since(shown_ns) < (is_terminal ? redraw_seconds : log_seconds)) return;
    shown_ns = pd_now_ns();
    start_bytes = PD_MIN(start_bytes, progress->done_bytes); /* a download may have to start over */

    double done = (double)progress->done_bytes, total = (double)progress->total_bytes;
    double share = total > 0 ? PD_MIN(done / total, 1) : 1;
    double rate = (done - (double)start_bytes) / PD_MAX(pd_seconds_since(start_ns), 1e-3);
    char figures[96];
    snprintf(figures, sizeof figures, "%3d%% of %s, %s/s", (int)(share * 100), format_size(total).text,
             format_size(rate).text);
    if (is_terminal)
        draw_bar(progress->file, share, figures);
    else
        pd_log_info("%s: %s", progress->file, figures + strspn(figures, " "));
    if (is_terminal && progress->finished) fputc('\n', stderr);
    if (progress->finished) start_ns = 0;
}
