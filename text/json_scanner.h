/* Checks JSON one byte at a time, and says where keys and values begin and end. Zero-initialise it. */
#ifndef PD_TEXT_JSON_SCANNER_H
#define PD_TEXT_JSON_SCANNER_H

#include <stdbool.h>
#include <stdint.h>

enum { PD_JSON_SCAN_MAX_DEPTH = 128 };

typedef struct {
    uint8_t state, n_hex_left;
    bool in_key;
    const char *word_left; /* of true, false or null */
    uint32_t depth;
    char closers[PD_JSON_SCAN_MAX_DEPTH];
    uint32_t level; /* how many containers enclose the key or value that has just begun or ended */
} pd_json_scanner;

typedef enum {
    PD_JSON_SCAN_INVALID,
    PD_JSON_SCAN_MORE,
    PD_JSON_SCAN_CONTROL, /* a control character in a string, which should have been escaped; scanning may go on */
    PD_JSON_SCAN_KEY_BEGINS,
    PD_JSON_SCAN_KEY_ENDS,
    PD_JSON_SCAN_VALUE_BEGINS,
    PD_JSON_SCAN_VALUE_ENDS, /* only for strings, arrays and objects */
} pd_json_scan_event;

pd_json_scan_event pd_json_scan(pd_json_scanner *scanner, char byte);

static inline bool pd_json_is_space(char byte) { return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r'; }

#endif
