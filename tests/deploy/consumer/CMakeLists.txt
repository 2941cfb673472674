# A user's project, which finds an installed paged through CMAKE_PREFIX_PATH.
cmake_minimum_required(VERSION 3.22)
project(consumer C)
find_package(paged 0.1 REQUIRED)

add_executable(with_shared main.c)
target_link_libraries(with_shared PRIVATE paged::client paged::attention)
add_executable(with_static main.c)
target_link_libraries(with_static PRIVATE paged::client paged::attention_static)
add_executable(example ../../../examples/attention.c)
target_link_libraries(example PRIVATE paged::attention)
