#include "text/tokenizer/parts.h"

uint32_t pd_tokenizer_size(const pd_tokenizer *tokenizer) { return tokenizer->size; }
int32_t pd_tokenizer_bos(const pd_tokenizer *tokenizer) { return tokenizer->bos_id; }
int32_t pd_tokenizer_eos(const pd_tokenizer *tokenizer) { return tokenizer->eos_id; }

pd_str pd_tokenizer_bytes(const pd_tokenizer *tokenizer, int32_t id) {
    const pd_token_entry *entry = pd_token_entry_of(tokenizer, id);
    return entry ? (pd_str){pd_buf_str(&tokenizer->token_bytes).data + entry->bytes_offset, entry->bytes_size}
                 : (pd_str){"", 0};
}

pd_str pd_tokenizer_spelling(const pd_tokenizer *tokenizer, int32_t id) {
    const pd_token_entry *entry = pd_token_entry_of(tokenizer, id);
    return entry ? entry->spelling : (pd_str){"", 0};
}

int32_t pd_tokenizer_find(const pd_tokenizer *tokenizer, pd_str spelling) {
    if (!spelling.data) return -1;
    const pd_added_token *added = pd_added_find(&tokenizer->added, spelling);
    return added ? added->id : pd_string_map_get(&tokenizer->bpe->vocabulary, spelling);
}

bool pd_tokenizer_is_special(const pd_tokenizer *tokenizer, int32_t id) {
    const pd_token_entry *entry = pd_token_entry_of(tokenizer, id);
    return entry && entry->special;
}
