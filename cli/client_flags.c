#include "cli/client_flags.h"

#include <math.h>

const pd_flag pd_server_choice_flags[] = {
    {"url", PD_FIELD(pd_server_choice, url), .value_name = "URL", .preset = "http://127.0.0.1:8000",
     .help = "http://HOST:PORT, grpc://HOST:PORT or unix:PATH; https:// or grpcs:// for TLS"},
    {"api-key", PD_FIELD(pd_server_choice, api_key), .value_name = "KEY",
     .help = "the key, if the server asks for one"},
    {"ca-file", PD_FIELD(pd_server_choice, ca_file), .value_name = "FILE",
     .help = "for TLS, trust these PEM certificates in place of the system's"},
    {"timeout", PD_FIELD(pd_server_choice, timeout_seconds), .value_name = "SECONDS", .max = 1e7,
     .help = "give up on a request after this long"},
    {0},
};

/* The server knows the valid ranges, so they are not repeated here. */
const pd_flag pd_sampling_choice_flags[] = {
    {"max-tokens", PD_FIELD(pd_sampling_choice, max_tokens), .min = 1,
     .help = "the longest reply; by default, until the model stops or the context is full"},
    {"temperature", PD_FIELD(pd_sampling_choice, temperature), .help = "0 is greedy"},
    {"top-p", PD_FIELD(pd_sampling_choice, top_p), .help = "sample from the likeliest tokens that add up to X"},
    {"top-k", PD_FIELD(pd_sampling_choice, top_k), .min = -1, .help = "sample from the N likeliest tokens"},
    {"min-p", PD_FIELD(pd_sampling_choice, min_p), .help = "drop tokens under X times as likely as the best"},
    {"repetition-penalty", PD_FIELD(pd_sampling_choice, repetition_penalty), .help = "above 1 discourages repeats"},
    {"seed", PD_FIELD(pd_sampling_choice, seed), .min = -INFINITY, .help = "makes sampling repeatable"},
    {"stop", PD_FIELD(pd_sampling_choice, stop), .help = "end the reply before this text"},
    {"ignore-eos", PD_FIELD(pd_sampling_choice, ignore_eos), .help = "go on past the model's end-of-text token"},
    {"chat-template-kwargs", PD_FIELD(pd_sampling_choice, chat_template_kwargs), .value_name = "JSON",
     .help = "variables for the chat template, such as '{\"enable_thinking\": false}'"},
    {0},
};

uint64_t pd_server_choice_timeout_ms(const pd_server_choice *server) {
    return (uint64_t)ceil(server->timeout_seconds * 1000);
}

pd_status pd_server_choice_connect(const pd_server_choice *server, pd_client **client, pd_error *err) {
    *client = pd_client_new(server->url, server->api_key);
    if (!*client) return pd_fail(err, PD_NO_MEMORY, "out of memory or file descriptors");
    if (pd_client_set_ca_file(*client, server->ca_file) != PD_CLIENT_OK) {
        pd_client_free(*client);
        *client = NULL;
        return pd_fail_no_memory(err);
    }
    pd_client_set_timeout(*client, pd_server_choice_timeout_ms(server));
    return PD_OK;
}

#define OPTIONAL(field) .field = {sampling->field.given, sampling->field.value}

pd_client_request pd_sampling_choice_request(const pd_sampling_choice *sampling) {
    return (pd_client_request){
        .struct_size = sizeof(pd_client_request),
        .max_tokens = sampling->max_tokens,
        .ignore_eos = sampling->ignore_eos,
        .stop = sampling->stop.items,
        .n_stop = sampling->stop.count,
        .chat_template_kwargs = sampling->chat_template_kwargs,
        OPTIONAL(temperature),
        OPTIONAL(top_p),
        OPTIONAL(min_p),
        OPTIONAL(repetition_penalty),
        OPTIONAL(top_k),
        OPTIONAL(seed),
    };
}

void pd_join_words(pd_buf *out, pd_text_list words) {
    for (size_t i = 0; i < words.count; i++) pd_buf_printf(out, "%s%s", i ? " " : "", words.items[i]);
}
