# Benchmarks of single layers. The Python files beside them measure the whole daemon.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
foreach(name attention experts linear step)
    add_executable(bench_${name} ${name}.c)
    target_link_libraries(bench_${name} PRIVATE pd_model)
endforeach()

add_executable(bench_plans plans.c)
target_link_libraries(bench_plans PRIVATE paged_attention)
set_target_properties(bench_plans PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
add_executable(bench_replay replay.c)
target_link_libraries(bench_replay PRIVATE pd_engine pd_model)
add_executable(bench_grammar grammar.c)
target_link_libraries(bench_grammar PRIVATE pd_text)
