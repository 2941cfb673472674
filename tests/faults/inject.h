/* Makes one chosen call of the C library fail. The linker's --wrap sends those calls here, also from the libraries that
 * are linked statically, so the product needs no hook.
 *
 *   for (fault_sweep sweep = {FAULT_MEMORY}; fault_next(&sweep);) { ...work that is checked...; }
 *
 * Round N fails the Nth call, and the sweep ends after a round that made fewer calls. Every round must give back the
 * descriptors and mappings that it took; LeakSanitizer looks after the heap. */
#ifndef PD_TESTS_FAULTS_INJECT_H
#define PD_TESTS_FAULTS_INJECT_H

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    FAULT_MEMORY, /* malloc and its kin, mmap and new threads */
    FAULT_FAMINE, /* the same, and all such calls for a moment afterwards */
    FAULT_DISK,   /* calls on files and folders */
    FAULT_GPU,    /* calls of CUDA and cuBLASLt, in the module that cuda/failing_calls.c makes */
} fault_kind;

typedef struct {
    fault_kind kind;
    const char *name;
    /* Unless $PAGED_TEST_FULL is set, only one call in this many is tried. */
    uint32_t stride;
    uint64_t call;
    int n_descriptors, n_mappings;
} fault_sweep;

bool fault_next(fault_sweep *sweep);
/* Whether this round's failure has happened yet. */
bool fault_fired(void);
/* Other threads' calls always count. Those of the thread that sweeps count only while this is on. */
void fault_expose(bool exposed);

/* For the CUDA module. What it takes counts as a mapping, so every round must give that back too. */
__attribute__((visibility("default"))) bool fault_gpu_fails(void);
__attribute__((visibility("default"))) void fault_gpu_holds(int more);

#endif
