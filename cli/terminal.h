/* Printing text that came from a model or a server. A terminal obeys control characters, so they are never sent:
 * ASCII's are shown in caret notation (^[ for escape), and the others and invalid bytes as U+FFFD. */
#ifndef PD_CLI_TERMINAL_H
#define PD_CLI_TERMINAL_H

#include "base/buffer.h"

#include <stdio.h>

/* Line feeds and tabs pass, and carriage returns are dropped. */
void pd_terminal_print(FILE *out, pd_str text);
/* Nothing passes that would leave the line. */
void pd_terminal_print_line(FILE *out, pd_str text);

bool pd_terminal_takes_escapes(FILE *out);
/* Does nothing off a terminal or under NO_COLOR. */
void pd_terminal_set_faint(FILE *out, bool faint);

#endif
