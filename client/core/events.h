/* Reads server-sent events from a body that arrives in pieces. Zero-initialise the reader. */
#ifndef PD_CLIENT_CORE_EVENTS_H
#define PD_CLIENT_CORE_EVENTS_H

#include "base/buffer.h"

typedef struct {
    pd_buf line, data;
    bool after_cr, data_was_taken;
} pd_event_reader;

/* Reads from the front of `input` to the end of the next event, whose data stays valid until the next call. If the
 * input runs out first, data->data is NULL. */
pd_status pd_event_next(pd_event_reader *reader, pd_str *input, size_t max_size, pd_str *data, pd_error *err);
void pd_event_reader_free(pd_event_reader *reader);

#endif
