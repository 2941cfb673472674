/* Cross-origin requests from browsers. With no allowed origins, nothing here has any effect. */
#ifndef PD_SERVER_HTTP_CORS_H
#define PD_SERVER_HTTP_CORS_H

#include "server/http/exchange.h"

bool pd_cors_is_preflight(const pd_exchange *exchange);
void pd_cors_answer_preflight(pd_exchange *exchange);
/* For every reply. */
void pd_cors_add_headers(pd_exchange *exchange);

#endif
