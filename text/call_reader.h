/* Reads one tool call's object, {"name": ..., "arguments": ...}, a byte at a time. Private to reply_parser.c.
 *
 * It forgives what models often get wrong: members in any order, "parameters" for "arguments", arguments that are
 * null or encoded in a string, and line breaks inside strings, which it escapes. */
#ifndef PD_TEXT_CALL_READER_H
#define PD_TEXT_CALL_READER_H

#include "base/buffer.h"
#include "text/json_scanner.h"

typedef struct {
    pd_buf name;      /* empty until it is complete */
    pd_buf arguments; /* grows as they are read; the caller may empty it */

    /* Without tags around it, an object is a call only if it has arguments and no strange member. */
    bool is_untagged;
    bool has_arguments, in_arguments, in_string;
    enum { PD_CALL_OTHER, PD_CALL_NAME, PD_CALL_ARGUMENTS } member;
    pd_buf string; /* the object's current key or string value, with its quotes */
    pd_json_scanner scanner;
} pd_call_reader;

typedef enum { PD_CALL_MALFORMED, PD_CALL_UNFINISHED, PD_CALL_COMPLETE } pd_call_progress;

/* Takes a zeroed reader or a used one. */
void pd_call_reader_start(pd_call_reader *reader, bool is_untagged);
pd_call_progress pd_call_reader_feed(pd_call_reader *reader, char byte);
bool pd_call_reader_out_of_memory(const pd_call_reader *reader);
void pd_call_reader_free(pd_call_reader *reader);

#endif
