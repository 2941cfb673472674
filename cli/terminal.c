#include "cli/terminal.h"

static void print_visibly(FILE *out, pd_str text, bool keep_layout) {
    for (size_t i = 0; i < text.size; i++) {
        unsigned char byte = (unsigned char)text.data[i];
        bool is_layout = byte == '\n' || byte == '\t';
        if ((byte < 0x20 || byte == 0x7f) && !(keep_layout && is_layout))
            fprintf(out, "^%c", byte ^ 0x40);
        else
            fputc(byte, out);
    }
}

void pd_terminal_print(FILE *out, pd_str text) { print_visibly(out, text, true); }
void pd_terminal_print_line(FILE *out, pd_str text) { print_visibly(out, text, false); }
