"""Ten times capacity for a minute, between two short runs at capacity. It takes about 90 s and needs a quiet machine.

    PYTHONPATH=tests python -m bench.overload [--protocol grpc] [--patient] [-- flags for paged serve]

`paged bench` makes the load while this program probes. The model is large enough that sending ten times what it can
serve takes little of the machine. Fails unless memory stays flat, the probes' p99 under 10 ms, goodput at 90% of its
peak, and the daemon recovers.

With --patient the queue has its default length, a reply is good however late, and the clients leave when the minute is
over. Memory then grows with the queue, and is judged by what a waiting request costs.
"""

import http.client
import json
import math
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.arguments import new_parser
from bench.process import cpu_seconds, is_idle, judge_memory, memory_mb, percentile, probe_ms, report
from support.daemon import Daemon
from support.tiny_model import write_tiny_model

MODEL: dict[str, Any] = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
SLOTS = 16
FLAGS = ["--load-format=dummy", "--device=cpu", "--threads=1", "--kv-cache-tokens=4096", f"--max-num-seqs={SLOTS}"]
# A queue that outlasts the limit on the first token would make every reply late, on any server.
QUEUE = f"--max-queued-requests={2 * SLOTS}"
REQUESTS = ["--input-len=128", "--output-len=24", "--random-range-ratio=0.5"]
DEADLINES = ["--goodput", "ttft:5000", "tpot:500"]
PROBES = ("/health", "/metrics")
MAX_P99_MS, LEAST_SHARE, MAX_KB_WAITING = 10, 0.9, 20
INTERRUPTED = 130


@dataclass
class Run:
    is_patient: bool
    result: dict[str, Any] = field(default_factory=dict)
    probes_ms: dict[str, list[float]] = field(default_factory=lambda: {path: [] for path in PROBES})
    memory_mb: list[float] = field(default_factory=list)
    cpu_seconds: float = 0

    @property
    def goodput(self) -> float:
        return float(self.result["request_throughput" if self.is_patient else "request_goodput"])

    def __str__(self) -> str:
        per_cpu = self.result["completed"] / self.cpu_seconds
        return f"{self.goodput:.1f} good requests/s ({per_cpu:.1f} a second of the daemon's CPU time)"


@dataclass
class Load:
    daemon: Daemon
    command: list[object]
    result_path: Path
    is_patient: bool
    n_runs: int = 0

    def run(self, count: float, *flags: str, seconds: float = math.inf) -> Run:
        self.n_runs += 1  # a new seed each time, or prompts would come from the cache
        command = [*self.command, f"--num-prompts={count:.0f}", f"--seed={self.n_runs}", "--json", self.result_path]
        command += [] if self.is_patient else DEADLINES
        run = Run(self.is_patient, cpu_seconds=-cpu_seconds(self.daemon))
        end = time.monotonic() + seconds
        with (
            closing(http.client.HTTPConnection(self.daemon.address)) as prober,
            subprocess.Popen(
                [*map(str, command), *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            ) as load,
        ):
            while load.poll() is None:
                if time.monotonic() > end:
                    load.send_signal(signal.SIGINT)
                    end = math.inf
                for path, times in run.probes_ms.items():
                    times.append(probe_ms(prober, path))
                    time.sleep(0.01)
                run.memory_mb.append(memory_mb(self.daemon, "RssAnon"))
        assert load.returncode in (0, INTERRUPTED), f"paged bench exited with {load.returncode}"
        run.cpu_seconds += cpu_seconds(self.daemon)
        run.result = json.loads(self.result_path.read_text())
        return run


def judge_queue(flood: Run) -> tuple[str, bool]:
    growth_mb, waiting = max(flood.memory_mb) - flood.memory_mb[0], flood.result["unfinished"]
    each_kb = 1000 * growth_mb / waiting
    return f"memory: {growth_mb:.1f} MB more for {waiting} waiting, {each_kb:.1f} KB each", each_kb < MAX_KB_WAITING


def judge(before: Run, flood: Run, after: Run, left_nothing: bool) -> list[tuple[str, bool]]:
    peak = max(before.goodput, after.goodput)
    # Over HTTP/1.1 each waiting request has a connection, and the two default limits are the same.
    causes = ("queue", "too many connections") if flood.is_patient else ("queue",)
    others = [error for error in flood.result["error_counts"] if not any(cause in error["message"] for cause in causes)]
    checks = [
        (f"under overload: {flood}, {flood.goodput / peak:.0%} of the peak", flood.goodput >= LEAST_SHARE * peak),
        (f"afterwards: {after}", after.goodput >= LEAST_SHARE * before.goodput and not after.result["failed"]),
        (
            f"{flood.result['failed']} refused; causes other than the queue: {others}",
            not others and (flood.is_patient or not flood.result["unfinished"]),
        ),
        ("no request or page is left", left_nothing),
        judge_queue(flood) if flood.is_patient else judge_memory(flood.memory_mb),
    ]
    for path, times in flood.probes_ms.items():
        p99 = percentile(times, 99)
        checks.append((f"{path}: median {percentile(times, 50):.2f} ms, p99 {p99:.2f} ms", p99 < MAX_P99_MS))
    return checks


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--protocol", choices=("http", "grpc"), default="http")
    parser.add_argument("--seconds", type=float, default=60, help="of overload")
    parser.add_argument("--patient", action="store_true", help=f"leave {QUEUE} and the clients' deadlines out")
    parser.add_argument("flags", nargs="*", help="for paged serve")
    arguments = parser.parse_args()
    flags = [*FLAGS, *([] if arguments.patient else [QUEUE]), *arguments.flags]
    at_capacity = f"--max-concurrency={2 * SLOTS}"
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder, "model"), **MODEL)
        with Daemon(arguments.build_dir, [model, *flags], Path(folder, "log")) as daemon:
            url = f"--url={arguments.protocol}://{daemon.address}"
            command = [arguments.build_dir / "bin/paged", "bench", url, *REQUESTS]
            load = Load(daemon, command, Path(folder, "run.json"), arguments.patient)
            count = load.run(4 * SLOTS, at_capacity).result["request_throughput"] * arguments.seconds / 5
            before = load.run(count, at_capacity)
            rate = 10 * before.result["request_throughput"]
            print(f"at capacity: {before}; now offering {rate:.0f} requests/s", flush=True)
            seconds = arguments.seconds if arguments.patient else math.inf
            flood = load.run(rate * arguments.seconds, f"--request-rate={rate}", seconds=seconds)
            after = load.run(count, at_capacity)
            return report(judge(before, flood, after, is_idle(daemon)))


if __name__ == "__main__":
    sys.exit(main())
