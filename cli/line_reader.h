/* Reads a user's messages from standard input: on a terminal with editing and recall, elsewhere line by line. A line
 * that ends in a backslash goes on in the next, and what is pasted at once stays one message. */
#ifndef PD_CLI_LINE_READER_H
#define PD_CLI_LINE_READER_H

#include "base/buffer.h"

typedef struct pd_line_reader pd_line_reader;

typedef enum { PD_LINE_READ, PD_LINE_DISCARDED /* by Ctrl-C */, PD_LINE_END_OF_INPUT } pd_line_result;

/* NULL if memory ran out. */
pd_line_reader *pd_line_reader_new(void);
void pd_line_reader_free(pd_line_reader *reader);
bool pd_line_reader_is_interactive(const pd_line_reader *reader);
/* Appends the message, without its line ending, to an empty buffer. */
pd_line_result pd_line_reader_read(pd_line_reader *reader, pd_buf *message);

#endif
