/* For a call whose reply is small: keeps all of it. */
#ifndef PD_CLIENT_CORE_COLLECTED_H
#define PD_CLIENT_CORE_COLLECTED_H

#include "client/core/channel.h"

/* Zero-initialise it, and free `body`. */
typedef struct {
    pd_buf body; /* cut off at about 16 MiB */
    pd_error result;
    bool ended;
} pd_collected;

pd_call_handler pd_collector(pd_collected *collected);

#endif
