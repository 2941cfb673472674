/* What the CPU promises beyond other devices. */
#include "device/cpu/cpu.h"
#include "tests/device/reference.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

static void open_cpu(uint32_t n_threads) {
    rig_open_with_threads(n_threads);
    if (!rig_is_gpu()) return;
    rig_close();
    check_skip("these tests are for the CPU");
}

enum { ROWS = 300, INPUTS = 701, OUTPUTS = 150 };

static const float *multiply_in_batches(uint32_t n_threads, uint32_t batch_rows) {
    open_cpu(n_threads);
    ref_matrix *m = ref_matrix_load(&(ref_matrix_spec){INPUTS, {OUTPUTS, OUTPUTS}, PD_BF16, .gated = true});
    ref_norm norm = ref_norm_new(PD_NORM_RMS, false, INPUTS);
    rig_reserve((pd_device_limits){ROWS, INPUTS, 2 * OUTPUTS, 1, 8});
    float *in = rig_random((size_t)ROWS * INPUTS, 0, 1, PD_F32), *out = check_alloc(ROWS, sizeof(float[OUTPUTS]));
    for (size_t row = 0; row < ROWS; row += batch_rows)
        rig->ops->linear(rig, &(pd_linear_op){out + row * OUTPUTS, in + row * INPUTS, m->on_device, norm.on_device,
                                              PD_ACT_SILU, PD_OUT_STORE, batch_rows});
    double want[OUTPUTS];
    ref_linear(m, &norm, PD_ACT_SILU, ref_widen(in, INPUTS), 1, want, NULL);
    rig_expect("out", out, want, 1, OUTPUTS, 1e-5);
    rig_close();
    return out;
}

TEST(a_product_depends_on_neither_threads_nor_batch) {
    static const uint32_t runs[][2] = {{2, ROWS}, {5, ROWS}, {3, 1}, {1, 5}, {2, 20}};
    const float *want = multiply_in_batches(1, ROWS);
    for (size_t i = 0; i < PD_COUNT(runs); i++)
        CHECK_CLOSE(multiply_in_batches(runs[i][0], runs[i][1]), want, (size_t)ROWS * OUTPUTS, 0);
}

TEST(activations_hold_far_from_zero) {
    static const float inputs[] = {-1e10F, -200, -88.5F, -30, -5, -1e-20F, 0, 1e-3F, 5, 30, 88.5F, 200, 1e10F};
    enum { N = PD_COUNT(inputs) };
    open_cpu(1);
    ref_matrix one = {.source = {{{&(float){1}, -1, .type = PD_F32, .n_outputs = 1}}, 1, 1}, .n_outputs = 1};
    CHECK_OK(rig->ops->load_matrix(rig, &one.source, &one.on_device, &check_error));
    rig_reserve((pd_device_limits){N, 1, 1, 1, 8});
    for (pd_activation activation = PD_ACT_NONE; activation <= PD_ACT_RELU; activation++) {
        float got[N];
        double want[N];
        rig_case("activation %d", activation);
        rig->ops->linear(rig, &(pd_linear_op){got, inputs, one.on_device, .activation = activation, .n_rows = N});
        ref_linear(&one, &(ref_norm){0}, activation, ref_widen(inputs, N), N, want, NULL);
        rig_expect("out", got, want, N, 1, 1e-6);
        rig->ops->linear(rig,
                         &(pd_linear_op){got, &(float){NAN}, one.on_device, .activation = activation, .n_rows = 1});
        CHECK(isnan(got[0]));
    }
    rig_close();
}

TEST(a_file_that_ends_early_is_an_error) {
    open_cpu(2);
    ref_matrix *m = ref_matrix_load(&(ref_matrix_spec){512, {256}, PD_BF16, .origin = FROM_FILE});
    CHECK_EQ(ftruncate(m->source.parts[0].fd, 200000), 0);
    CHECK_EQ(rig->ops->load_matrix(rig, &m->source, &m->on_device, &check_error), PD_IO);
    CHECK_CONTAINS(check_error.message, "ends early");
    ref_matrix_close_files(m);
    rig_close();
}

TEST(the_environment_caps_the_instruction_set) {
    CHECK_EQ(setenv("PAGED_CPU_ISA", "portable", 1), 0);
    open_cpu(1);
    CHECK_EQ(pd_cpu_get_isa(rig), PD_ISA_PORTABLE);
    CHECK_STR(rig->description, "CPU, 1 thread, portable kernels");
    rig_close();

    pd_device *device;
    CHECK_EQ(setenv("PAGED_CPU_ISA", "avx3", 1), 0);
    CHECK_EQ(pd_cpu_open(&(pd_device_config){0}, &device, &check_error), PD_INVALID);
    CHECK_CONTAINS(check_error.message, "avx3");
    CHECK_EQ(unsetenv("PAGED_CPU_ISA"), 0);
}
