# Flags that every C file of the project shares.
include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(_GNU_SOURCE PD_VERSION="${PROJECT_VERSION}")

set(warnings -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wundef -Wvla)
if(PAGED_WERROR)
    list(APPEND warnings -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${warnings}>")

if(PAGED_SANITIZE)
    add_compile_options(
        "$<$<COMPILE_LANGUAGE:C>:-fsanitize=${PAGED_SANITIZE};-fno-sanitize-recover=all;-fno-omit-frame-pointer>")
    # This halves the time to compile, and reports keep their lines.
    add_compile_options("$<$<COMPILE_LANGUAGE:C>:-O1;-g1>")
    add_link_options(-fsanitize=${PAGED_SANITIZE})
endif()
if(PAGED_FUZZ)
    add_compile_options(-fsanitize=fuzzer-no-link)
endif()
