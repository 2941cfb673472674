#include "cli/terminal.h"

#include "base/utf8.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void print_visibly(FILE *out, pd_str text, bool keep_layout) {
    for (size_t at = 0, size = 0; at < text.size; at += size) {
        int32_t code = 0;
        size = pd_utf8_decode(text.data + at, text.size - at, &code);
        if (keep_layout && code == '\r') continue;
        if (code < 0 || (code >= 0x80 && code < 0xa0))
            fputs(PD_UTF8_REPLACEMENT, out);
        else if ((code < 0x20 || code == 0x7f) && !(keep_layout && (code == '\n' || code == '\t')))
            fprintf(out, "^%c", code ^ 0x40);
        else
            fwrite(text.data + at, 1, size, out);
    }
}

void pd_terminal_print(FILE *out, pd_str text) { print_visibly(out, text, true); }
void pd_terminal_print_line(FILE *out, pd_str text) { print_visibly(out, text, false); }

bool pd_terminal_takes_escapes(FILE *out) {
    const char *kind = getenv("TERM");
    return isatty(fileno(out)) && kind && strcmp(kind, "dumb") != 0;
}

void pd_terminal_set_faint(FILE *out, bool faint) {
    const char *no_color = getenv("NO_COLOR");
    if (pd_terminal_takes_escapes(out) && !(no_color && *no_color)) fputs(faint ? "\x1b[2m" : "\x1b[0m", out);
}
