/* Server reflection, answered from the descriptors that the build embeds. */
#include "server/grpc/services.h"

#include "base/math.h"
#include "base/utf8.h"
#include "grpc/reflection/v1/reflection.pb.h"
#include "proto/descriptors.h"

#include <pb_decode.h>
#include <stdio.h>
#include <string.h>

typedef grpc_reflection_v1_ServerReflectionRequest request;
typedef grpc_reflection_v1_ServerReflectionResponse response;

enum { MAX_SERVICES = 8, MAX_SERVICE_NAME = 128 };

/* Field numbers in google/protobuf/descriptor.proto. */
enum { SET_FILE = 1, ANY_NAME = 1, FILE_PACKAGE = 2, FILE_SERVICE = 6 };
typedef enum { IN_FILE, IN_MESSAGE, IN_SERVICE, IN_LEAF } scope;
static const struct {
    scope parent;
    uint32_t number;
    scope child;
} members[] = {
    {IN_FILE, 4, IN_MESSAGE}, {IN_FILE, 5, IN_LEAF},       {IN_FILE, FILE_SERVICE, IN_SERVICE},
    {IN_MESSAGE, 2, IN_LEAF}, {IN_MESSAGE, 3, IN_MESSAGE}, {IN_MESSAGE, 4, IN_LEAF},
    {IN_SERVICE, 2, IN_LEAF},
};

/* Takes fields off an encoded message, up to the next string or message with this number. */
static bool next_field(pd_str *rest, uint32_t number, pd_str *value) {
    pb_istream_t stream = pb_istream_from_buffer((const pb_byte_t *)rest->data, rest->size);
    pb_wire_type_t type;
    uint32_t tag, size;
    bool at_end;
    while (pb_decode_tag(&stream, &type, &tag, &at_end)) {
        if (tag == number && type == PB_WT_STRING && pb_decode_varint32(&stream, &size)) {
            *value = (pd_str){rest->data + rest->size - stream.bytes_left, size};
            *rest = (pd_str){value->data + size, stream.bytes_left - size};
            return true;
        }
        pb_skip_field(&stream, type);
    }
    return false;
}

static pd_str field_of(pd_str message, uint32_t number) {
    pd_str value = {"", 0};
    next_field(&message, number, &value);
    return value;
}

/* Whether `symbol` is the descriptor's own name, or that name, a dot, and something that it declares. */
static bool declares(pd_str descriptor, scope kind, pd_str symbol) {
    pd_str name = field_of(descriptor, kind == IN_FILE ? FILE_PACKAGE : ANY_NAME);
    if (symbol.size <= name.size) return kind != IN_FILE && pd_str_equal(symbol, name);
    if (symbol.data[name.size] != '.' || !pd_str_equal((pd_str){symbol.data, name.size}, name)) return false;
    pd_str inner = {symbol.data + name.size + 1, symbol.size - name.size - 1};
    for (size_t i = 0; i < PD_COUNT(members); i++) {
        if (members[i].parent != kind) continue;
        for (pd_str rest = descriptor, member; next_field(&rest, members[i].number, &member);)
            if (declares(member, members[i].child, inner)) return true;
    }
    return false;
}

/* By name, or else by symbol. */
static bool find_file(pd_str name, pd_str symbol, pd_str *file) {
    for (pd_str rest = pd_proto_descriptors; next_field(&rest, SET_FILE, file);)
        if (name.data ? pd_str_equal(name, field_of(*file, ANY_NAME)) : symbol.data && declares(*file, IN_FILE, symbol))
            return true;
    return false;
}

typedef struct {
    grpc_reflection_v1_ServiceResponse items[MAX_SERVICES];
    char names[MAX_SERVICES][MAX_SERVICE_NAME];
} service_list;

static size_t list_services(service_list *list) {
    size_t count = 0;
    for (pd_str files = pd_proto_descriptors, file; next_field(&files, SET_FILE, &file);) {
        pd_str package = field_of(file, FILE_PACKAGE);
        for (pd_str rest = file, service; next_field(&rest, FILE_SERVICE, &service); count++) {
            PD_ASSERT(count < MAX_SERVICES);
            pd_str name = field_of(service, ANY_NAME);
            snprintf(list->names[count], MAX_SERVICE_NAME, "%.*s.%.*s", (int)package.size, package.data, (int)name.size,
                     name.data);
            list->items[count].name = pd_str_of(list->names[count]);
        }
    }
    return count;
}

void pd_grpc_reflect(void *context, pd_call *call, pd_str message) {
    (void)context;
    request asked = {0};
    if (!pd_call_decode(call, message, grpc_reflection_v1_ServerReflectionRequest_fields, &asked)) return;
    response reply = {.valid_host = asked.host, .has_original_request = true, .original_request = asked};
    service_list services;
    pd_str file;
    if (asked.list_services.data) {
        reply.has_list_services_response = true;
        reply.list_services_response.service.items = services.items;
        reply.list_services_response.service.count = list_services(&services);
    } else if (find_file(asked.file_by_filename, asked.file_containing_symbol, &file)) {
        reply.has_file_descriptor_response = true;
        reply.file_descriptor_response.file_descriptor_proto.items = &file;
        reply.file_descriptor_response.file_descriptor_proto.count = 1;
    } else if (find_file((pd_str){0}, asked.all_extension_numbers_of_type, &file)) {
        reply.has_all_extension_numbers_response = true; /* proto3 has none */
        reply.all_extension_numbers_response.base_type_name = asked.all_extension_numbers_of_type;
    } else {
        reply.has_error_response = true;
        reply.error_response.error_code = PD_GRPC_NOT_FOUND;
        reply.error_response.error_message = pd_str_of("there is no such file, symbol or extension");
    }
    pd_call_send(call, grpc_reflection_v1_ServerReflectionResponse_fields, &reply);
}
