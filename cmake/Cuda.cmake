# The CUDA module: every file under a cuda/ or cudnn/ folder, as one library that the program loads from beside itself.
if(NOT PAGED_CUDA)
    return()
endif()

# CMake looks for nvcc only on PATH, and a toolkit that is not there must not give a CPU build silently.
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
    if(NOT PAGED_CUDA STREQUAL "AUTO")
        message(FATAL_ERROR "PAGED_CUDA is on, but nvcc is not on PATH, in CUDA_HOME or in /usr/local/cuda")
    endif()
    message(STATUS "No CUDA toolkit (nvcc is not on PATH, in CUDA_HOME or in /usr/local/cuda): building for the CPU only")
    return()
endif()

set(CMAKE_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "Hopper's own code, and portable code for other GPUs")
set(CMAKE_CUDA_STANDARD 17)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV CUDNN_ROOT PATH_SUFFIXES include)
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR} ENV CUDNN_ROOT PATH_SUFFIXES lib lib64)
if(CUDAToolkit_VERSION VERSION_LESS 12.8 OR NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY)
    set(lack "The CUDA module needs CUDA 12.8 or later (found ${CUDAToolkit_VERSION}) and cuDNN 9 (${CUDNN_LIBRARY})")
    if(NOT PAGED_CUDA STREQUAL "AUTO")
        message(FATAL_ERROR ${lack})
    endif()
    message(WARNING "${lack}: building for the CPU only")
    return()
endif()

file(GLOB sources CONFIGURE_DEPENDS device/cuda/*.c device/cuda/*.cu attention/cuda/*.c attention/cuda/*.cu
     attention/cudnn/*.c)
add_library(paged_cuda MODULE ${sources})
set_target_properties(paged_cuda PROPERTIES PREFIX "" OUTPUT_NAME paged-cuda CUDA_VISIBILITY_PRESET hidden)
target_include_directories(paged_cuda SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
target_link_libraries(paged_cuda PRIVATE pd_attention CUDA::cudart_static CUDA::cublasLt ${CUDNN_LIBRARY})
# It must neither export its copy of the attention library, nor bind to the one that loaded it.
target_link_options(paged_cuda PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
if(PAGED_WERROR)
    target_compile_options(paged_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()

# Test and benchmark programs look beside themselves too.
foreach(folder tests bench)
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
    file(CREATE_LINK ../bin/paged-cuda.so ${PROJECT_BINARY_DIR}/${folder}/paged-cuda.so SYMBOLIC)
endforeach()
