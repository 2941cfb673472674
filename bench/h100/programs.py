"""Rows that run another program and keep its JSON lines: our bare kernels and steps, the peers and the ceilings."""

import importlib.util
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from bench.h100.lab import LLAMA, QWEN, Lab, Result, Skipped, child


def existing(path: Path, option: str) -> Path:
    if not path.is_file():
        raise Skipped(f"{path} is missing; see {option}")
    return path


def ours(lab: Lab, name: str, *arguments: object) -> list[Result]:
    return lab.json_lines(existing(lab.settings.build_dir / "bench" / name, "--build-dir"), *arguments)


def peer(lab: Lab, script: str, module: str) -> list[object]:
    if importlib.util.find_spec(module) is None:
        raise Skipped(f"the Python package {module} is not installed")
    return [sys.executable, existing(lab.settings.peers / script, "--peers")]


def attention(lab: Lab) -> Result:
    return {"us": {line["shape"]: line["us"] for line in ours(lab, "bench_attention", "auto")}}


def attention_fp8(lab: Lab) -> Result:
    fp8 = {line["shape"]: line["us"] for line in ours(lab, "bench_attention", "auto", "fp8")}
    return {"us": fp8, "bf16_us": attention(lab)["us"]}


def bare_steps(lab: Lab) -> Result:
    """The same work as the serving rows with no server around it."""
    sizes = lab.sizes
    decodes = [
        f"{load.streams}:1:{load.input_len + load.output_len // 2}"
        for load in (sizes.one_stream, sizes.many_streams, sizes.sampling)
    ]
    shapes = {
        LLAMA: [*decodes, f"{decodes[-1]}:0.9", f"1:{sizes.prompt_tokens}:{sizes.prompt_tokens}"],
        QWEN: decodes[:1],
    }
    return {
        model: {line["shape"]: line["ms"] for line in ours(lab, "bench_step", lab.folder(model), *shapes[model])}
        for model in shapes
    }


def ceilings(lab: Lab) -> Result:
    command = [*peer(lab, "peers.py", "torch"), "ceilings"]
    lines = lab.json_lines(*command, until=lambda line: line.get("route") == "pinned to device")
    read = max(line["gb_s"] for line in lines if line["bench"] == "read")
    return {"read_gb_s": read, "to_device_gb_s": lines[-1]["gb_s"], "lines": lines}


def gemm(lab: Lab) -> Result:
    lines = lab.json_lines(*peer(lab, "peers.py", "torch"), "gemm", until=lambda line: line["tokens"] == 8192)
    return {"ms": {str(line["tokens"]): line["ms"] for line in lines}}


def torch_step(lab: Lab, model: str, last_batch: int) -> Result:
    command = [*peer(lab, "peers.py", "torch"), "step", "--model", model, "--autotune"]
    lines = lab.json_lines(*command, until=lambda line: line["batch"] > last_batch)
    wanted = [line for line in lines if line["batch"] <= last_batch]
    best = {str(line["batch"]): line["tokens_s"] for line in sorted(wanted, key=lambda line: line["tokens_s"])}
    return {"tokens_s": best, "lines": wanted}


def torch_large(lab: Lab) -> Result:
    return torch_step(lab, "llama-8b", 64)


def torch_small(lab: Lab) -> Result:
    return torch_step(lab, "qwen3-0.6b", 1)


def fastest_kernels(lines: list[Result]) -> Result:
    timed = sorted((line for line in lines if "us" in line), key=lambda line: -line["us"])
    if not timed:
        raise RuntimeError(f"no kernel ran: {lines[:1]}")
    return {key: {line["shape"]: line[key] for line in timed} for key in ("us", "kernel")}


def cudnn(lab: Lab) -> Result:
    return fastest_kernels(lab.json_lines(*peer(lab, "paged_attention.py", "cudnn"), "cudnn"))


def flashinfer(lab: Lab) -> Result:
    command = peer(lab, "paged_attention.py", "flashinfer")
    lab.free_device()
    with ExitStack() as scope:  # side by side, its kernels compile in a third of the time
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        builds = [
            scope.enter_context(child(*command, "compile", name, **quiet)) for name in ("fa2", "fa3", "persistent")
        ]
        for build in builds:
            build.wait()
    return fastest_kernels(lab.json_lines(*command, "flashinfer"))
