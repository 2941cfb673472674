/* Typed, range-checked reads from a checkpoint's JSON files.
 *
 * A key that is absent or null gives the fallback. The first bad value is recorded in `err` and later ones are not, so
 * a reader checks once at the end; until then every result is within the range that was asked for. */
#ifndef PD_MODEL_SETTINGS_H
#define PD_MODEL_SETTINGS_H

#include "base/status.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const json_t *object; /* NULL has no keys */
    pd_error *err;        /* starts zeroed */
} pd_settings;

/* Reads the object in folder/name, with every number as a real. PD_NOT_FOUND if there is no such file. */
pd_status pd_settings_load(const char *folder, const char *name, json_t **out, pd_error *err);

/* NULL if the key is absent or null. */
const json_t *pd_setting(pd_settings settings, const char *key);
/* A fallback outside the range makes the key required. */
double pd_setting_number(pd_settings settings, const char *key, double fallback, double min, double max);
uint32_t pd_setting_count(pd_settings settings, const char *key, uint32_t fallback, uint32_t min, uint32_t max);
bool pd_setting_flag(pd_settings settings, const char *key, bool fallback);
const char *pd_setting_text(pd_settings settings, const char *key, const char *fallback);
pd_settings pd_setting_object(pd_settings settings, const char *key);

#define pd_settings_fail(settings, ...) \
    ((settings).err->status == PD_OK ? pd_error_set((settings).err, __VA_ARGS__) : (void)0)

#endif
