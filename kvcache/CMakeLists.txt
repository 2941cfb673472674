pd_add_layer(kvcache pd_base dep::sodium)

find_path(XXHASH_INCLUDE xxhash.h)
if(NOT XXHASH_INCLUDE)
    message(FATAL_ERROR "xxhash.h is missing: install libxxhash-dev, or run ./dev build")
endif()
target_include_directories(pd_kvcache SYSTEM PRIVATE ${XXHASH_INCLUDE})
