/* A real pool for attention sessions, of the smallest useful geometry, and a client for it. */
#ifndef PD_TESTS_SERVER_TINY_SESSIONS_H
#define PD_TESTS_SERVER_TINY_SESSIONS_H

#include "engine/engine.h"
#include "model/model.h"
#include "tests/server/wire.h"

#include <pb.h>

enum { TINY_LAYERS = 2, TINY_Q_HEADS = 2, TINY_HEAD_DIM = 2, TINY_PAGE_TOKENS = 16, TINY_MAX_TOKENS = 128 };

/* `n_pages` counts the dummy page. Fills in config->sessions. */
pd_status tiny_sessions_load(uint32_t n_pages, pd_model **out, pd_engine_config *config, pd_error *err);

typedef struct {
    char text[PD_SESSION_ID_SIZE + 1];
} tiny_id;

wire_reply tiny_call(const char *socket_path, const char *method, const pb_msgdesc_t *type, const void *message);
/* Appends the same `n_tokens` each time. */
wire_reply tiny_attend(const char *socket_path, const tiny_id *id, uint32_t layer, uint32_t n_tokens);
/* Of a reply to Open or Fork; empty if that failed. */
tiny_id tiny_id_of(const wire_reply *reply);

#endif
