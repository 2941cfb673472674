#ifndef PD_CLI_PROGRESS_H
#define PD_CLI_PROGRESS_H

#include "model/hub/hub.h"

/* Shows a download on stderr: a bar on a terminal, and elsewhere a log line now and then. One file at a time. */
void pd_show_download(const pd_hub_progress *progress);

#endif
