"""The daemon's memory, and the latency of /health, while many streams are open on a tiny model.

    PYTHONPATH=tests python -m bench.open_streams [--build-dir build]

Up to 1,024 streams decode, the rest wait in the queue, and no client reads.
Fails if 1,000 streams take more than 200 MB.
"""

import http.client
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from bench.arguments import new_parser
from bench.process import allow_many_sockets, memory_mb, percentile, probe_ms
from support.daemon import Daemon, wait_until
from support.tiny_model import write_tiny_model
from support.wire import GENERATE, Http1, Http2, grpc_frame, wait_for_requests

REQUEST = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
SMALL_KV = {"num_hidden_layers": 1, "head_dim": 16}  # 64 bytes a token: on the CPU the pool is host memory too
MAX_RUNNING = 1024
TARGET_STREAMS, TARGET_MB = 1000, 200
PROBES = 200

Opener = Callable[[Daemon, int, ExitStack], None]


def open_sse(daemon: Daemon, count: int, clients: ExitStack) -> None:
    for _ in range(count):
        clients.enter_context(Http1(daemon)).post("/v1/completions", REQUEST | {"stream": True})


def open_grpc(daemon: Daemon, count: int, clients: ExitStack) -> None:
    client = clients.enter_context(Http2(daemon))
    request = grpc_frame(daemon.pb.GenerateRequest(**REQUEST))
    for _ in range(count):
        client.call(GENERATE, request)


def open_grpc_apart(daemon: Daemon, count: int, clients: ExitStack) -> None:
    request = grpc_frame(daemon.pb.GenerateRequest(**REQUEST))
    for client in [clients.enter_context(Http2(daemon)) for _ in range(count)]:
        client.call(GENERATE, request)


def probe_p99_ms(daemon: Daemon) -> float:
    times = []
    with closing(http.client.HTTPConnection(daemon.address)) as prober:
        for _ in range(PROBES):
            times.append(probe_ms(prober, "/health"))
            time.sleep(0.002)
    return percentile(times, 99)


def measure(daemon: Daemon, opener: Opener, count: int) -> tuple[float, float]:
    def all_open() -> bool:
        metrics = daemon.metrics()
        return metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"] == count

    with ExitStack() as clients:
        opener(daemon, count, clients)
        wait_until(all_open, f"{count} streams")
        p99_ms = probe_p99_ms(daemon)
    wait_for_requests(daemon, 0)
    return memory_mb(daemon, "VmHWM"), p99_ms


def main() -> int:
    build_dir = new_parser(__doc__).parse_args().build_dir
    allow_many_sockets()
    openers = {"SSE, a connection each": open_sse, "gRPC, one connection": open_grpc, "gRPC, one each": open_grpc_apart}
    missed = False
    print(f"{'clients':24} {'streams':>8} {'idle MB':>8} {'peak MB':>8} {'/health p99 ms':>15}")
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder) / "model", tokenizer=True, **SMALL_KV)
        flags = [model, "--device=cpu", "--load-format=dummy", "--threads=1", f"--max-num-seqs={MAX_RUNNING}"]
        for name, opener in openers.items():
            for count in (TARGET_STREAMS, 10 * TARGET_STREAMS):
                with Daemon(build_dir, flags, Path(folder) / "log") as daemon:
                    idle_mb = memory_mb(daemon, "VmHWM")
                    busy_mb, p99_ms = measure(daemon, opener, count)
                print(f"{name:24} {count:8} {idle_mb:8.0f} {busy_mb:8.0f} {p99_ms:15.1f}", flush=True)
                missed |= count == TARGET_STREAMS and busy_mb > TARGET_MB
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
