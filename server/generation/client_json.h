/* Reading JSON that a client sent. Any thread. */
#ifndef PD_SERVER_GENERATION_CLIENT_JSON_H
#define PD_SERVER_GENERATION_CLIENT_JSON_H

#include "base/json_reader.h"

enum {
    PD_GEN_MAX_JSON_DEPTH = 64,
    PD_GEN_MAX_JSON_VALUES = 1 << 22,
    PD_GEN_MAX_JSON_CONTAINERS = 1 << 19,
};

/* The error says where the text is wrong. An integer beyond int64_t becomes the nearest real: generated schemas have
 * such bounds. */
pd_status pd_gen_parse_json(pd_str text, json_t **out, pd_error *err);
/* The same, but such an integer is an error. */
pd_status pd_gen_parse_json_exactly(pd_str text, json_t **out, pd_error *err);

/* An object's member, or NULL if it is absent or null. */
json_t *pd_gen_json_member(const json_t *object, const char *key);

#endif
