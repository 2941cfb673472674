/* Printing text that came from a model or a server. A terminal obeys control characters, so they are shown in caret
 * notation (^[ for escape) instead of being sent. */
#ifndef PD_CLI_TERMINAL_H
#define PD_CLI_TERMINAL_H

#include "base/buffer.h"

#include <stdio.h>

/* Line feeds and tabs pass. */
void pd_terminal_print(FILE *out, pd_str text);
/* Nothing passes that would leave the line. */
void pd_terminal_print_line(FILE *out, pd_str text);

#endif
