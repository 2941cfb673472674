/* A stretch of text on its way down the pipeline. */
#ifndef PD_TEXT_TOKENIZER_PIECE_H
#define PD_TEXT_TOKENIZER_PIECE_H

#include "base/buffer.h"

typedef struct {
    pd_str text;
    bool at_start; /* it begins where the whole input begins, which Metaspace's scheme "first" asks */
} pd_piece;

static inline pd_piece pd_piece_slice(pd_piece piece, size_t start, size_t end) {
    return (pd_piece){{piece.text.data + start, end - start}, piece.at_start && start == 0};
}

#endif
