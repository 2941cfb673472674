/* One line per call on stderr, from any thread. Control characters are escaped, so no text can forge a line. */
#ifndef PD_BASE_LOG_H
#define PD_BASE_LOG_H

#include "base/buffer.h"

typedef enum { PD_LOG_DEBUG, PD_LOG_INFO, PD_LOG_WARNING, PD_LOG_ERROR } pd_log_level;
typedef enum { PD_LOG_TEXT, PD_LOG_JSON } pd_log_format;

/* Lines below `level` are dropped. The defaults are PD_LOG_INFO and PD_LOG_TEXT. Call both before starting threads. */
void pd_log_set_level(pd_log_level level);
void pd_log_set_format(pd_log_format format);
bool pd_log_wants(pd_log_level level);
pd_log_format pd_log_get_format(void);

void pd_log(pd_log_level level, const char *format, ...) PD_PRINTF(2, 3);
/* A line of PD_LOG_JSON with further `members`, after "time", "level" and "message". */
void pd_log_json(pd_log_level level, const char *message, pd_str members);

#define pd_log_debug(...) pd_log(PD_LOG_DEBUG, __VA_ARGS__)
#define pd_log_info(...) pd_log(PD_LOG_INFO, __VA_ARGS__)
#define pd_log_warning(...) pd_log(PD_LOG_WARNING, __VA_ARGS__)
#define pd_log_error(...) pd_log(PD_LOG_ERROR, __VA_ARGS__)

#endif
