pd_add_layer(client pd_proto pd_base dep::uv dep::nghttp2 dep::llhttp dep::jansson)

set(page ${CMAKE_CURRENT_SOURCE_DIR}/bench/page.html)
set(page_source ${CMAKE_CURRENT_BINARY_DIR}/bench/page.c)
add_custom_command(
    OUTPUT ${page_source}
    COMMAND ${CMAKE_COMMAND} -DINPUT=${page} -DOUTPUT=${page_source} -DHEADER=client/bench/report.h
            -DNAME=pd_bench_page_template -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    DEPENDS ${page} ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    VERBATIM)
target_sources(pd_client PRIVATE ${page_source})

# The public library is the gRPC part of the same objects. It links libuv and nghttp2 dynamically, because their
# archives are not position-independent.
set_target_properties(pd_client pd_proto PROPERTIES POSITION_INDEPENDENT_CODE ON)
add_library(paged_client SHARED "$<FILTER:$<TARGET_OBJECTS:pd_client>,EXCLUDE,/(bench/[^/]*|http_call|events)\\.c\\.o$>")
target_link_libraries(paged_client PRIVATE pd_proto uv nghttp2)
target_link_options(paged_client PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(paged_client PROPERTIES LINKER_LANGUAGE C VERSION ${PROJECT_VERSION} SOVERSION 0
                                              PUBLIC_HEADER paged_client.h)
