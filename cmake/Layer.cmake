# pd_add_layer(NAME LIBRARIES...): the static library pd_NAME, from every C file below the current folder but main.c
# and what belongs to the CUDA module. A file named *_avx2.c or *_avx512.c is compiled for that instruction set, so its
# functions may be called only after a run-time check.
function(pd_add_layer name)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c)
    list(FILTER sources EXCLUDE REGEX "^(cuda|cudnn)/|^main\\.c$")
    foreach(source ${sources})
        if(source MATCHES "_avx(2|512)\\.c$" AND NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
            list(REMOVE_ITEM sources ${source})
        elseif(source MATCHES "_avx2\\.c$")
            set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
        elseif(source MATCHES "_avx512\\.c$")
            set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS
                                        "-mavx512f;-mavx512bw;-mavx512vl;-mavx512dq;-mfma;-mf16c")
        endif()
        if(source MATCHES "_(portable|avx2|avx512)\\.c$" AND PAGED_SANITIZE)
            set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS -O2)
        endif()
        # In unrolled kernels, these checks multiply the time to compile and to run. Every access is still checked for
        # bounds.
        if(source MATCHES "_(portable|avx2|avx512)\\.c$" AND PAGED_SANITIZE MATCHES "address")
            set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize-address-use-after-scope
                                                          -fno-sanitize=null,alignment,pointer-overflow,object-size)
        endif()
    endforeach()
    add_library(pd_${name} STATIC ${sources})
    target_link_libraries(pd_${name} PUBLIC ${ARGN})
endfunction()
