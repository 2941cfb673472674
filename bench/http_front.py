"""What the HTTP front costs its one I/O thread, and whether huge requests hold up small ones.

    PYTHONPATH=tests python -m bench.http_front

The model is tiny and random, since only the server is measured. Fails below 20,000 streamed tokens a second of that
thread's CPU time. With few streams a step gives few tokens, and the wake-up and the write weigh most.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench.arguments import new_parser
from support.daemon import Daemon
from support.tiny_model import write_tiny_model

LEAST_TOKENS_PER_SECOND = 20_000
N_STREAMS = 64
N_TOKENS = 300
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "completions": ("/v1/completions", {"prompt": "Hello", "stream": True}),
    "chat": ("/v1/chat/completions", CHAT),
    "chat, 4 stops, usage in each chunk": (
        "/v1/chat/completions",
        CHAT
        | {"stop": [f"stop {i}" for i in range(4)]}
        | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    ),
    "chat, 5 alternatives": ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 5}),
}


def io_thread_seconds(daemon: Daemon) -> float:
    pid = daemon.process.pid
    user, system = Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def tokens_per_second(daemon: Daemon, path: str, fields: dict[str, Any]) -> float:
    body = fields | {"max_tokens": N_TOKENS, "ignore_eos": True}
    start = io_thread_seconds(daemon)
    with ThreadPoolExecutor(N_STREAMS) as pool:
        for response in pool.map(lambda _: daemon.post(path, body), range(2 * N_STREAMS)):
            assert response.body.count(b"data: ") > N_TOKENS
    return 2 * N_STREAMS * N_TOKENS / (io_thread_seconds(daemon) - start)


def small_request_ms(daemon: Daemon) -> float:
    start = time.perf_counter()
    assert daemon.post("/v1/chat/completions", CHAT | {"max_tokens": 1}).status == 200
    return (time.perf_counter() - start) * 1e3


def report_latency(daemon: Daemon) -> None:
    alone = [small_request_ms(daemon) for _ in range(200)]
    huge = json.dumps({"prompt": "lorem ipsum " * 1_000_000, "truncate_prompt_tokens": 8, "max_tokens": 1}).encode()
    beside = []
    with ThreadPoolExecutor(4) as pool:
        pending = [pool.submit(daemon.post, "/v1/completions", huge) for _ in range(8)]
        while not pending[-1].done():
            beside.append(small_request_ms(daemon))
    assert all(future.result().status == 200 for future in pending)
    for name, times in (("alone", alone), ("beside prompts of 12 MB", beside)):
        print(f"a small chat {name}: median {statistics.median(times):.1f} ms, worst {max(times):.1f} ms")


def main() -> int:
    build_dir = new_parser(__doc__).parse_args().build_dir
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder, "tiny"))
        flags = ["--load-format", "dummy", "--device", "cpu", "--threads", "1"]
        with Daemon(build_dir, [model, *flags], Path(folder, "log")) as daemon:
            rates = {name: tokens_per_second(daemon, *case) for name, case in CASES.items()}
            for name, rate in rates.items():
                print(f"{name}: {1e6 / rate:.1f} us a token, {rate:,.0f} tokens/s")
            report_latency(daemon)
    return int(min(rates.values()) < LEAST_TOKENS_PER_SECOND)


if __name__ == "__main__":
    sys.exit(main())
