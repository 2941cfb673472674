/* Text that cannot become a special token, though it shares a prompt with text that can.
 *
 * Where a special token would start, each byte of that character is written as two of the noncharacters U+FDD0 to
 * U+FDDF, and so are those sixteen themselves. Only once the added tokens have been found are the bytes put back. */
#ifndef PD_TEXT_TOKENIZER_ESCAPE_H
#define PD_TEXT_TOKENIZER_ESCAPE_H

#include "base/buffer.h"

/* `text` then points into `memory`, unless it had no escapes. PD_INVALID if a template has cut one apart. */
pd_status pd_unescape(pd_str *text, pd_buf *memory, pd_error *err);

#endif
