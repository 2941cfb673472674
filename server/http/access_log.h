/* The one line that a request leaves in the log, when it ends. It has nothing of the body or the query, and no error's
 * message, which may quote them. */
#ifndef PD_SERVER_HTTP_ACCESS_LOG_H
#define PD_SERVER_HTTP_ACCESS_LOG_H

#include "server/http/exchange.h"

typedef enum { PD_ENDING_COMPLETE, PD_ENDING_ERROR, PD_ENDING_BROKEN_OFF, PD_ENDING_DISCONNECTED } pd_ending;

/* What the line needs and the exchange would not otherwise keep. */
typedef struct {
    int http_status; /* 0 until the reply begins */
    int late_status; /* of an error within a stream of events, or 0 */
    int grpc_status;
    bool has_grpc_status, has_tokens;
    uint64_t prompt_tokens, cached_tokens, completion_tokens;
} pd_access_record;

void pd_access_note_grpc_status(pd_access_record *record, const char *digits);
/* Also counts a refusal in the metrics. PD_ENDING_COMPLETE turns into PD_ENDING_ERROR if the reply told of one. */
void pd_access_log(const pd_exchange *exchange, pd_ending ending);

#endif
