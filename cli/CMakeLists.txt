pd_add_layer(cli pd_client pd_server pd_engine pd_text pd_model pd_attention pd_kvcache pd_device pd_base dep::edit)

add_executable(paged main.c)
target_link_libraries(paged PRIVATE pd_cli)
target_link_options(paged PRIVATE -static-libgcc)
# The sanitizers bring their own allocator, and crash beside jemalloc.
if(NOT PAGED_SANITIZE)
    target_link_libraries(paged PRIVATE dep::jemalloc)
    target_link_options(paged PRIVATE LINKER:--undefined=mallctl)
endif()
