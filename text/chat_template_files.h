/* Finds a model's chat templates and special tokens among its files. Private to chat_template.c. */
#ifndef PD_TEXT_CHAT_TEMPLATE_FILES_H
#define PD_TEXT_CHAT_TEMPLATE_FILES_H

#include "base/buffer.h"

#include <jansson.h>

typedef struct {
    bool is_present;
    pd_buf text;
    char origin[320]; /* for messages */
} pd_template_file;

typedef struct {
    pd_template_file standard, for_tools;
    json_t *special_tokens; /* from names such as bos_token to strings */
} pd_template_files;

/* See pd_chat_template_load. `files` starts zeroed, and must be freed whatever the result. */
pd_status pd_template_files_read(const char *model_dir, const char *override, pd_template_files *files, pd_error *err);
void pd_template_files_free(pd_template_files *files);

#endif
