/* Start-up: from MODEL to a running engine with its tokenizer and chat template. */
#ifndef PD_CLI_SERVE_LOAD_H
#define PD_CLI_SERVE_LOAD_H

#include "cli/serve_flags.h"

/* Set `options` and zero the rest. */
typedef struct {
    const pd_serve_options *options;
    const char *default_name;
    pd_buf folder, tokenizer_folder;
    pd_tokenizer *tokenizer;
    pd_chat_template *chat_template;
    pd_model *model;
    pd_engine *engine;
} pd_served_model;

/* A pd_server_loader, whose context is a pd_served_model. */
pd_status pd_served_model_load(void *context, pd_generator_config *out, pd_error *err);
/* Also after a failed load. */
void pd_served_model_free(pd_served_model *served);

#endif
