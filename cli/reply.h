/* Streams one reply to the user: the answer on stdout, and reasoning and figures on stderr. */
#ifndef PD_CLI_REPLY_H
#define PD_CLI_REPLY_H

#include "base/buffer.h"
#include "client/paged_client.h"

typedef enum {
    PD_DISPLAY_SAFE_TEXT, /* as cli/terminal.h prints it, and ending in a line feed */
    PD_DISPLAY_EXACT_TEXT,
    PD_DISPLAY_TOKEN_IDS,
} pd_reply_display;

typedef struct {
    pd_reply_display display;
    bool show_figures;
    pd_buf *answer; /* optional: gets a copy of the answer */
} pd_reply_options;

/* Ctrl-C ends the reply with PD_CANCELLED. Text that could not be written is PD_IO. */
pd_status pd_reply_stream(pd_client *client, const pd_client_request *request, const pd_reply_options *options,
                          pd_error *err);

/* The client's last error. */
pd_status pd_client_failure(const pd_client *client, pd_client_code code, pd_error *err);

#endif
