"""The CPU against llama.cpp, on one model in one precision with the same threads. Fails if a target is missed.

    PYTHONPATH=tests python -m bench.cpu MODEL --peer-bin FOLDER --peer-model FILE.gguf --json OUT

FOLDER holds llama-bench and llama-batched-bench, built for AVX2. They time themselves, with no server, and get the
better of their two attention modes. paged is timed at an HTTP client, once held to AVX2 and once free to use more.
The three take turns, because a machine's speed drifts, and a ratio is the median of those within each round.
"""

import argparse
import http.client
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from bench.arguments import new_parser
from support.daemon import Daemon

DECODE_PROMPT, DECODE_OUTPUT, PREFILL_PROMPT = 64, 64, 512
DECODES = {"1 stream": 1, "16 streams": 16}
PREFILL = f"prefill of {PREFILL_PROMPT}"
TARGETS = {"1 stream": 1.0, "16 streams": 1.3, PREFILL: 1.1}
PEER, HELD, FREE = "llama.cpp", "paged, AVX2", "paged"
ISA_CEILINGS = {HELD: "avx2", FREE: ""}

Rates = dict[str, float]  # tokens a second, by kind of work


def run_peer_program(args: argparse.Namespace, name: str, *flags: object) -> list[Any]:
    command = [args.peer_bin / name, "-m", args.peer_model, "-t", args.threads, *flags]
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=600, check=False)
    if result.returncode:
        sys.exit(f"{name} failed:\n{result.stderr[-2000:]}")
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def measure_peer(args: argparse.Namespace) -> Rates:
    shape = ["-npp", DECODE_PROMPT, "-ntg", DECODE_OUTPUT, "-npl", ",".join(map(str, DECODES.values())), "-c", 4096]
    decodes = [
        row
        for mode in ("on", "off")
        for row in run_peer_program(args, "llama-batched-bench", *shape, "-fa", mode, "--output-format", "jsonl")
    ]
    prefills = run_peer_program(
        args, "llama-bench", "-p", PREFILL_PROMPT, "-n", 0, "-r", 1, "-fa", "0,1", "-o", "jsonl"
    )
    rates = {work: max(row["speed_tg"] for row in decodes if row["pl"] == count) for work, count in DECODES.items()}
    return {**rates, PREFILL: max(row["avg_ts"] for row in prefills)}


def token_times(daemon: Daemon, prompt: list[int], n_tokens: int) -> list[float]:
    """When each token of one streamed completion arrived."""
    request = {"prompt": prompt, "max_tokens": n_tokens, "temperature": 0}
    request |= {"ignore_eos": True, "stream": True, "return_token_ids": True}
    times: list[float] = []
    with closing(http.client.HTTPConnection(daemon.address, timeout=600)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(f"paged answered {response.status}: {response.read().decode()}")
        for line in response:
            if line.startswith(b"data: {"):
                for choice in json.loads(line.removeprefix(b"data: "))["choices"]:
                    times += [time.perf_counter()] * len(choice.get("token_ids") or ())
    if len(times) != n_tokens:
        sys.exit(f"paged sent {len(times)} tokens, not {n_tokens}")
    return times


def decode_rate(daemon: Daemon, prompts: list[list[int]]) -> float:
    """While all streams decode: from the last one's first token to the first one's last."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = list(pool.map(lambda prompt: token_times(daemon, prompt, DECODE_OUTPUT), prompts))
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    return sum(start < moment <= end for times in streams for moment in times) / (end - start)


def prefill_rate(daemon: Daemon, prompt: list[int]) -> float:
    start = time.perf_counter()
    return len(prompt) / (token_times(daemon, prompt, 1)[0] - start)


def measure_paged(args: argparse.Namespace, isa_ceiling: str) -> Rates:
    flags = [args.model, "--device", "cpu", "--threads", args.threads]
    with (
        tempfile.TemporaryDirectory() as folder,
        Daemon(args.build_dir, flags, Path(folder, "log"), {"PAGED_CPU_ISA": isa_ceiling}) as daemon,
    ):
        vocabulary = range(daemon.get("/v1/models").json()["data"][0]["vocab_size"])
        rng = random.Random(0)

        def new_prompt(length: int) -> list[int]:
            return rng.choices(vocabulary, k=length)

        prefill_rate(daemon, new_prompt(PREFILL_PROMPT))  # llama-bench warms up in the same way
        rates = {PREFILL: prefill_rate(daemon, new_prompt(PREFILL_PROMPT))}
        for work, count in DECODES.items():
            rates[work] = decode_rate(daemon, [new_prompt(DECODE_PROMPT) for _ in range(count)])
        return rates


def summarise(rounds: list[dict[str, Rates]], work: str) -> dict[str, Any]:
    ratios = {side: statistics.median(r[side][work] / r[PEER][work] for r in rounds) for side in ISA_CEILINGS}
    return {
        "work": work,
        "tokens_per_second": {side: statistics.median(r[side][work] for r in rounds) for side in rounds[0]},
        "ratios": ratios,
        "target": TARGETS[work],
        "met": min(ratios.values()) > TARGETS[work],
    }


def print_table(rows: list[dict[str, Any]]) -> None:
    print(f"{'tokens/s':<16}{PEER:>10}{HELD:>18}{FREE:>18}  target")
    for row in rows:
        rates = row["tokens_per_second"]
        ours = "".join(f"{rates[side]:>10.1f} ({ratio:.2f}x)" for side, ratio in row["ratios"].items())
        print(f"{row['work']:<16}{rates[PEER]:>10.1f}{ours}  {row['target']}x {'met' if row['met'] else 'MISSED'}")


def processor_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "unknown")


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("model", help="a Hugging Face folder or hub id")
    parser.add_argument("--peer-bin", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--peer-model", type=Path, required=True, help="the same model as GGUF, in the same precision")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="where to write the results")
    args = parser.parse_args()

    rounds = [
        {PEER: measure_peer(args), **{side: measure_paged(args, ceiling) for side, ceiling in ISA_CEILINGS.items()}}
        for _ in range(args.rounds)
    ]
    rows = [summarise(rounds, work) for work in TARGETS]
    print_table(rows)
    if args.json:
        setting = {"model": args.model, "processor": processor_name(), "threads": args.threads}
        args.json.write_text(json.dumps({**setting, "rows": rows, "rounds": rounds}, indent=2) + "\n")
    return 0 if all(row["met"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
