#include "proto/message.h"

#include "base/math.h"
#include "grpc/reflection/v1/reflection.pb.h"
#include "paged/v1/attention.pb.h"
#include "paged/v1/inference.pb.h"

#include <pb_common.h>
#include <pb_decode.h>
#include <pb_encode.h>
#include <stdlib.h>
#include <string.h>

/* Two bytes on the wire can stand for a struct fifty times as large, so their number is bounded. */
enum { MAX_ITEMS = 1 << 18 };
/* Tensors are decoded on the loop's thread, which a shape of millions of axes would hold up. */
enum { MAX_AXES = 16 };

/* Any PD_REPEATED. Its capacity is its count, rounded up to a power of two. */
typedef struct {
    char *items;
    size_t count;
} list;

typedef struct {
    const char *next;
    size_t n_items; /* strings and messages in lists */
    bool out_of_memory;
} decoder;

static bool is_list(const pb_field_iter_t *field) { return PB_HTYPE(field->type) == PB_HTYPE_REPEATED; }
static bool is_message(const pb_field_iter_t *field) { return PB_LTYPE_IS_SUBMSG(field->type); }
static bool is_number(const pb_field_iter_t *field) { return PB_LTYPE(field->type) <= PB_LTYPE_LAST_PACKABLE; }

/* nanopb's descriptors do not hold the size of their struct. */
static size_t item_size(const pb_field_iter_t *field) {
    if (!is_message(field)) return is_number(field) ? sizeof(uint32_t) : sizeof(pd_str);
#define SIZE_IF(name) \
    if (field->submsg_desc == name##_fields) return sizeof(name)
    SIZE_IF(paged_v1_TopLogprob);
    SIZE_IF(paged_v1_TokenLogprobs);
    SIZE_IF(paged_v1_Message);
    SIZE_IF(paged_v1_Tool);
    SIZE_IF(paged_v1_ToolCall);
    SIZE_IF(paged_v1_GenerateRequest_LogitBiasEntry);
    SIZE_IF(grpc_reflection_v1_ServiceResponse);
#undef SIZE_IF
    pd_assert_failed(__FILE__, __LINE__, "the size of every repeated message is listed");
}

static bool write_bytes(pb_ostream_t *stream, const pb_byte_t *bytes, size_t size) {
    pd_buf *out = stream->state;
    pd_buf_append(out, bytes, size);
    return !out->failed;
}

static bool encode_string(pb_ostream_t *stream, const pb_field_iter_t *field, pd_str text) {
    return pb_encode_tag(stream, PB_WT_STRING, field->tag) &&
           pb_encode_string(stream, (const pb_byte_t *)text.data, text.size);
}

static bool encode_numbers(pb_ostream_t *stream, const pb_field_iter_t *field, const uint32_t *numbers, size_t count) {
    if (!count) return true;
    pb_ostream_t sizing = PB_OSTREAM_SIZING;
    for (size_t i = 0; i < count; i++) pb_encode_varint(&sizing, numbers[i]);
    bool ok = pb_encode_tag(stream, PB_WT_STRING, field->tag) && pb_encode_varint(stream, sizing.bytes_written);
    for (size_t i = 0; ok && i < count; i++) ok = pb_encode_varint(stream, numbers[i]);
    return ok;
}

static bool encode_field(pb_ostream_t *stream, const pb_field_iter_t *field) {
    if (!is_list(field)) {
        const pd_str *text = field->pData;
        return !text->data || encode_string(stream, field, *text);
    }
    list all;
    memcpy(&all, field->pData, sizeof all);
    if (is_number(field)) return encode_numbers(stream, field, (const uint32_t *)all.items, all.count);
    bool ok = true;
    for (size_t i = 0; ok && i < all.count; i++) {
        const void *item = all.items + i * item_size(field);
        ok = is_message(field) ? pb_encode_tag(stream, PB_WT_STRING, field->tag) &&
                                     pb_encode_submessage(stream, field->submsg_desc, item)
                               : encode_string(stream, field, *(const pd_str *)item);
    }
    return ok;
}

static bool read_bytes(pb_istream_t *stream, pb_byte_t *bytes, size_t size) {
    decoder *from = stream->state;
    memcpy(bytes, from->next, size);
    from->next += size;
    return true;
}

/* NULL for a value that has no length on the wire: nanopb hands that over in a stream of its own, on its stack. */
static decoder *decoder_of(pb_istream_t *stream) { return stream->callback == read_bytes ? stream->state : NULL; }

/* Returns a zeroed item at the end of the field's list, or NULL. */
static void *add_item(decoder *from, const pb_field_iter_t *field) {
    list all;
    memcpy(&all, field->pData, sizeof all);
    size_t size = item_size(field);
    if ((all.count & (all.count - 1)) == 0) {
        all.items = realloc(all.items, PD_MAX(all.count * 2, 1) * size);
        if (!all.items && from) from->out_of_memory = true;
        if (!all.items) return NULL;
    }
    void *item = memset(all.items + all.count++ * size, 0, size);
    memcpy(field->pData, &all, sizeof all);
    return item;
}

static bool decode_number(pb_istream_t *stream, const pb_field_iter_t *field) {
    if (!stream->bytes_left) return true; /* an empty packed list */
    if (field->descriptor == paged_v1_Tensor_fields && ((paged_v1_Tensor *)field->message)->shape.count == MAX_AXES)
        return false;
    uint64_t value;
    if (!pb_decode_varint(stream, &value)) return false;
    uint32_t *item = add_item(decoder_of(stream), field);
    if (!item) return false;
    /* A negative or oversized id must not wrap around into a valid one. */
    *item = (uint32_t)PD_MIN(value, UINT32_MAX);
    return true;
}

static bool decode_field(pb_istream_t *stream, const pb_field_iter_t *field) {
    if (is_number(field)) return decode_number(stream, field);
    decoder *from = decoder_of(stream);
    if (!from || (is_list(field) && ++from->n_items > MAX_ITEMS)) return false;
    void *item = is_list(field) ? add_item(from, field) : field->pData;
    if (!item) return false;
    if (is_message(field)) return pb_decode_ex(stream, field->submsg_desc, item, PB_DECODE_NOINIT);
    *(pd_str *)item = (pd_str){from->next, stream->bytes_left};
    from->next += stream->bytes_left;
    stream->bytes_left = 0;
    return true;
}

/* nanopb calls this for every string and list, as nanopb.options says. */
bool pd_proto_field(pb_istream_t *istream, pb_ostream_t *ostream, const pb_field_t *field) {
    return istream ? decode_field(istream, field) : encode_field(ostream, field);
}

void pd_proto_encode(pd_buf *out, const pb_msgdesc_t *type, const void *message) {
    pb_ostream_t stream = {.callback = write_bytes, .state = out, .max_size = SIZE_MAX};
    if (!pb_encode(&stream, type, message)) out->failed = true;
}

pd_status pd_proto_decode(pd_str bytes, const pb_msgdesc_t *type, void *message, pd_error *err) {
    decoder from = {.next = bytes.data};
    pb_istream_t stream = {.callback = read_bytes, .state = &from, .bytes_left = bytes.size};
    if (pb_decode_ex(&stream, type, message, PB_DECODE_NOINIT)) return PD_OK;
    pd_proto_release(type, message);
    if (from.out_of_memory) return pd_fail_no_memory(err);
    if (from.n_items > MAX_ITEMS)
        return pd_fail(err, PD_TOO_LARGE, "the message has more than %d repeated items", MAX_ITEMS);
    return pd_fail(err, PD_INVALID, "the message is not valid protobuf for its type");
}

void pd_proto_release(const pb_msgdesc_t *type, void *message) {
    pb_field_iter_t field;
    if (!pb_field_iter_begin(&field, type, message)) return;
    do {
        if (is_list(&field)) {
            list all;
            memcpy(&all, field.pData, sizeof all);
            for (size_t i = 0; is_message(&field) && i < all.count; i++)
                pd_proto_release(field.submsg_desc, all.items + i * item_size(&field));
            free(all.items);
            memset(field.pData, 0, sizeof all);
        } else if (is_message(&field)) {
            pd_proto_release(field.submsg_desc, field.pData);
        }
    } while (pb_field_iter_next(&field));
}
