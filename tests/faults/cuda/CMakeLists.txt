# A program loads the module from beside itself, so the one whose calls can fail has a folder of its own, with a second
# copy of the start-up sweeps.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/failing-gpu)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

add_library(failing_cuda MODULE failing_calls.c $<TARGET_OBJECTS:paged_cuda>)
set_target_properties(failing_cuda PROPERTIES PREFIX "" OUTPUT_NAME paged-cuda LINKER_LANGUAGE CUDA)
target_link_libraries(failing_cuda PRIVATE $<TARGET_PROPERTY:paged_cuda,LINK_LIBRARIES>)
pd_wrap_calls(failing_cuda PRIVATE failing_calls.c "TAKES|FREES|WORKS|BLAS")

add_executable(faults_test_gpu ../test_start_up.c)
target_compile_definitions(faults_test_gpu PRIVATE WITH_FAILING_GPU)
set_target_properties(faults_test_gpu PROPERTIES ENABLE_EXPORTS ON)
target_link_libraries(faults_test_gpu PRIVATE faults_helpers)
add_dependencies(faults_test_gpu failing_cuda)
add_test(NAME faults_test_gpu COMMAND faults_test_gpu WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(faults_test_gpu PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)
