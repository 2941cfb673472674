#include "text/tokenizer/decoder.h"

#include "base/utf8.h"
#include "text/tokenizer/unicode.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static pd_status refuse_order(pd_error *err) {
    return pd_fail(err, PD_UNSUPPORTED, "not supported at this place in a Sequence");
}

static pd_status add_replace(pd_decoder *d, const json_t *stage, pd_error *err) {
    if (d->n_replacements == PD_MAX_STAGES) return pd_fail_too_many_stages(err);
    pd_pattern *pattern = &d->replacements[d->n_replacements].pattern;
    PD_TRY(pd_field_text(stage, "content", &d->replacements[d->n_replacements].content, err));
    PD_TRY(pd_pattern_load(stage, pattern, err));
    d->n_replacements++;
    /* In joined text, anything longer than a character could match across tokens. */
    bool joined = d->fused || d->byte_fallback;
    return d->first_token_mark.size || (joined && pd_utf8_count(pattern->literal) != 1) ? refuse_order(err) : PD_OK;
}

static pd_status add_metaspace(pd_decoder *d, const json_t *stage, pd_error *err) {
    if (d->fused || d->n_replacements) return refuse_order(err);
    pd_metaspace metaspace;
    PD_TRY(pd_metaspace_load(stage, &metaspace, err));
    d->replacements[0].pattern.literal = metaspace.mark;
    d->replacements[0].content = pd_str_of(" ");
    d->n_replacements = 1;
    if (metaspace.prepend != PD_PREPEND_NEVER) d->first_token_mark = metaspace.mark;
    return PD_OK;
}

static pd_status add_strip(pd_decoder *d, const json_t *stage, pd_error *err) {
    pd_str content;
    PD_TRY(pd_field_char(stage, "content", &content, err));
    json_int_t start = json_integer_value(json_object_get(stage, "start"));
    if (!d->fused || d->strip_spaces) return refuse_order(err);
    if (!pd_str_is(content, " ") || start < 0 || start > UINT32_MAX ||
        json_integer_value(json_object_get(stage, "stop")))
        return pd_fail(err, PD_UNSUPPORTED, "only stripping leading spaces is supported");
    d->strip_spaces = (uint32_t)start;
    return PD_OK;
}

static pd_status add_stage(void *context, const char *type, const json_t *stage, pd_error *err) {
    pd_decoder *d = context;
    if (!strcmp(type, "Strip")) return add_strip(d, stage, err);
    if (!strcmp(type, "Fuse")) {
        d->fused = true;
        return PD_OK;
    }
    if (d->byte_level || d->strip_spaces) return refuse_order(err);
    if (!strcmp(type, "Replace")) return add_replace(d, stage, err);
    if (!strcmp(type, "Metaspace")) return add_metaspace(d, stage, err);

    bool byte_level = !strcmp(type, "ByteLevel");
    if (!byte_level && strcmp(type, "ByteFallback") != 0) return pd_fail_unknown_stage(err);
    if (d->fused || d->byte_fallback || (byte_level && d->first_token_mark.size)) return refuse_order(err);
    d->byte_level = d->fused = byte_level;
    d->byte_fallback = !byte_level;
    return PD_OK;
}

pd_status pd_decoder_load(const json_t *root, pd_decoder *out, pd_error *err) {
    out->spaced = pd_field_unset(json_object_get(root, "decoder"));
    out->strip_spaces = out->spaced;
    return pd_visit_stages(root, "decoder", "decoders", add_stage, out, err);
}

void pd_decoder_free(pd_decoder *decoder) {
    for (size_t i = 0; i < decoder->n_replacements; i++) pd_pattern_free(&decoder->replacements[i].pattern);
}

static bool spells_a_byte(pd_str text) {
    return text.size == 6 && !memcmp(text.data, "<0x", 3) && isxdigit((uint8_t)text.data[3]) &&
           isxdigit((uint8_t)text.data[4]) && text.data[5] == '>';
}

pd_status pd_decoder_apply(const pd_decoder *decoder, pd_rewrite_memory *memory, pd_str spelling, pd_buf *out,
                           bool *is_byte, pd_error *err) {
    pd_str text = spelling;
    *is_byte = decoder->byte_fallback && spells_a_byte(spelling);
    for (size_t i = 0; i < decoder->n_replacements && !*is_byte; i++) {
        pd_buf *next = &memory->buffers[i % 2];
        pd_buf_truncate(next, 0);
        PD_TRY(pd_pattern_replace(&decoder->replacements[i].pattern, &memory->search, text,
                                  decoder->replacements[i].content, next, err));
        text = pd_buf_str(next);
    }
    if (decoder->spaced) pd_buf_putc(out, ' ');
    if (*is_byte)
        pd_buf_putc(out, (char)strtol(text.data + 3, NULL, 16));
    else if (decoder->byte_level)
        pd_unspell_bytes(text, out);
    else
        pd_buf_append(out, text.data, text.size);
    return out->failed ? pd_fail_no_memory(err) : PD_OK;
}
