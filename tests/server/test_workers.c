#include "server/generation/workers.h"
#include "tests/support/check.h"

enum { HUGE_BYTES = 100 << 20 };

typedef struct {
    pd_job job;
    uv_sem_t *gate; /* if not NULL, the job waits there */
    bool ran;
    int n_done;
} probe;

static void run(void *context) {
    probe *self = context;
    if (self->gate) uv_sem_wait(self->gate);
    self->ran = true;
}

static void done(void *context) { ((probe *)context)->n_done++; }

static probe *submit(pd_workers *workers, size_t size_bytes, uv_sem_t *gate) {
    probe *self = check_alloc(1, sizeof *self);
    *self = (probe){.job = {.run = run, .done = done, .context = self, .size_bytes = size_bytes}, .gate = gate};
    pd_workers_submit(workers, &self->job);
    return self;
}

typedef struct {
    uv_loop_t loop;
    uv_sem_t gate;
    pd_workers *workers;
} rig;

static rig *open_rig(void) {
    rig *self = check_alloc(1, sizeof *self);
    CHECK_EQ(uv_loop_init(&self->loop), 0);
    CHECK_EQ(uv_sem_init(&self->gate, 0), 0);
    CHECK_OK(pd_workers_new(&self->loop, &self->workers, &check_error));
    return self;
}

static void await(rig *self, const probe *job) {
    while (!job->n_done) uv_run(&self->loop, UV_RUN_ONCE);
}

static void close_rig(rig *self) {
    pd_workers_close(self->workers);
    uv_run(&self->loop, UV_RUN_DEFAULT);
    CHECK_EQ(uv_loop_close(&self->loop), 0);
    uv_sem_destroy(&self->gate);
}

TEST(smaller_jobs_pass_any_number_of_larger_ones) {
    enum { N_STUCK = 16 };
    rig *self = open_rig();
    probe *stuck[N_STUCK];
    for (int i = 0; i < N_STUCK / 2; i++) stuck[i] = submit(self->workers, PD_JOB_MEDIUM_BYTES + 1, &self->gate);
    await(self, submit(self->workers, PD_JOB_MEDIUM_BYTES, NULL));
    for (int i = N_STUCK / 2; i < N_STUCK; i++) stuck[i] = submit(self->workers, PD_JOB_SMALL_BYTES + 1, &self->gate);
    await(self, submit(self->workers, PD_JOB_SMALL_BYTES, NULL));

    for (int i = 0; i < N_STUCK; i++) CHECK_EQ(stuck[i]->n_done, 0);
    for (int i = 0; i < N_STUCK; i++) uv_sem_post(&self->gate);
    for (int i = 0; i < N_STUCK; i++) await(self, stuck[i]);
    close_rig(self);
    for (int i = 0; i < N_STUCK; i++) CHECK(stuck[i]->ran && stuck[i]->n_done == 1);
}

TEST(jobs_of_any_size_pass_those_that_compile) {
    enum { N_STUCK = 8 };
    rig *self = open_rig();
    probe *stuck = check_alloc(N_STUCK, sizeof *stuck);
    for (probe *one = stuck; one < stuck + N_STUCK; one++) {
        CHECK_EQ(pd_workers_admit_compiling(self->workers, NULL), one - stuck < 3 ? PD_OK : PD_BUSY);
        *one = (probe){.job = {.run = run, .done = done, .context = one, .size_bytes = HUGE_BYTES, .compiles = true},
                       .gate = &self->gate};
        pd_workers_submit(self->workers, &one->job);
    }
    await(self, submit(self->workers, 1, NULL));
    await(self, submit(self->workers, HUGE_BYTES, NULL));
    for (int i = 0; i < N_STUCK; i++) uv_sem_post(&self->gate);
    for (int i = 0; i < N_STUCK; i++) await(self, &stuck[i]);
    CHECK_OK(pd_workers_admit_compiling(self->workers, &check_error));
    close_rig(self);
}

TEST(a_cancelled_job_is_skipped_but_done_even_at_closing) {
    rig *self = open_rig();
    probe *first = submit(self->workers, HUGE_BYTES, &self->gate), *second = submit(self->workers, HUGE_BYTES, NULL);
    atomic_store(&second->job.cancelled, true);
    uv_sem_post(&self->gate);
    close_rig(self);
    CHECK(first->ran && first->n_done == 1);
    CHECK(!second->ran && second->n_done == 1);
}

TEST(a_full_lane_refuses_only_its_own_size_and_recovers) {
    rig *self = open_rig();
    probe *last = NULL;
    for (int i = 0; i < 3; i++) {
        CHECK_OK(pd_workers_admit(self->workers, HUGE_BYTES, &check_error));
        last = submit(self->workers, HUGE_BYTES, NULL);
    }
    CHECK_EQ(pd_workers_admit(self->workers, HUGE_BYTES, NULL), PD_BUSY);
    CHECK_OK(pd_workers_admit(self->workers, PD_JOB_MEDIUM_BYTES, &check_error));
    await(self, last);
    CHECK_OK(pd_workers_admit(self->workers, HUGE_BYTES, &check_error));
    close_rig(self);
}
