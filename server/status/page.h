/* The page at /. It is the same for everyone and holds no data: its script calls the API, with the user's key. */
#ifndef PD_SERVER_STATUS_PAGE_H
#define PD_SERVER_STATUS_PAGE_H

#include "server/http/exchange.h"

/* page.html with page.css and page.js inside it. */
extern const pd_str pd_status_page_html;

void pd_status_page_reply(pd_exchange *exchange);

#endif
