/* A deterministic automaton over bytes, with a stack.
 *
 * Each JSON value has a frame. The text alone says where a value begins and ends, so the alternatives of a union move
 * in step: a state stands for all that are still possible, and a value's last byte tells its caller which were met.
 * A frame counts its string's characters or its container's commas, so that an upper bound costs no states. */
#ifndef PD_TEXT_GRAMMAR_MACHINE_H
#define PD_TEXT_GRAMMAR_MACHINE_H

#include <stdbool.h>
#include <stdint.h>

enum {
    PD_END_OF_REPLY = 0xff, /* read as a byte, which UTF-8 never holds */
    PD_NO_LIMIT = 1 << 30,
    PD_NO_STATE = 0,
};

typedef enum {
    PD_MOVE_PLAIN,
    PD_MOVE_COUNTED,
    PD_MOVE_SPACE, /* between JSON's tokens */
    PD_MOVE_CALL,
    PD_MOVE_RETURN,
    PD_MOVE_RETURN_BEFORE, /* the byte is the caller's: it follows a number */
} pd_move_kind;

typedef struct {
    uint32_t target; /* a state; for a return, the outcome */
    uint32_t kind : 3;
    uint32_t returns : 29; /* of a call: where its states lie in `returns`, by outcome */
} pd_move;

typedef struct {
    uint32_t map; /* where its 256 bytes lie in `maps`. Each is 0, or the number of a move from 1 */
    uint32_t first_move;
    int32_t limit;   /* with a count above this, some alternatives are lost */
    uint32_t beyond; /* the state without them */
} pd_machine_state;

typedef struct {
    pd_machine_state *states;
    uint8_t *maps;
    pd_move *moves;
    uint32_t *returns;
    uint32_t start, max_spaces;
} pd_machine;

/* Frames never change, and link to their callers by index. So a position is a plain value, and can be kept. */
typedef struct {
    uint32_t returns, caller;
    int32_t count;
} pd_frame;

typedef struct {
    uint32_t state, frame;
    int32_t count;
    uint32_t n_spaces;
} pd_position;

static inline const uint8_t *pd_machine_map(const pd_machine *machine, uint32_t state) {
    return machine->maps + machine->states[state].map;
}

/* A call writes frames[spare]. After false, the position is void. */
static inline __attribute__((always_inline)) bool pd_machine_step(const pd_machine *machine, pd_position *at,
                                                                  uint8_t byte, pd_frame *frames, uint32_t spare) {
    pd_move move;
    do {
        uint8_t number = pd_machine_map(machine, at->state)[byte];
        if (!number) return false;
        move = machine->moves[machine->states[at->state].first_move + number - 1];
        at->state = move.target;
        at->count += move.kind == PD_MOVE_COUNTED;
        at->n_spaces = move.kind == PD_MOVE_SPACE ? at->n_spaces + 1 : 0;
        if (move.kind == PD_MOVE_CALL) {
            frames[spare] = (pd_frame){move.returns, at->frame, at->count};
            *at = (pd_position){move.target, spare, 0, 0};
        } else if (move.kind >= PD_MOVE_RETURN) {
            pd_frame frame = frames[at->frame];
            *at = (pd_position){machine->returns[frame.returns + move.target], frame.caller, frame.count, 0};
        }
    } while (move.kind == PD_MOVE_RETURN_BEFORE);
    while (at->count > machine->states[at->state].limit) at->state = machine->states[at->state].beyond;
    return at->state != PD_NO_STATE && at->n_spaces <= machine->max_spaces;
}

#endif
