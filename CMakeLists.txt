cmake_minimum_required(VERSION 3.22)
project(paged VERSION 0.1.0 LANGUAGES C)

set(PAGED_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO (when the toolkit is installed)")
set(PAGED_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize= takes them")
option(PAGED_FUZZ "Link the programs of tests/fuzz with libFuzzer, which needs Clang" OFF)
option(PAGED_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(GNUInstallDirs)
include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Layer.cmake)

# Lowest first. A layer may include only those before it.
foreach(layer base device kvcache attention model text engine proto server client cli)
    add_subdirectory(${layer})
endforeach()

include(cmake/StatusPage.cmake)
include(cmake/Cuda.cmake)
include(cmake/Install.cmake)
include(cmake/Packages.cmake)

include(CTest)
if(BUILD_TESTING)
    add_subdirectory(tests)
    add_subdirectory(bench)
    include(cmake/Examples.cmake)
endif()
