/* Regular languages over code points, as deterministic automata.
 *
 * All of a compilation's automata lie in one pool, and a language is the state at which it starts. States never change,
 * so results share them freely: adding a word to a large set makes only as many states as the word has characters. */
#ifndef PD_TEXT_GRAMMAR_LANGUAGE_H
#define PD_TEXT_GRAMMAR_LANGUAGE_H

#include "text/grammar/work.h"

typedef uint32_t pd_language;

enum { PD_NO_TEXT, PD_ANY_TEXT }; /* the pool's first two states */
enum { PD_MAX_CODE = 0x10ffff };
/* A label tells how a text was accepted. Those above these two are the caller's. */
enum { PD_REJECTED, PD_ACCEPTED };

typedef struct {
    uint32_t low, high; /* inclusive */
    pd_language target;
} pd_arc;

typedef struct {
    uint32_t first_arc, n_arcs; /* ascending, and without overlap */
    uint32_t label;
    uint32_t visit, note; /* scratch: the note is valid during the visit of that number */
} pd_language_state;

typedef struct {
    pd_work *work;
    PD_VECTOR(pd_language_state) states;
    PD_VECTOR(pd_arc) arcs;
    uint32_t n_visits;
} pd_languages;

void pd_languages_init(pd_languages *pool, pd_work *work);

/* Give a state all its arcs, in ascending order, before giving any to another. */
pd_language pd_language_new(pd_languages *pool, uint32_t label);
void pd_language_add_arc(pd_languages *pool, pd_language from, uint32_t low, uint32_t high, pd_language target);

static inline pd_arc pd_language_arc(const pd_languages *pool, pd_language state, uint32_t index) {
    return pool->arcs.at[pool->states.at[state].first_arc + index];
}

/* `prefix`, which is UTF-8, and then a text of `rest`. */
pd_language pd_language_after(pd_languages *pool, pd_str prefix, pd_language rest);
pd_language pd_language_word(pd_languages *pool, pd_str word, uint32_t label);
/* Every text of at least this many characters. */
pd_language pd_language_at_least(pd_languages *pool, uint32_t length, uint32_t label);

/* A text that `a` accepts keeps the label that it has there. */
pd_language pd_language_and(pd_languages *pool, pd_language a, pd_language b);
pd_language pd_language_or(pd_languages *pool, pd_language a, pd_language b);
pd_language pd_language_without(pd_languages *pool, pd_language a, pd_language b);
/* Empties `languages`. */
pd_language pd_language_any_of(pd_languages *pool, pd_ids *languages);

bool pd_language_has(const pd_languages *pool, pd_language language, pd_str text);

typedef struct {
    pd_language state;
    uint32_t from_start, to_end; /* the fewest characters; UINT32_MAX if no text is accepted from here */
    bool has_one_length;         /* every text that leads here has `from_start` characters */
} pd_distance;

typedef PD_VECTOR(pd_distance) pd_distances;

/* Of every state that can be reached, the start first. */
pd_distances pd_language_measure(pd_languages *pool, pd_language language);

#endif
