/* One line per call on stderr, from any thread. Control characters are escaped, so no text can forge a line. */
#ifndef PD_BASE_LOG_H
#define PD_BASE_LOG_H

#include "base/status.h"

typedef enum { PD_LOG_DEBUG, PD_LOG_INFO, PD_LOG_WARNING, PD_LOG_ERROR } pd_log_level;

/* Lines below `level` are dropped. The default is PD_LOG_INFO. Call before starting threads. */
void pd_log_set_level(pd_log_level level);
void pd_log(pd_log_level level, const char *format, ...) PD_PRINTF(2, 3);

#define pd_log_debug(...) pd_log(PD_LOG_DEBUG, __VA_ARGS__)
#define pd_log_info(...) pd_log(PD_LOG_INFO, __VA_ARGS__)
#define pd_log_warning(...) pd_log(PD_LOG_WARNING, __VA_ARGS__)
#define pd_log_error(...) pd_log(PD_LOG_ERROR, __VA_ARGS__)

#endif
