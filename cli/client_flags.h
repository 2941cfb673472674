/* The flags that the commands which talk to a server have in common. */
#ifndef PD_CLI_CLIENT_FLAGS_H
#define PD_CLI_CLIENT_FLAGS_H

#include "base/buffer.h"
#include "cli/flags.h"
#include "client/paged_client.h"

typedef struct {
    const char *url, *api_key, *ca_file;
    double timeout_seconds;
} pd_server_choice;

typedef struct {
    uint32_t max_tokens;
    pd_optional_real temperature, top_p, min_p, repetition_penalty;
    pd_optional_int top_k, seed;
    pd_text_list stop;
    bool ignore_eos;
    const char *chat_template_kwargs;
} pd_sampling_choice;

extern const pd_flag pd_server_choice_flags[];
extern const pd_flag pd_sampling_choice_flags[];

uint64_t pd_server_choice_timeout_ms(const pd_server_choice *server);
pd_status pd_server_choice_connect(const pd_server_choice *server, pd_client **client, pd_error *err);
/* Operands make one text, as they would for echo. */
void pd_join_words(pd_buf *out, pd_text_list words);
/* All but the prompt. */
pd_client_request pd_sampling_choice_request(const pd_sampling_choice *sampling);

#endif
