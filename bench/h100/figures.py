"""The table's lines: each of our figures beside its target, its peer and its limit.

Where the run has the peer's or the ceiling's row, they come from it. Otherwise a peer is the figure recorded earlier on
an H100 and is marked so, and a target that is a share of a limit is the number that it came to on that card.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

RECORDED = "recorded earlier"
LONG_CONTEXTS = ("1x32768", "64x4096")
# cuDNN 9.19 with its best page size and plan for each batch, in microseconds.
RECORDED_CUDNN = {
    "1x1024": 8.6,
    "1x32768": 54,
    "8x4096": 52,
    "63x256": 29,
    "64x1024": 94,
    "64x4096": 352,
    "256x1024": 355,
    "64x(1..4096)": 198,
    "63x256+1x32768": 431,
    "prompt 8192": 1059,
    "8 prompts 1024": 172,
    "chunk 2048 of 16384": 978,
    "chunk 16 of 16384": 246,
    "chunk 1985 of 4096": 229,
    "63x1024 + chunk 1985 of 4096": 482,
}
# The batches on which FlashInfer 0.6.6 was ahead of cuDNN, in microseconds. Its kernels take minutes to compile.
RECORDED_FLASHINFER = {
    "63x256+1x32768": 80,
    "chunk 16 of 16384": 37,
    "chunk 1985 of 4096": 219,
    "63x1024 + chunk 1985 of 4096": 359,
}
STARTS = {
    "default": ("default flags", 3),
    "saved_plans": ("cuDNN, saved plans", 3),
    "no_plans": ("cuDNN, no saved plans", 6),
}
WORKS = {"decode1": "1 stream", "decode64": "64 streams", "batch": "256 requests", "prefill": "prompt of 8,192"}
SPECULATION = {"repeat a passage": 2, "write freely": None, "no token twice": 0.98}

Rows = dict[str, dict[str, Any]]  # of the rows that succeeded


@dataclass
class Figure:
    name: str
    value: float
    unit: str
    more_is_better: bool
    target: float | None = None
    peer: float | None = None
    peer_name: str | None = None
    limit: float | None = None

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.value >= self.target if self.more_is_better else self.value <= self.target


def decode_figures(rows: Rows) -> Iterator[Figure]:
    for row, name, peer_row, recorded, target, share in (
        ("decode1", "Decode, 1 stream", "torch", 174, 185, 0.88),
        ("decode64", "Decode, 64 streams", "torch", 6820, 7100, 0.82),
        ("qwen", "Decode, 1 stream, Qwen3-0.6B", "torch-qwen", 692, 1000, None),
    ):
        if not (ours := rows.get(row)):
            continue
        figure = Figure(name, ours["tokens_s"], "tokens/s", True, target, recorded, f"PyTorch, {RECORDED}")
        if peer := rows.get(peer_row, {}).get("tokens_s", {}).get(str(ours["streams"])):
            figure.peer, figure.peer_name = peer, "PyTorch"
        if "ceilings" in rows:
            figure.limit = limit = ours["streams"] * rows["ceilings"]["read_gb_s"] * 1e9 / ours["step_bytes"]
            figure.target = share * limit if share else target
        yield figure


def fastest_attention(rows: Rows, shape: str, names: tuple[str, ...]) -> tuple[float, str] | None:
    return min(
        ((rows[name]["us"][shape], name) for name in names if shape in rows.get(name, {}).get("us", {})), default=None
    )


def serving_figures(rows: Rows) -> Iterator[Figure]:
    llama_cpp = f"llama.cpp, {RECORDED}"
    if ours := rows.get("prefill"):
        figure = Figure("First token of 8,192", ours["ms"], "ms", False, 225, 376, llama_cpp)
        attention = fastest_attention(rows, "prompt 8192", ("cudnn", "flashinfer", "attention"))
        if attention and "gemm" in rows:
            figure.limit = limit = rows["gemm"]["ms"]["8192"] + ours["layers"] * attention[0] / 1e3
            figure.target = 1.12 * limit
        yield figure
    if ours := rows.get("batch"):
        yield Figure("256 requests of 512 in, 128 out", ours["tokens_s"], "tokens/s", True, 6500, 3680, llama_cpp)
    if ours := rows.get("idle"):
        yield Figure("GPU idle between steps", ours["percent"], "%", False, 1)
    if ours := rows.get("azure"):
        yield Figure("Azure trace, p99 gap between tokens", ours["p99_itl_ms"], "ms", False, 60)
    if ours := rows.get("startup"):
        for key, (name, target) in STARTS.items():
            yield Figure(f"Start, {name}", ours[key]["seconds"], "s", False, target, 5.2, llama_cpp)
    if ours := rows.get("memory"):
        yield Figure("Host memory, 1,000 streams", ours["mb"], "MB", False, 200)


def caching_figures(rows: Rows) -> Iterator[Figure]:
    for row, place, target, gb_s in (
        ("prefix-pool", "the GPU pool", 20, None),
        ("prefix-host", "host memory", 5, rows.get("ceilings", {}).get("to_device_gb_s")),
        ("prefix-disk", "disk", None, rows.get("prefix-disk", {}).get("disk_gb_s")),
    ):
        if ours := rows.get(row):
            limit = ours["cold_ms"] / 1e3 / (ours["prefix_gb"] / gb_s) if gb_s else None
            yield Figure(f"Prefix of 16,384 from {place}", ours["times_sooner"], "x sooner", True, target, limit=limit)
    if ours := rows.get("caching-cost"):
        yield Figure("Cost of caching when nothing repeats", ours["percent"], "%", False, 1)


def attention_figures(rows: Rows) -> Iterator[Figure]:
    if ours := rows.get("fp8"):
        for shape in LONG_CONTEXTS:
            yield Figure(
                f"FP8 against bf16, {shape}", ours["bf16_us"][shape] / ours["us"][shape], "x faster", True, 1.5
            )
    peers = {name: rows[name.lower()] for name in ("cuDNN", "FlashInfer") if name.lower() in rows}
    for name, recorded in (("cuDNN", RECORDED_CUDNN), ("FlashInfer", RECORDED_FLASHINFER)):
        if name not in peers:
            peers[f"{name}, {RECORDED}"] = {"us": recorded}
    for shape, us in rows.get("attention", {}).get("us", {}).items():
        figure = Figure(f"Attention, {shape}", us, "us", False)
        if peer := fastest_attention(peers, shape, tuple(peers)):
            figure.target, figure.peer, figure.peer_name = 1.05 * peer[0], *peer
        yield figure


def feature_figures(rows: Rows) -> Iterator[Figure]:
    for work, speed in rows.get("fp8-weights", {}).get("speeds", {}).items():
        yield Figure(f"FP8 weights, {WORKS[work]}", speed, "x faster", True, {"decode1": 1.5, "prefill": 1.4}.get(work))
    for row, model, target in (("qwen-32b", "Qwen3-32B-FP8", None), ("experts", "Qwen3-30B-A3B", 250)):
        if ours := rows.get(row):
            yield Figure(f"{model}, {WORKS['decode1']}", ours["decode1"], "tokens/s", True, target)
            yield Figure(f"{model}, {WORKS['decode64']}", ours["decode64"], "tokens/s", True)
            yield Figure(f"{model}, {WORKS['prefill']}", ours["prefill_ms"], "ms", False)
    for work, speed in rows.get("deterministic", {}).get("speeds", {}).items():
        yield Figure(f"Cost of determinism, {WORKS[work]}", 100 * (1 - speed), "%", False, 15)
    for name, ours in rows.get("repeats", {}).items():
        target = 1 if name == "deterministic" else None
        yield Figure(f"{ours['repeats']:,} repeats, {name}", ours["distinct"], "answers", False, target)
    if ours := rows.get("structured"):
        yield Figure("Cost of a JSON schema, 64 streams", ours["percent"], "%", False, 5)
    for work, ours in rows.get("speculation", {}).items():
        yield Figure(f"Speculation, {work}", ours["fast"] / ours["plain"], "x faster", True, SPECULATION.get(work))


def figures_of(rows: Rows) -> list[Figure]:
    kinds = (decode_figures, serving_figures, caching_figures, attention_figures, feature_figures)
    return [figure for kind in kinds for figure in kind(rows)]


def shown(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"
