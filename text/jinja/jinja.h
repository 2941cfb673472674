/* A Jinja interpreter, set up as transformers sets up Jinja for chat templates: trim_blocks and lstrip_blocks, break
 * and continue, the generation tag, Python's json.dumps as tojson, raise_exception, strftime_now, and a sandbox in
 * which only namespaces can be changed. The other headers in this folder are private to it.
 *
 *   source -> lexer -> parse_statement, parse_expression -> tree -> execute, evaluate -> text
 *                                                                     \-> operators, access, builtins -> value */
#ifndef PD_TEXT_JINJA_JINJA_H
#define PD_TEXT_JINJA_JINJA_H

#include "base/buffer.h"

#include <jansson.h>

typedef struct pd_jinja pd_jinja;

/* Copies `source`. A syntax error is PD_INVALID, and its message begins "line N: ". */
pd_status pd_jinja_compile(pd_str source, pd_jinja **out, pd_error *err);
void pd_jinja_free(pd_jinja *jinja);
pd_str pd_jinja_source(const pd_jinja *jinja);

typedef enum {
    PD_JINJA_FAULT,  /* an operation failed, as on a value of the wrong type */
    PD_JINJA_LIMIT,  /* too many steps, or too much depth, memory or output */
    PD_JINJA_RAISED, /* raise_exception; the message is the template's own, with no line */
} pd_jinja_cause;

/* Appends to `out`, which a failure leaves as it was. `variables` is an object. PD_INVALID also sets `*cause`, unless
 * that is NULL. Any number of threads may render one template at once. */
pd_status pd_jinja_render(const pd_jinja *jinja, const json_t *variables, pd_buf *out, pd_jinja_cause *cause,
                          pd_error *err);

/* What the trim filter leaves of valid UTF-8. */
pd_str pd_jinja_trim(pd_str text);

/* Whether some loop runs over the `content` of an item of `messages`, as far as the source shows. */
pd_status pd_jinja_loops_over_content(const pd_jinja *jinja, bool *loops, pd_error *err);

#endif
