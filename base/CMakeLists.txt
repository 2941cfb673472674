pd_add_layer(base Threads::Threads m dep::jansson)
# The CUDA module links its own copy.
set_target_properties(pd_base PROPERTIES POSITION_INDEPENDENT_CODE ON)

find_path(XXHASH_INCLUDE xxhash.h)
if(NOT XXHASH_INCLUDE)
    message(FATAL_ERROR "xxhash.h is missing: install libxxhash-dev, or run ./dev build")
endif()
target_include_directories(pd_base SYSTEM PRIVATE ${XXHASH_INCLUDE})

# At -O2, GCC makes no vectors of loops whose length it does not know.
set_source_files_properties(dtype.c PROPERTIES COMPILE_OPTIONS -O3)
