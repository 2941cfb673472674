# In each folder below, test_NAME.c is a test program, NAME_driver.c is a program that a Python test or a benchmark
# runs, and the other C files are linked into both. A folder named after a layer links that layer and those it uses.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC pd_base)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

function(pd_add_test_folder folder)
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
    set(program_pattern "/test_[^/]*\\.c$|_driver\\.c$")
    set(helpers ${sources})
    list(FILTER helpers EXCLUDE REGEX ${program_pattern})
    list(FILTER sources INCLUDE REGEX ${program_pattern})
    set(libraries ${ARGN} test_support)
    if(helpers)
        add_library(${folder}_helpers STATIC ${helpers})
        target_link_libraries(${folder}_helpers PUBLIC ${libraries})
        set(libraries ${folder}_helpers)
    endif()
    foreach(source ${sources})
        get_filename_component(name ${source} NAME_WE)
        add_executable(${folder}_${name} ${source})
        target_link_libraries(${folder}_${name} PRIVATE ${libraries})
        if(name MATCHES "^test_")
            add_test(NAME ${folder}_${name} COMMAND ${folder}_${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
            set_tests_properties(${folder}_${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
        endif()
    endforeach()
endfunction()

foreach(layer base device kvcache attention model text engine proto server client cli)
    pd_add_test_folder(${layer} pd_${layer})
endforeach()

add_subdirectory(fuzz)

# Sends the calls that `source` wraps, with a line that begins with one of `macros`, to its wrappers.
function(pd_wrap_calls target scope source macros)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
    file(STRINGS ${source} wrapped REGEX "^(${macros})\\(")
    string(REGEX MATCHALL "(${macros})\\([A-Za-z_]+" wrapped "${wrapped}")
    list(TRANSFORM wrapped REPLACE "^[A-Z]+\\(" LINKER:--wrap=)
    target_link_options(${target} ${scope} ${wrapped})
endfunction()

pd_add_test_folder(faults pd_cli server_helpers)
pd_wrap_calls(faults_helpers INTERFACE faults/inject.c WRAP)
target_link_options(faults_helpers INTERFACE LINKER:--undefined=fault_next)
if(TARGET paged_cuda)
    add_subdirectory(faults/cuda)
endif()
target_link_libraries(engine_test_engine PRIVATE faults_helpers)
target_link_libraries(attention_test_sdpa_cache PRIVATE faults_helpers)
target_link_libraries(attention_test_cpu_sdpa PRIVATE faults_helpers)

# The device and attention suites run again on the narrower instruction sets and on a GPU, where there is one.
target_link_libraries(attention_helpers PUBLIC device_helpers)

function(pd_add_test_variant test variant)
    add_test(NAME ${test}_${variant} COMMAND ${test} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(${test}_${variant} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300 ENVIRONMENT "${ARGN}")
endfunction()

foreach(test device_test_experts device_test_linear device_test_rows device_test_store_kv device_test_sample
        attention_test_attention)
    pd_add_test_variant(${test} portable PAGED_CPU_ISA=portable)
    pd_add_test_variant(${test} avx2 PAGED_CPU_ISA=avx2)
    pd_add_test_variant(${test} cuda PD_TEST_DEVICE=cuda)
endforeach()
pd_add_test_variant(attention_test_cpu_sdpa portable PAGED_CPU_ISA=portable)
pd_add_test_variant(attention_test_cpu_sdpa avx2 PAGED_CPU_ISA=avx2)
pd_add_test_variant(device_test_chain cuda PD_TEST_DEVICE=cuda)
pd_add_test_variant(attention_test_batcher cuda PD_TEST_DEVICE=cuda)
pd_add_test_variant(device_test_memory cuda PD_TEST_DEVICE=cuda)
pd_add_test_variant(attention_test_attention cudnn PD_TEST_DEVICE=cuda PD_TEST_ATTENTION=cudnn)

add_test(NAME pytest COMMAND ${PROJECT_SOURCE_DIR}/dev pytest)
set_tests_properties(pytest PROPERTIES ENVIRONMENT PAGED_BUILD_DIR=${PROJECT_BINARY_DIR} LABELS python TIMEOUT 3600)
