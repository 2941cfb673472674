/* All that can be known to be wrong with a call without looking at its session. */
#ifndef PD_ENGINE_SESSIONS_CHECK_H
#define PD_ENGINE_SESSIONS_CHECK_H

#include "engine/sessions/call.h"

pd_status pd_session_check_open(const pd_session_call *call, pd_error *err);
/* Reads every element, so that nothing can fail a call once it has begun to write. */
pd_status pd_session_check_attend(const pd_session_call *call, const pd_attend_geometry *geometry, pd_error *err);

#endif
