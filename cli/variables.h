/* The environment variables that stand in for flags. */
#ifndef PD_CLI_VARIABLES_H
#define PD_CLI_VARIABLES_H

#include "cli/flags.h"

typedef struct {
    char name[64]; /* empty for an operand that has none */
} pd_variable;

pd_variable pd_variable_of(const pd_flag *flag);
/* NULL if it is unset or empty, or if Kubernetes set it for a purpose of its own. */
const char *pd_variable_read(const pd_variable *variable);
/* Fills the empty `list`, or gives PD_INVALID if `text` is no JSON list of strings. Freeing `list->items` frees all. */
pd_status pd_text_list_from_json(const char *text, pd_text_list *list, pd_error *err);

#endif
