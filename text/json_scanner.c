#include "text/json_scanner.h"

#include <ctype.h>
#include <string.h>

typedef enum {
    /* Between tokens, named after what may come. */
    VALUE,
    VALUE_OR_CLOSER,
    KEY,
    KEY_OR_CLOSER,
    COLON,
    COMMA_OR_CLOSER,
    /* In a string or word. */
    STRING,
    ESCAPE,
    WORD,
    /* In a number, named after what came last. */
    MINUS,
    ZERO,
    INTEGER,
    POINT,
    FRACTION,
    EXPONENT_MARK,
    EXPONENT_SIGN,
    EXPONENT,
} state;

static pd_json_scan_event move(pd_json_scanner *scanner, state next, pd_json_scan_event event) {
    scanner->state = (uint8_t)next;
    return event;
}

static pd_json_scan_event begin_value(pd_json_scanner *scanner, char byte) {
    scanner->in_key = false;
    if (byte == '"') return move(scanner, STRING, PD_JSON_SCAN_VALUE_BEGINS);
    if (byte == '-' || isdigit((uint8_t)byte))
        return move(scanner, byte == '-' ? MINUS : byte == '0' ? ZERO : INTEGER, PD_JSON_SCAN_VALUE_BEGINS);
    if (byte == 't' || byte == 'f' || byte == 'n') {
        scanner->word_left = byte == 't' ? "rue" : byte == 'f' ? "alse" : "ull";
        return move(scanner, WORD, PD_JSON_SCAN_VALUE_BEGINS);
    }
    if ((byte != '{' && byte != '[') || scanner->depth == PD_JSON_SCAN_MAX_DEPTH) return PD_JSON_SCAN_INVALID;
    scanner->closers[scanner->depth++] = byte == '{' ? '}' : ']';
    return move(scanner, byte == '{' ? KEY_OR_CLOSER : VALUE_OR_CLOSER, PD_JSON_SCAN_VALUE_BEGINS);
}

static pd_json_scan_event scan_between_tokens(pd_json_scanner *scanner, char byte) {
    state now = scanner->state;
    scanner->level = scanner->depth;
    if (pd_json_is_space(byte)) return PD_JSON_SCAN_MORE;
    bool may_close = now == VALUE_OR_CLOSER || now == KEY_OR_CLOSER || now == COMMA_OR_CLOSER;
    if (may_close && scanner->depth && byte == scanner->closers[scanner->depth - 1]) {
        scanner->level = --scanner->depth;
        return move(scanner, COMMA_OR_CLOSER, PD_JSON_SCAN_VALUE_ENDS);
    }
    if (now == VALUE || now == VALUE_OR_CLOSER) return begin_value(scanner, byte);
    if (now == COLON && byte == ':') return move(scanner, VALUE, PD_JSON_SCAN_MORE);
    if (now == COMMA_OR_CLOSER && byte == ',' && scanner->depth)
        return move(scanner, scanner->closers[scanner->depth - 1] == '}' ? KEY : VALUE, PD_JSON_SCAN_MORE);
    scanner->in_key = (now == KEY || now == KEY_OR_CLOSER) && byte == '"';
    return scanner->in_key ? move(scanner, STRING, PD_JSON_SCAN_KEY_BEGINS) : PD_JSON_SCAN_INVALID;
}

static pd_json_scan_event scan_string(pd_json_scanner *scanner, char byte) {
    if (scanner->n_hex_left) {
        scanner->n_hex_left--;
        return isxdigit((uint8_t)byte) ? PD_JSON_SCAN_MORE : PD_JSON_SCAN_INVALID;
    }
    if (scanner->state == ESCAPE) {
        scanner->n_hex_left = byte == 'u' ? 4 : 0;
        return move(scanner, STRING, byte && strchr("\"\\/bfnrtu", byte) ? PD_JSON_SCAN_MORE : PD_JSON_SCAN_INVALID);
    }
    if (byte == '"')
        return scanner->in_key ? move(scanner, COLON, PD_JSON_SCAN_KEY_ENDS)
                               : move(scanner, COMMA_OR_CLOSER, PD_JSON_SCAN_VALUE_ENDS);
    return move(scanner, byte == '\\' ? ESCAPE : STRING,
                (uint8_t)byte < 0x20 ? PD_JSON_SCAN_CONTROL : PD_JSON_SCAN_MORE);
}

static pd_json_scan_event scan_number(pd_json_scanner *scanner, char byte) {
    state now = scanner->state;
    if (isdigit((uint8_t)byte) && now != ZERO) {
        state whole = now == MINUS && byte == '0' ? ZERO : INTEGER;
        return move(scanner, now <= INTEGER ? whole : now <= FRACTION ? FRACTION : EXPONENT, PD_JSON_SCAN_MORE);
    }
    if (now == EXPONENT_MARK && (byte == '+' || byte == '-')) return move(scanner, EXPONENT_SIGN, PD_JSON_SCAN_MORE);
    if (now != ZERO && now != INTEGER && now != FRACTION && now != EXPONENT) return PD_JSON_SCAN_INVALID;
    if (byte == '.' && now <= INTEGER) return move(scanner, POINT, PD_JSON_SCAN_MORE);
    if ((byte == 'e' || byte == 'E') && now <= FRACTION) return move(scanner, EXPONENT_MARK, PD_JSON_SCAN_MORE);
    scanner->state = COMMA_OR_CLOSER;
    return scan_between_tokens(scanner, byte);
}

pd_json_scan_event pd_json_scan(pd_json_scanner *scanner, char byte) {
    if (scanner->state <= COMMA_OR_CLOSER) return scan_between_tokens(scanner, byte);
    if (scanner->state <= ESCAPE) return scan_string(scanner, byte);
    if (scanner->state != WORD) return scan_number(scanner, byte);
    if (byte != *scanner->word_left) return PD_JSON_SCAN_INVALID;
    return move(scanner, *++scanner->word_left ? WORD : COMMA_OR_CLOSER, PD_JSON_SCAN_MORE);
}
