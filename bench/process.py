"""What a running daemon costs, and how soon it answers probes."""

import http.client
import re
import resource
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from support.daemon import Daemon

MAX_MEMORY_GROWTH = 0.02


def allow_many_sockets() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def memory_mb(daemon: Daemon, field: str) -> float:
    """`field` is VmHWM for the peak resident size, or RssAnon for what is resident now and is no file's."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{daemon.process.pid}/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def judge_memory(samples_mb: Sequence[float]) -> tuple[str, bool]:
    """The first quarter is the warm-up."""
    quarter = len(samples_mb) // 4
    if not quarter:
        return "memory: the run was too short to tell", False
    early, late = map(statistics.median, (samples_mb[quarter : 2 * quarter], samples_mb[-quarter:]))
    line = f"memory: {early:.2f} MB in the second quarter, {late:.2f} MB in the last"
    return line, late <= early * (1 + MAX_MEMORY_GROWTH)


def is_idle(daemon: Daemon) -> bool:
    metrics = daemon.metrics()
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return all(metrics[f"vllm:{name}"] == 0 for name in gauges)


def cpu_seconds(daemon: Daemon) -> float:
    """Of all its threads. The number is Linux's clock of another process, as clock_getcpuclockid gives it."""
    return time.clock_gettime(~daemon.process.pid << 3 | 2)


def percentile(values: Sequence[float], percent: int) -> float:
    return sorted(values)[len(values) * percent // 100]


def probe_ms(connection: http.client.HTTPConnection, path: str) -> float:
    start = time.perf_counter()
    connection.request("GET", path)
    response = connection.getresponse()
    response.read()
    assert response.status == 200, f"{path} gave {response.status}"
    return (time.perf_counter() - start) * 1e3


def report(checks: Sequence[tuple[str, bool]]) -> int:
    """Prints each line with its verdict, and returns the exit code."""
    for line, holds in checks:
        print(f"{'ok  ' if holds else 'MISS'}  {line}")
    return int(not all(holds for _, holds in checks))
