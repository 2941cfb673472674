"""The daemon's host memory outside the CUDA libraries.

The libraries' share is what is resident in the daemon's mappings of their files and of the driver's devices, and the
heap that a bare process gains by loading the same libraries, making a context and running one
product, for which cuBLASLt unpacks its kernels. What they go on to allocate for graphs and plans counts as the
daemon's, so the figure errs on the high side.
"""

import ctypes
import json
import re
import sys
from pathlib import Path

from bench.h100 import ROOT
from bench.h100.lab import Lab, Result

NVIDIA = re.compile(r"/dev/nvidia|/lib(cuda|cudnn|cublas|nvrtc|nvJitLink|nvidia)[^/]*$")


def status_mb(pid: int | str, key: str) -> float | None:
    found = re.search(rf"{key}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else None


def resident_mb_by_mapping(pid: int | str) -> dict[str, float]:
    sizes: dict[str, float] = {}
    name = ""
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        fields = line.split(maxsplit=5)
        if not fields[0].endswith(":"):
            name = fields[5] if len(fields) > 5 else "[anonymous]"
        elif fields[0] == "Rss:":
            sizes[name] = sizes.get(name, 0) + int(fields[1]) * 1024 / 1e6
    return sizes


def unmapped_mb() -> float:
    return sum(mb for name, mb in resident_mb_by_mapping("self").items() if not NVIDIA.search(name))


def run_one_product(driver: ctypes.CDLL, blas: ctypes.CDLL, handle: ctypes.c_void_p) -> list[int]:
    """Square, in bfloat16. Returns the calls' codes."""
    size, float32, bfloat16, compute_32f = 4096, 0, 14, 68
    memory, how, layout = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    codes = [
        driver.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(4 * size * size)),
        blas.cublasLtMatmulDescCreate(ctypes.byref(how), compute_32f, float32),
        blas.cublasLtMatrixLayoutCreate(ctypes.byref(layout), bfloat16, *[ctypes.c_uint64(size)] * 3),
    ]
    factor, out = (memory, layout), (ctypes.c_void_p((memory.value or 0) + 2 * size * size), layout)
    one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
    no_choices = (None, None, ctypes.c_size_t(0), None)
    return [*codes, blas.cublasLtMatmul(handle, how, one, *factor, *factor, zero, *out, *out, *no_choices)]


def print_library_heap(paths: list[str]) -> None:
    """Runs in a process of its own."""
    before = unmapped_mb()
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    codes = [driver.cuInit(0), driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)]
    codes.append(driver.cuCtxSetCurrent(context))
    for path in paths:
        try:
            library = ctypes.CDLL(path)
        except OSError:  # one that only its parent can load; its heap then counts as the daemon's
            continue
        handle = ctypes.c_void_p()
        if "libcublasLt.so" in path:
            codes += [library.cublasLtCreate(ctypes.byref(handle)), *run_one_product(driver, library, handle)]
    if any(codes):
        sys.exit(f"a CUDA call failed: {codes}")
    print(json.dumps({"mb": unmapped_mb() - before}))


def memory(lab: Lab) -> Result:
    daemon = lab.shared_daemon()
    pid = daemon.process.pid
    resident = [status_mb(pid, "VmRSS") or 0.0]
    run = lab.bench(daemon, *lab.sizes.crowd.flags(), meanwhile=lambda: resident.append(status_mb(pid, "VmRSS") or 0.0))
    mappings = resident_mb_by_mapping(pid)
    mapped = sum(mb for name, mb in mappings.items() if NVIDIA.search(name))
    libraries = [name for name in mappings if NVIDIA.search(name) and not name.startswith("/dev/")]
    probe = f"import sys; sys.path.append({str(ROOT)!r}); import {__name__} as m; m.print_library_heap(sys.argv[1:])"
    heap = lab.json_lines(sys.executable, "-c", probe, *libraries, beside_daemon=True)[0]["mb"] if libraries else 0
    return {
        "mb": max(resident) - mapped - heap,
        "peak_resident_mb": max(resident),
        "resident_before_mb": resident[0],
        "lifetime_peak_mb": status_mb(pid, "VmHWM"),
        "library_mappings_mb": mapped,
        "library_heap_mb": heap,
        "streams": run["max_concurrent_requests"],
        "large_mappings_mb": {Path(name).name: mb for name, mb in mappings.items() if mb >= 5},
    }
