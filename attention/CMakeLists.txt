pd_add_layer(attention pd_device)
# The CUDA module links the planning code, and the public library all of it.
set_target_properties(pd_attention pd_device PROPERTIES POSITION_INDEPENDENT_CODE ON)

# The public library is this layer and what it uses of those below, joined into one object whose other symbols are
# local, so that a static link cannot clash with a program's own names.
set(joined ${CMAKE_CURRENT_BINARY_DIR}/paged_attention.o)
add_custom_command(
    OUTPUT ${joined}
    COMMAND ${CMAKE_LINKER} -r -o ${joined} --whole-archive $<TARGET_FILE:pd_attention> --no-whole-archive
            $<TARGET_FILE:pd_device> $<TARGET_FILE:pd_base>
    COMMAND ${CMAKE_OBJCOPY} --localize-hidden ${joined}
    DEPENDS pd_attention pd_device pd_base
    VERBATIM)
add_custom_target(paged_attention_object DEPENDS ${joined})

add_library(paged_attention SHARED ${joined})
add_library(paged_attention_static STATIC ${joined})
foreach(library paged_attention paged_attention_static)
    add_dependencies(${library} paged_attention_object)
    set_target_properties(${library} PROPERTIES OUTPUT_NAME paged_attention LINKER_LANGUAGE C)
    target_link_libraries(${library} PRIVATE pthread m ${CMAKE_DL_LIBS})
endforeach()
set_target_properties(paged_attention PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 PUBLIC_HEADER paged_attention.h
                                                 EXPORT_NAME attention)
set_target_properties(paged_attention_static PROPERTIES EXPORT_NAME attention_static)
