/* What a tokenizer is made of. Text passes through the parts in the order in which they stand here. */
#ifndef PD_TEXT_TOKENIZER_PARTS_H
#define PD_TEXT_TOKENIZER_PARTS_H

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/post_processor.h"
#include "text/tokenizer/pretokenizer.h"

typedef struct {
    pd_str spelling; /* its data is NULL if the id has no token */
    uint32_t bytes_offset, bytes_size;
    bool special, is_byte;
} pd_token_entry;

struct pd_tokenizer {
    pd_added_tokens added;
    pd_normalizer *normalizer;
    pd_pretokenizer *pretokenizer;
    pd_bpe *bpe;
    pd_post_processor post_processor;
    pd_decoder decoder;

    pd_token_entry *entries; /* by id */
    uint32_t size;
    pd_buf token_bytes;
    int32_t bos_id, eos_id;
    bool special_as_text;

    /* The parts borrow strings from these. The first is tokenizer.json without its vocabulary and merges. */
    json_t *description, *config, *special_tokens_map;
};

/* NULL if the id has no token. */
static inline const pd_token_entry *pd_token_entry_of(const pd_tokenizer *tokenizer, int32_t id) {
    return (uint32_t)id < tokenizer->size && tokenizer->entries[id].spelling.data ? &tokenizer->entries[id] : NULL;
}

#endif
