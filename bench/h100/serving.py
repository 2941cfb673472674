"""Rows that put a daemon with default flags under load."""

import shutil
import statistics
import subprocess
import time

from bench.h100.geometry import step_bytes, write_checkpoint
from bench.h100.lab import LLAMA, QWEN, Lab, Load, Result, Skipped
from support.daemon import Daemon

AZURE_TRACE = "azure-2023-conversation.csv"
AZURE_SHARE = 0.7
IDLE, BUSY = "paged:device_idle_seconds_total", "paged:device_busy_seconds_total"
LATENCIES = [f"{figure}_{name}_ms" for name in ("ttft", "itl") for figure in ("median", "p99", "max")]


def decode_rate(lab: Lab, daemon: Daemon, load: Load, *flags: object) -> float:
    if (rate := lab.bench(daemon, *load.flags(), *flags)["decode_throughput"]) is None:
        raise RuntimeError("a stream ended before all had begun")
    return float(rate)


def decode(lab: Lab, daemon: Daemon, model: str, load: Load) -> Result:
    rates = [decode_rate(lab, daemon, load) for _ in range(lab.sizes.repeats)]
    moved = step_bytes(lab.config(model), load.streams, load.input_len + load.output_len // 2)
    return {"tokens_s": statistics.median(rates), "samples": rates, "streams": load.streams, "step_bytes": moved}


def decode_one(lab: Lab) -> Result:
    return decode(lab, lab.shared_daemon(), LLAMA, lab.sizes.one_stream)


def decode_many(lab: Lab) -> Result:
    return decode(lab, lab.shared_daemon(), LLAMA, lab.sizes.many_streams)


def decode_small(lab: Lab) -> Result:
    with lab.serve_dummy(QWEN) as daemon:
        return decode(lab, daemon, QWEN, lab.sizes.one_stream)


def first_token_run(lab: Lab, daemon: Daemon) -> Result:
    load = Load(lab.sizes.n_prompts, lab.sizes.prompt_tokens, 1)
    return lab.bench(daemon, *load.flags(), "--max-concurrency", 1, "--save-detailed")


def prefill(lab: Lab) -> Result:
    run = first_token_run(lab, lab.shared_daemon())
    samples = [1e3 * seconds for seconds in run["ttfts"]]
    return {"ms": run["median_ttft_ms"], "samples": samples, "layers": lab.config(LLAMA)["num_hidden_layers"]}


def batch(lab: Lab) -> Result:
    run = lab.bench(lab.shared_daemon(), *lab.sizes.batch.flags())
    return {"tokens_s": run["output_throughput"]} | {key: run[key] for key in ["duration", *LATENCIES]}


def idle(lab: Lab) -> Result:
    """Between the first and the last scrape at which every stream had begun and none had ended."""
    daemon, load = lab.shared_daemon(), lab.sizes.sampling
    before = daemon.metrics()
    scrapes = []

    def scrape() -> None:
        now = daemon.metrics()
        begun = now["vllm:time_to_first_token_seconds_count"] - before["vllm:time_to_first_token_seconds_count"]
        if begun == now["vllm:num_requests_running"] == load.streams:
            scrapes.append(now)

    run = lab.bench(daemon, *load.flags(), "--temperature", 1, "--top-p", 0.9, meanwhile=scrape)
    if len(scrapes) < 2:
        raise RuntimeError(f"{load.streams} streams were not seen to decode together")
    gaps, busy = (scrapes[-1][name] - scrapes[0][name] for name in (IDLE, BUSY))
    if not busy:
        raise Skipped("this device does not time its steps")
    return {"percent": 100 * gaps / (gaps + busy), "idle_s": gaps, "busy_s": busy, "tokens_s": run["decode_throughput"]}


def saturating_rate(lab: Lab, trace: list[object]) -> Result:
    """All rows are sent at once. The whole run's rate counts a tail in which the batch drains, so the rate at which
    requests left the queue, once the batch had filled, stands instead if it is higher."""
    run = lab.bench(lab.shared_daemon(), *trace, "--speedup", "inf", "--save-detailed")
    firsts = sorted(start + wait for start, wait in zip(run["start_times"], run["ttfts"], strict=True))
    steady = firsts[len(firsts) // 3 :]
    rates = {"whole_run_requests_s": run["request_throughput"]}
    if steady[-1] - steady[0] > run["duration"] / 4:
        rates["backlog_requests_s"] = (len(steady) - 1) / (steady[-1] - steady[0])
    return {"saturating_requests_s": max(rates.values()), **rates}


def azure(lab: Lab) -> Result:
    path = lab.settings.traces / AZURE_TRACE
    if not path.is_file():
        raise Skipped(f"{path} is missing; see --traces")
    trace = ["--trace", path, "--num-prompts", lab.sizes.trace_rows]
    plan = subprocess.check_output([str(part) for part in (lab.paged, "bench", *trace, "--dry-run")], text=True)
    times = [float(line.split("\t")[0]) for line in plan.splitlines()[1:]]
    known_rate = lab.settings.azure_rate
    result = {"saturating_requests_s": known_rate} if known_rate else saturating_rate(lab, trace)
    speedup = AZURE_SHARE * result["saturating_requests_s"] * times[-1] / (len(times) - 1)
    run = lab.bench(lab.shared_daemon(), *trace, "--speedup", speedup)
    return result | {key: run[key] for key in ["speedup", "request_rate", "output_throughput", "skipped", *LATENCIES]}


def startup(lab: Lab) -> Result:
    """By default an H100 needs no plans, so they are timed with cuDNN forced. The driver's own cache of compiled
    kernels is off, as on a new machine."""
    lab.free_device()
    on_gpu = lab.settings.device == "cuda"
    folder = shutil.copytree(lab.folder(LLAMA), lab.scratch / "checkpoint")

    def start(backend: str) -> Result:
        flags = ["--plan-dir", lab.scratch / "plans", "--attention-backend", backend if on_gpu else "auto"]
        started = time.perf_counter()
        with lab.serve(folder, *flags, env={"CUDA_CACHE_DISABLE": "1"}) as daemon:
            ready = time.perf_counter()
            lab.bench(daemon, *Load(1, 16, 1).flags())
            return {"seconds": time.perf_counter() - started, "ready_s": ready - started, "log": daemon.log}

    try:
        return {
            "checkpoint_gb": write_checkpoint(lab.config(LLAMA), folder / "model.safetensors") / 1e9,
            "default": start("auto"),
            "no_plans": start("cudnn"),
            "saved_plans": start("cudnn"),
        }
    finally:
        shutil.rmtree(folder)
