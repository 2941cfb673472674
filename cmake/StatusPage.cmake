# The status page: its style and script go into its HTML, and that into the server.
set(page_folder ${PROJECT_SOURCE_DIR}/server/status)
set(page ${PROJECT_BINARY_DIR}/generated/status_page)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_folder}/page.css ${page_folder}/page.js)
file(READ ${page_folder}/page.css PAGE_STYLE)
file(READ ${page_folder}/page.js PAGE_SCRIPT)
configure_file(${page_folder}/page.html ${page}.html @ONLY)

add_custom_command(
    OUTPUT ${page}.c
    COMMAND ${CMAKE_COMMAND} -DINPUT=${page}.html -DOUTPUT=${page}.c -DHEADER=server/status/page.h
            -DNAME=pd_status_page_html -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    DEPENDS ${page}.html ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    VERBATIM)
add_library(pd_status_page STATIC ${page}.c)
target_link_libraries(pd_server PUBLIC pd_status_page)
