"""The attention library beside PyTorch: flash attention on the CPU, cuDNN's SDPA on a GPU. Fails if a target is missed.

    PYTHONPATH=tests python -m bench.sdpa [--device cuda] [--json sdpa.json]

Both sides take the same tensors and threads, and their results must agree. They run in turns. A time on the CPU is the
least of the rounds, and with one thread it is CPU time, which a busy machine disturbs least. On a GPU it is their
median, and a round is many calls between two events. Our forward pass also gives the statistics, as PyTorch's does for
training. The times of plans come from bench_plans.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from ctypes import c_void_p
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.arguments import new_parser
from support import sdpa

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
TOLERANCES = {"f32": 1e-5, "bf16": 2e-2, "f16": 4e-3}
# Batch, query heads, KV heads, length and head size.
SHAPES = {
    "cpu": ["8,8,8,128,64", "1,8,8,1024,64", "1,8,2,1024,128"],
    "cuda": ["16,16,16,1024,64", "4,32,8,4096,128"],
}
TYPES = {"cpu": ["f32", "bf16", "f16"], "cuda": ["bf16"]}
MAX_RATIO = {"cpu": 1.0, "cuda": 1.03}
PLAN_LIMITS = {"hit_us": 1, "forward_load_ms": 5, "backward_load_ms": 5}
CALLS_PER_GPU_ROUND = 10
PAUSE_SECONDS = 0.02  # a rest for a GPU at its power limit
MAX_PAUSES = 25


class Case(NamedTuple):
    shape: str
    type: str
    causal: bool


def rest() -> None:
    """Until no thread spins. Those of LLVM's OpenMP do for 200 ms, and would take cores from the other side's turn."""
    for _ in range(MAX_PAUSES):
        before = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - before < PAUSE_SECONDS / 10:
            return


def seconds_of(call: Callable[[], Any], device: str) -> float:
    rest()
    if device == "cpu":
        clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
        start = clock()
        call()
        return clock() - start
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # so that the first event waits behind work, as the later calls do
    first.record()
    for _ in range(CALLS_PER_GPU_ROUND):
        call()
    last.record()
    last.synchronize()
    return float(first.elapsed_time(last)) / 1000 / CALLS_PER_GPU_ROUND


def check_agreement(ours: dict[str, Any], theirs: dict[str, Any], case: Case) -> None:
    for name, want in theirs.items():
        error = float((ours[name].float() - want.float()).norm() / want.float().norm())
        if not error <= TOLERANCES[case.type]:
            raise SystemExit(f"{case}: {name} differs from PyTorch's by {error:.3g}")


def measure(library: sdpa.Library, context: c_void_p, case: Case, options: Any) -> Iterator[dict[str, Any]]:
    batch, q_heads, kv_heads, length, dim = map(int, case.shape.split(","))
    device = options.device
    tensors = {
        name: torch.randn(batch, heads, length, dim, dtype=DTYPES[case.type], device=device)
        for name, heads in (("q", q_heads), ("k", kv_heads), ("v", kv_heads), ("d_o", q_heads))
    }
    leaves = [tensors[name].requires_grad_() for name in "qkv"]
    tensors |= {name: torch.empty_like(tensors[name[-1].replace("o", "q")]) for name in ("o", "d_q", "d_k", "d_v")}
    tensors["stats"] = torch.empty(batch, q_heads, length, device=device)
    args = sdpa.Args(**{name: tensor.data_ptr() for name, tensor in tensors.items()})
    desc = sdpa.Desc(type=sdpa.TYPES[case.type], batch=batch, q_heads=q_heads, kv_heads=kv_heads, q_len=length)
    desc.qk_dim, desc.causal, desc.stats = dim, case.causal, True

    def forward() -> dict[str, Any]:
        attend = torch.nn.functional.scaled_dot_product_attention
        return {"o": attend(*leaves, is_causal=case.causal, enable_gqa=q_heads != kv_heads)}

    out = forward()["o"]

    def backward() -> dict[str, Any]:
        gradients = torch.autograd.grad(out, leaves, tensors["d_o"], retain_graph=True)
        return dict(zip(("d_q", "d_k", "d_v"), gradients, strict=True))

    for desc.pass_, theirs in enumerate((forward, backward)):
        with library.cached_plan(context, desc, sdpa.Backend.AUTO) as plan:
            room = torch.empty(library.workspace_bytes(plan) + 256, dtype=torch.uint8, device=device)
            ours = partial(library.execute, plan, args, room.data_ptr() + -room.data_ptr() % 256, None)
            ours()
            check_agreement(tensors, {name: x.detach() for name, x in theirs().items()}, case)
            rounds = [(seconds_of(ours, device), seconds_of(theirs, device)) for _ in range(options.rounds)]
            engine = next(e.name.decode() for e in library.engines(plan) if e.selected)
        summary = min if device == "cpu" else statistics.median
        our_ms, their_ms = (1000 * summary([seconds[side] for seconds in rounds]) for side in range(2))
        yield case._asdict() | {"pass": theirs.__name__, "engine": engine, "ms": our_ms, "pytorch_ms": their_ms}


def compare(options: Any) -> Iterator[dict[str, Any]]:
    library, device = sdpa.Library(options.build_dir), options.device
    peer = SDPBackend.FLASH_ATTENTION if device == "cpu" else SDPBackend.CUDNN_ATTENTION
    cases = itertools.product(options.shapes or SHAPES[device], options.types or TYPES[device], (False, True))
    with library.open(device, threads=options.threads) as context, sdpa_kernel(peer):
        threads = f", {options.threads} threads" if device == "cpu" else ""
        print(f"{library.context_identity(context).decode()}{threads}; PyTorch {torch.__version__}")
        for case in cases:
            yield from measure(library, context, Case(*case), options)


def parse_options() -> Any:
    parser = new_parser(__doc__)
    parser.add_argument("--device", choices=sdpa.DEVICES, default="cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="of the CPU, for each side")
    parser.add_argument("--shapes", nargs="+", metavar="BATCH,Q_HEADS,KV_HEADS,LENGTH,DIM")
    parser.add_argument("--types", nargs="+", choices=DTYPES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="where to write the results")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    rows, misses = [], 0
    for row in compare(options):
        ratio = row["ms"] / row["pytorch_ms"]
        missed = not ratio <= MAX_RATIO[options.device]
        print(
            f"{row['shape']:18} {row['type']:4} {'causal' if row['causal'] else 'full':6} {row['pass']:8}",
            f"{row['ms']:9.3f} ms, PyTorch {row['pytorch_ms']:9.3f}: {ratio:.3f} {row['engine']}" + " MISSED" * missed,
            flush=True,
        )
        rows.append(row)
        misses += missed
    plans = json.loads(subprocess.check_output([options.build_dir / "bench/bench_plans", options.device]))
    for name, value in plans.items():
        missed = name in PLAN_LIMITS and not value < PLAN_LIMITS[name]
        print(f"{name:24} {value:9.3f}" + " MISSED" * missed)
        misses += missed
    if options.json:
        options.json.write_text(json.dumps({"version": 1, "passes": rows, "plans": plans}, indent=1))
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
