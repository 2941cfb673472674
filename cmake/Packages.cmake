# CPack's .deb and .tar.gz of the installed tree.
set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_FILE_NAME paged-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The paged project" CACHE STRING "The maintainer that the .deb names")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "language model server with a paged KV cache")
set(CPACK_PACKAGE_DESCRIPTION "Serves Hugging Face models over the OpenAI API and gRPC, on an NVIDIA GPU or
the CPU. Includes the client and attention libraries for C.")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)

# Listed by hand: dpkg-shlibdeps would miss what is loaded on demand, and would make a CPU's users install CUDA.
execute_process(COMMAND getconf GNU_LIBC_VERSION OUTPUT_VARIABLE libc)
string(REGEX MATCH "[0-9.]+" libc_version "${libc}")
set(CPACK_DEBIAN_PACKAGE_DEPENDS
    "libc6 (>= ${libc_version}), ca-certificates, libcurl4, libnghttp2-14, libssl3, libstdc++6, libuv1")
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_SOURCE_DIR}/cmake/package/prerm)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
