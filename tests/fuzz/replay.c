/* Runs a fuzz target on the files that are named, where there is no libFuzzer. */
#include "base/file.h"
#include "tests/fuzz/fuzz.h"

#include <stdio.h>

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        pd_buf input = {0};
        fprintf(stderr, "%s\n", argv[i]);
        PD_ASSERT(pd_file_read(argv[i], SIZE_MAX, &input, NULL) == PD_OK);
        LLVMFuzzerTestOneInput((const uint8_t *)pd_buf_str(&input).data, input.size);
        pd_buf_free(&input);
    }
    return argc < 2;
}
