"""Includes point down the list of layers, and NVIDIA's headers stay inside the CUDA module."""

import re
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).resolve().parent.parent
LAYERS = ["cli", "client", "server", "proto", "engine", "text", "model", "attention", "kvcache", "device", "base"]
GENERATED_FOLDERS = {"paged": "proto", "grpc": "proto"}
MODULE_FOLDERS = {"cuda", "cudnn"}
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)[>"]', re.MULTILINE)
NVIDIA_HEADER = re.compile(
    r"cuda|cublas|cudnn|cufile|curand|cusparse|cutlass|cub/|cute/|thrust/|nccl|nvml|nvrtc|nvtx|mma\.h|cooperative_groups"
    r"|driver_types|library_types|vector_types"
)


def fault(source: PurePosixPath, bracket: str, header: str) -> str | None:
    in_module = bool(MODULE_FOLDERS & set(source.parts))
    parts = PurePosixPath(header).parts
    layer = GENERATED_FOLDERS.get(parts[0], parts[0])
    if NVIDIA_HEADER.match(header):
        return None if in_module else "NVIDIA's header outside the CUDA module"
    if layer not in LAYERS or ".." in parts:
        return "not a full path into a layer" if bracket == '"' else None
    if LAYERS.index(layer) < LAYERS.index(source.parts[0]):
        return "points up"
    if MODULE_FOLDERS & set(parts) and not in_module:
        return "the CUDA module's header outside it"
    return None


def test_every_include_keeps_the_rules():
    sources = [
        path for layer in LAYERS for path in (ROOT / layer).rglob("*") if path.suffix in (".c", ".h", ".cu", ".cuh")
    ]
    assert sources
    faults = [
        f"{source.relative_to(ROOT)} includes {header}: {found}"
        for source in sources
        for bracket, header in INCLUDE.findall(source.read_text())
        if (found := fault(PurePosixPath(source.relative_to(ROOT)), bracket, header))
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("source", "bracket", "header"),
    [
        ("engine/step.c", '"', "server/server.h"),
        ("engine/step.c", "<", "server/server.h"),
        ("engine/step.c", '"', "paged/v1/inference.pb.h"),
        ("engine/step.c", '"', "base/../server/server.h"),
        ("engine/step.c", '"', "step.h"),
        ("engine/step.c", '"', "tests/support/check.h"),
        ("kvcache/pool.c", "<", "cuda_runtime.h"),
        ("model/forward.c", '"', "device/cuda/stream.h"),
    ],
)
def test_a_breach_is_caught(source, bracket, header):
    assert fault(PurePosixPath(source), bracket, header)
