# find_package(paged) gives paged::client, paged::attention and paged::attention_static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/paged-targets.cmake")
