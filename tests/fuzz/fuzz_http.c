/* All that a client sends on one connection: HTTP/1.1, its upgrade, or HTTP/2 with gRPC's headers and framing. */
#include "tests/fuzz/fuzz.h"
#include "tests/server/wire.h"

void fuzz_one(pd_str input) { wire_raw(fuzz_server(), fuzz_next_bytes(&input)); }
