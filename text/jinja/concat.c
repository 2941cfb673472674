/* Templates build text and lists with `ns.out = ns.out + piece`, which would copy everything each time. So a result
 * gets spare room, shared by all the values that lie in it:
 *
 *   low        first                 last        high
 *    |  spare   | bytes in some value |   spare   |
 *
 * A value that ends at `last` grows in place, and so does one that begins at `first`. Older values do not see the new
 * bytes, because each has its own size. */
#include "text/jinja/value.h"

#include <string.h>

enum { MIN_SPARE_BYTES = 96 };

typedef struct pd_jj_room {
    char *low, *first, *last, *high;
    bool grows_up, grows_down;
} pd_jj_room;

static pd_str bytes_of(pd_jj_value value) {
    return value.kind == PD_JJ_STRING ? pd_jj_text(value)
                                      : (pd_str){(const char *)value.items, value.size * sizeof *value.items};
}

static bool append_in_place(pd_jj_room *room, pd_str head, pd_str tail) {
    if (!room || head.data + head.size != room->last || tail.size > (size_t)(room->high - room->last)) return false;
    memcpy(room->last, tail.data, tail.size);
    room->last += tail.size;
    return true;
}

static bool prepend_in_place(pd_jj_room *room, pd_str head, pd_str tail) {
    if (!room || tail.data != room->first || head.size > (size_t)(room->first - room->low)) return false;
    room->first -= head.size;
    memcpy(room->first, head.data, head.size);
    return true;
}

/* Only a value that has outgrown its room before gets much to spare, and only on the sides where it has grown. */
static pd_jj_room *copy_to_new_room(pd_jj_run *run, pd_str head, pd_str tail, const pd_jj_room *outgrown) {
    pd_jj_room *room =
        PD_JJ_NEW(run, pd_jj_room, .grows_up = outgrown && (outgrown->grows_up || head.size >= tail.size),
                  .grows_down = outgrown && (outgrown->grows_down || head.size < tail.size));
    size_t size = head.size + tail.size;
    size_t below = room->grows_down ? size : 0, above = MIN_SPARE_BYTES + (room->grows_up ? size : 0);
    room->low = pd_jj_allocate(run, below + size + above, 1);
    room->first = room->low + below;
    room->last = room->first + size;
    room->high = room->last + above;
    memcpy(room->first, head.data, head.size);
    memcpy(room->first + head.size, tail.data, tail.size);
    return room;
}

pd_jj_value pd_jj_concat(pd_jj_run *run, pd_jj_value a, pd_jj_value b) {
    pd_str head = bytes_of(a), tail = bytes_of(b);
    pd_jj_value joined = {.kind = a.kind, .is_ascii = a.is_ascii && b.is_ascii, .size = a.size + b.size};
    const char *start;
    if (append_in_place(a.room, head, tail)) {
        joined.room = a.room;
        start = head.data;
    } else {
        joined.room = prepend_in_place(b.room, head, tail)
                          ? b.room
                          : copy_to_new_room(run, head, tail, a.size >= b.size ? a.room : b.room);
        start = joined.room->first;
    }
    if (a.kind == PD_JJ_STRING)
        joined.text = start;
    else
        joined.items = (const pd_jj_value *)start;
    return joined;
}

void pd_jj_push(pd_jj_run *run, pd_jj_value *list, pd_jj_value item) {
    pd_jj_spend(run, 1);
    *list = pd_jj_concat(run, *list, pd_jj_sequence(list->kind, &item, 1));
}
