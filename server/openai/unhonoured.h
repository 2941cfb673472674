/* The fields of a request that we do not act on. Any thread. */
#ifndef PD_SERVER_OPENAI_UNHONOURED_H
#define PD_SERVER_OPENAI_UNHONOURED_H

#include "server/generation/request.h"

/* For a field that no reader took, and whose value is not null. PD_UNSUPPORTED if it asks for what we cannot do. An
 * unknown name that has not been logged before is added to `unknown`. */
pd_status pd_oai_check_unhonoured(const char *name, const json_t *value, pd_buf *unknown, pd_error *err);
bool pd_oai_is_refused_field(const char *name);
/* Logs the names, if there are any, and frees them. */
void pd_oai_log_unknown(pd_buf *unknown);

#endif
