/* The JSON of choices and usage. A whole choice is written from its joined deltas by the code that writes a streamed
 * one, so the two cannot differ. Any thread. */
#ifndef PD_SERVER_OPENAI_CHOICE_H
#define PD_SERVER_OPENAI_CHOICE_H

#include "server/openai/logprobs.h"

/* The choice of a stream's chunk. It covers `delta->prompt` only where there is no opening. */
void pd_oai_write_delta(pd_json *json, pd_oai_style style, const pd_gen_delta *delta, uint64_t *text_offset);
/* Whether a streamed choice opens with a chunk of its own, for the role or the echo. */
bool pd_oai_has_opening(const pd_oai_options *options);
void pd_oai_write_opening(pd_json *json, pd_oai_style style, uint32_t choice, const pd_gen_prompt_info *prompt);
/* A choice of a reply that is not streamed. */
void pd_oai_write_whole(pd_json *json, pd_oai_style style, const pd_gen_delta *joined);

/* The members that report the prompt, if any are asked for. A chat has them beside `choices`, a text completion in
 * each choice, which the functions above see to. */
void pd_oai_write_prompt_members(pd_json *json, pd_oai_style style, const pd_gen_prompt_info *prompt);
void pd_oai_write_usage(pd_json *json, pd_gen_usage usage);

/* About how many bytes a prompt, or a delta without its prompt, adds to a choice. */
size_t pd_oai_prompt_bytes(const pd_oai_options *options, const pd_gen_prompt_info *prompt);
size_t pd_oai_delta_bytes(const pd_oai_options *options, const pd_gen_delta *delta);

#endif
