#include "cli/client_flags.h"
#include "cli/commands.h"
#include "cli/reply.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    pd_text_list words;
    bool chat, token_ids, stats;
    pd_server_choice server;
    pd_sampling_choice sampling;
} options;

static pd_status read_prompt(const options *opts, pd_buf *prompt, pd_error *err) {
    pd_join_words(prompt, opts->words);
    char chunk[1 << 14];
    for (size_t size = 0; !opts->words.count && !prompt->failed && (size = fread(chunk, 1, sizeof chunk, stdin));)
        pd_buf_append(prompt, chunk, size);
    if (prompt->failed) return pd_fail_no_memory(err);
    if (ferror(stdin)) return pd_fail(err, PD_IO, "cannot read the prompt from standard input");
    if (strlen(pd_buf_str(prompt).data) != prompt->size) return pd_fail(err, PD_INVALID, "the prompt has a NUL byte");
    return PD_OK;
}

static pd_status parse_token_ids(const char *text, pd_buf *ids, pd_error *err) {
    static const char separators[] = " \t\r\n,[]";
    while (*(text += strspn(text, separators))) {
        char *end = NULL;
        unsigned long long id = strtoull(text, &end, 10);
        size_t length = strcspn(text, separators);
        if (!isdigit((unsigned char)*text) || end != text + length || id > UINT32_MAX)
            return pd_fail(err, PD_INVALID, "'%.*s' is not a token id", (int)length, text);
        pd_buf_append(ids, &(uint32_t){(uint32_t)id}, sizeof(uint32_t));
        text = end;
    }
    return ids->failed ? pd_fail_no_memory(err) : PD_OK;
}

static pd_status generate(const options *opts, const char *prompt, const pd_buf *ids, pd_error *err) {
    pd_client_request request = pd_sampling_choice_request(&opts->sampling);
    pd_client_message message = {"user", prompt};
    pd_reply_options reply = {isatty(STDOUT_FILENO) ? PD_DISPLAY_SAFE_TEXT : PD_DISPLAY_EXACT_TEXT, opts->stats, NULL};
    if (opts->token_ids) {
        request.prompt_token_ids = (const uint32_t *)ids->data;
        request.n_prompt_token_ids = ids->size / sizeof(uint32_t);
        reply.display = PD_DISPLAY_TOKEN_IDS;
    } else if (opts->chat) {
        request.messages = &message;
        request.n_messages = 1;
    } else {
        request.prompt = prompt;
    }
    pd_client *client = NULL;
    PD_TRY(pd_server_choice_connect(&opts->server, &client, err));
    pd_status status = pd_reply_stream(client, &request, &reply, err);
    pd_client_free(client);
    return status;
}

static int run(const void *data) {
    const options *opts = data;
    if (opts->chat && opts->token_ids)
        return pd_command_misuse(&pd_generate_command, "--chat and --token-ids exclude each other");
    if (!opts->words.count && isatty(STDIN_FILENO)) return pd_command_misuse(&pd_generate_command, "PROMPT is missing");
    pd_error err;
    pd_buf prompt = {0}, ids = {0};
    pd_status status = read_prompt(opts, &prompt, &err);
    if (status == PD_OK && opts->token_ids) status = parse_token_ids(pd_buf_str(&prompt).data, &ids, &err);
    if (status == PD_OK) status = generate(opts, pd_buf_str(&prompt).data, &ids, &err);
    pd_buf_free(&prompt);
    pd_buf_free(&ids);
    if (status == PD_CANCELLED) return PD_EXIT_INTERRUPTED;
    return status == PD_OK ? PD_EXIT_OK : pd_command_failure(&pd_generate_command, &err);
}

static const pd_flag operands[] = {
    {"PROMPT", PD_FIELD(options, words), .help = "the text to continue; by default, all of standard input"},
    {0},
};

static const pd_flag prompt_flags[] = {
    {"chat", PD_FIELD(options, chat), .help = "send the prompt as a user's message, through the chat template"},
    {"token-ids", PD_FIELD(options, token_ids), .help = "read and print token ids instead of text"},
    {"stats", PD_FIELD(options, stats), .help = "print the token counts and the speed on stderr"},
    {0},
};

const pd_command pd_generate_command = {
    .name = "generate",
    .summary = "Stream one completion from a running server",
    .details = "Examples:\n"
               "  paged generate --max-tokens 20 The capital of France is\n"
               "  paged generate --chat < question.txt > answer.txt",
    .operands = operands,
    .groups = (const pd_flag_group[]){{"Prompt and output", prompt_flags, 0},
                                      {"Sampling", pd_sampling_choice_flags, offsetof(options, sampling)},
                                      {"Server", pd_server_choice_flags, offsetof(options, server)},
                                      {0}},
    .options_size = sizeof(options),
    .run = run,
};
