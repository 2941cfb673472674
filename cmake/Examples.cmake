# Each examples/NAME.c, as example_NAME. They include the public headers by the names that an installation gives them.
file(GLOB examples CONFIGURE_DEPENDS examples/*.c)
foreach(source ${examples})
    get_filename_component(name ${source} NAME_WE)
    add_executable(example_${name} ${source})
    set_target_properties(example_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
    target_include_directories(example_${name} PRIVATE attention client)
    target_link_libraries(example_${name} PRIVATE paged_attention paged_client)
endforeach()
