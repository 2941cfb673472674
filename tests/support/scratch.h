#ifndef PD_TESTS_SCRATCH_H
#define PD_TESTS_SCRATCH_H

/* A new empty folder, which is removed with all that it holds when the program exits. */
const char *check_scratch_dir(void);

#endif
