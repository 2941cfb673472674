find_program(PROTOC protoc)
find_program(PROTOC_GEN_NANOPB protoc-gen-nanopb)
if(NOT PROTOC OR NOT PROTOC_GEN_NANOPB)
    message(FATAL_ERROR "protoc or its nanopb plugin is missing: install protobuf-compiler and nanopb, or run ./dev build")
endif()

set(source ${CMAKE_CURRENT_SOURCE_DIR})
set(generated ${PROJECT_BINARY_DIR}/generated)
file(GLOB_RECURSE protos CONFIGURE_DEPENDS RELATIVE ${source} *.proto)
list(TRANSFORM protos PREPEND ${source}/ OUTPUT_VARIABLE proto_paths)
list(TRANSFORM protos REPLACE "(.+)\\.proto$" "${generated}/\\1.pb.c" OUTPUT_VARIABLE pb_sources)
list(TRANSFORM protos REPLACE "(.+)\\.proto$" "${generated}/\\1.pb.h" OUTPUT_VARIABLE pb_headers)

# Reflection's older name needs only a descriptor: on the wire its messages are the same.
set(v1alpha grpc/reflection/v1alpha/reflection.proto)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS grpc/reflection/v1/reflection.proto)
file(READ grpc/reflection/v1/reflection.proto reflection)
string(REPLACE "package grpc.reflection.v1;" "package grpc.reflection.v1alpha;" reflection "${reflection}")
file(CONFIGURE OUTPUT ${generated}/${v1alpha} CONTENT "${reflection}" @ONLY)

add_custom_command(
    OUTPUT ${pb_sources} ${pb_headers} ${generated}/descriptors.c
    COMMAND ${PROTOC} -I. --plugin=${PROTOC_GEN_NANOPB} --nanopb_opt=-q,-fnanopb.options --nanopb_out=${generated}
            ${protos}
    COMMAND ${PROTOC} -I. -I${generated} --descriptor_set_out=${generated}/descriptors.bin ${protos} ${v1alpha}
    COMMAND ${CMAKE_COMMAND} -DINPUT=${generated}/descriptors.bin -DOUTPUT=${generated}/descriptors.c
            -DHEADER=proto/descriptors.h -DNAME=pd_proto_descriptors -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    DEPENDS ${proto_paths} nanopb.options ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    WORKING_DIRECTORY ${source}
    COMMENT "Generating the protobuf messages"
    VERBATIM)

pd_add_layer(proto pd_base dep::nanopb)
target_sources(pd_proto PRIVATE ${pb_sources} ${generated}/descriptors.c)
target_include_directories(pd_proto SYSTEM PUBLIC ${generated})
