"""What speculative decoding gains. Dummy weights say nothing about acceptance, so it takes two parts.

PYTHONPATH=tests python -m bench.speculation record FILE [--model MODEL]
    A real model answers some prompts, without speculation and with it. FILE keeps the tokens.
PYTHONPATH=tests python -m bench.speculation replay FILE FOLDER [--streams 1 8]
    The engine runs dummy weights of FOLDER's geometry, on a GPU if there is one, and is made to give those tokens.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from bench.arguments import ROOT, new_parser
from support.daemon import Daemon

LICENCE = Path("/usr/share/common-licenses/GFDL-1.3")
FORMAT_VERSION = 1
CONFIG = '{"method": "ngram", "num_speculative_tokens": 4}'
MAX_TOKENS = 160
UNREPEATED = "no token twice"
COUNTERS = {
    "drafted": "vllm:spec_decode_num_draft_tokens_total",
    "accepted": "vllm:spec_decode_num_accepted_tokens_total",
}

Transcript = dict[str, Any]


@dataclass
class Workload:
    questions: list[str]
    temperature: float = 0


def workloads() -> dict[str, Workload]:
    paragraphs = [" ".join(part.split()) for part in LICENCE.read_text().split("\n\n")]
    passages = [paragraph for paragraph in paragraphs if len(paragraph) > 700][:3]
    sources = [(ROOT / "engine" / name).read_text()[:900] for name in ("record.h", "loop.h", "ledger.h")]
    topics = ["a lighthouse keeper's last night", "how bread rises", "why the seasons change"]
    return {
        "repeat a passage": Workload([f"Repeat this text word for word.\n\n{text}" for text in passages]),
        "edit code": Workload(
            [f"Rewrite this code with uint64_t for uint32_t.\n\n```c\n{text}\n```" for text in sources]
        ),
        "summarise": Workload([f"Summarise this text.\n\n{text}" for text in passages], 0.7),
        "write freely": Workload([f"Write three paragraphs about {topic}." for topic in topics], 0.8),
    }


def answer(daemon: Daemon, question: str, temperature: float) -> tuple[Transcript, float]:
    """Also gives the seconds from the first token to the last."""
    prompt = daemon.post("/tokenize", {"messages": [{"role": "user", "content": question}]}).json()["tokens"]
    request = daemon.pb.GenerateRequest(prompt_token_ids=prompt, max_tokens=MAX_TOKENS, temperature=temperature, seed=1)
    arrivals = [(time.perf_counter(), token) for part in daemon.inference.Generate(request) for token in part.token_ids]
    transcript = {"tokens": prompt + [token for _, token in arrivals], "n_prompt": len(prompt)}
    return transcript, arrivals[-1][0] - arrivals[0][0]


def decoded(transcript: Transcript) -> int:
    return int(len(transcript["tokens"]) - transcript["n_prompt"] - 1)


def rate(answers: list[tuple[Transcript, float]]) -> float:
    return sum(decoded(transcript) for transcript, _ in answers) / sum(seconds for _, seconds in answers)


def report(name: str, plain: float, fast: float, drafted: float, accepted: float) -> None:
    print(
        f"{name:30} {plain:7.1f} -> {fast:7.1f} tokens/s, {fast / plain:5.3f} times; "
        f"{accepted:.0f} of {drafted:.0f} guesses accepted",
        flush=True,
    )


def record(args: argparse.Namespace) -> None:
    recorded = {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Daemon(args.build_dir, [args.model], Path(scratch) / "plain") as plain,
        Daemon(args.build_dir, [args.model, "--speculative-config", args.config], Path(scratch) / "fast") as fast,
    ):
        for name, work in workloads().items():
            before = fast.metrics()
            pairs = [[answer(daemon, text, work.temperature) for daemon in (plain, fast)] for text in work.questions]
            counts = {key: fast.metrics()[series] - before[series] for key, series in COUNTERS.items()}
            report(name, rate([pair[0] for pair in pairs]), rate([pair[1] for pair in pairs]), **counts)
            print(f"{'':30} {sum(a[0] == b[0] for a, b in pairs)} of {len(pairs)} answers are the same")
            recorded[name] = [pair[0][0] for pair in pairs]
    args.file.write_text(json.dumps({"version": FORMAT_VERSION, "model": args.model, "workloads": recorded}))


def replay_rates(
    build_dir: Path, file: Path, folder: Path, streams: int, only: list[str] | None = None, config: str = CONFIG
) -> dict[str, dict[str, float]]:
    """For each workload, tokens/s without speculation and with it, and the guesses."""
    recorded = json.loads(file.read_text())
    if recorded["version"] != FORMAT_VERSION:
        raise ValueError(f"{file} has version {recorded['version']}, not {FORMAT_VERSION}")
    noise = {"tokens": random.Random(0).sample(range(30000), 2 * MAX_TOKENS), "n_prompt": MAX_TOKENS}
    works = {
        name: (recorded["workloads"] | {UNREPEATED: [noise]})[name]
        for name in only or [*recorded["workloads"], UNREPEATED]
    }
    runs = [
        {"config": setting, "streams": streams, "transcripts": list(islice(cycle(work), max(streams, len(work))))}
        for work in works.values()
        for setting in (None, config)
    ]
    lines = "".join(json.dumps(run) + "\n" for run in runs)
    output = subprocess.check_output([build_dir / "bench/bench_replay", folder], input=lines, text=True)
    results = [json.loads(line) for line in output.splitlines()]
    return {
        name: {
            "plain": plain["tokens"] / plain["seconds"],
            "fast": fast["tokens"] / fast["seconds"],
            "drafted": fast["drafted"],
            "accepted": fast["accepted"],
        }
        for name, plain, fast in zip(works, results[::2], results[1::2], strict=True)
    }


def replay(args: argparse.Namespace) -> None:
    for streams in args.streams:
        for name, rates in replay_rates(
            args.build_dir, args.file, args.folder, streams, args.only, args.config
        ).items():
            report(f"{name}, {streams} at once", **rates)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--config", default=CONFIG)
    commands = parser.add_subparsers(required=True)
    recording, replaying = commands.add_parser("record"), commands.add_parser("replay")
    for command, action in ((recording, record), (replaying, replay)):
        command.add_argument("file", type=Path)
        command.set_defaults(action=action)
    recording.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    replaying.add_argument("folder", type=Path)
    replaying.add_argument("--streams", type=int, nargs="+", default=[1])
    replaying.add_argument("--only", nargs="+", metavar="WORKLOAD")
    args = parser.parse_args()
    args.action(args)


if __name__ == "__main__":
    main()
