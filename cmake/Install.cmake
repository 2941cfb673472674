# What `cmake --install` puts under a prefix. No installed file names that prefix, so the tree can be moved.
# The components "program" and "cuda" are all that serving needs; the others are "libraries" and "extras".
include(CMakePackageConfigHelpers)

# The CUDA module is found through run paths. They are the same in the build folder, where CMake would otherwise pad
# them with empty entries, which mean the current folder.
set(module_folder ${CMAKE_INSTALL_LIBDIR}/paged)
file(RELATIVE_PATH program_to_module ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/paged)
set_target_properties(paged PROPERTIES INSTALL_RPATH "$ORIGIN/${program_to_module}" BUILD_WITH_INSTALL_RPATH ON)
set_target_properties(paged_attention PROPERTIES INSTALL_RPATH "$ORIGIN/paged;$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS paged COMPONENT program)

# NVIDIA's libraries are looked for beside the module, and then where the build found them.
if(TARGET paged_cuda)
    get_filename_component(cudnn_folder ${CUDNN_LIBRARY} DIRECTORY)
    set_target_properties(paged_cuda PROPERTIES INSTALL_RPATH "$ORIGIN;${cudnn_folder};${CUDAToolkit_LIBRARY_DIR}"
                                                BUILD_WITH_INSTALL_RPATH ON)
    install(TARGETS paged_cuda LIBRARY DESTINATION ${module_folder} COMPONENT cuda)
endif()

# The libraries, as paged::client and so on.
set(libraries paged_client paged_attention paged_attention_static)
set_target_properties(paged_client PROPERTIES EXPORT_NAME client PUBLIC_HEADER client/paged_client.h)
set_target_properties(paged_attention PROPERTIES PUBLIC_HEADER attention/paged_attention.h) # seen from this folder
target_link_options(paged_attention_static INTERFACE
                    "$<INSTALL_INTERFACE:LINKER:-rpath,$<INSTALL_PREFIX>/${module_folder}>")
install(TARGETS ${libraries} EXPORT paged
        LIBRARY COMPONENT libraries ARCHIVE COMPONENT libraries PUBLIC_HEADER COMPONENT libraries
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY proto/paged DESTINATION ${CMAKE_INSTALL_DATADIR}/paged/proto COMPONENT libraries
        FILES_MATCHING PATTERN *.proto)

set(staged ${PROJECT_BINARY_DIR}/package)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/paged)
install(EXPORT paged NAMESPACE paged:: FILE paged-targets.cmake DESTINATION ${package_folder} COMPONENT libraries)
write_basic_package_version_file(${staged}/paged-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/package/paged-config.cmake ${staged}/paged-config-version.cmake DESTINATION ${package_folder}
        COMPONENT libraries)

file(RELATIVE_PATH pc_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
string(REGEX REPLACE "/$" "" pc_to_prefix ${pc_to_prefix})
foreach(name client attention)
    configure_file(cmake/package/paged-${name}.pc.in ${staged}/paged-${name}.pc @ONLY)
    install(FILES ${staged}/paged-${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT libraries)
endforeach()

# pd_install_output(FILE DESTINATION ARGUMENT...): installs what `paged ARGUMENT...` prints.
function(pd_install_output file destination)
    add_custom_command(OUTPUT ${staged}/${file} COMMAND paged ${ARGN} > ${staged}/${file} DEPENDS paged VERBATIM)
    target_sources(installable PRIVATE ${staged}/${file})
    install(FILES ${staged}/${file} DESTINATION ${destination} COMPONENT extras)
endfunction()

# All that is installed, without the tests and benchmarks.
add_custom_target(installable ALL)
add_dependencies(installable paged ${libraries})
if(TARGET paged_cuda)
    add_dependencies(installable paged_cuda)
endif()

pd_install_output(paged.1 ${CMAKE_INSTALL_MANDIR}/man1 manual)
pd_install_output(paged ${CMAKE_INSTALL_DATADIR}/bash-completion/completions completion bash)
pd_install_output(_paged ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions completion zsh)
pd_install_output(paged.fish ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d completion fish)
install(FILES deploy/systemd/paged.service DESTINATION lib/systemd/system COMPONENT extras)
install(FILES README.md TYPE DOC COMPONENT extras)
install(DIRECTORY docs deploy examples TYPE DOC COMPONENT extras)
