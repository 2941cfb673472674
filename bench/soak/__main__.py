"""Mixed requests with random cancellations and deadlines close to their latency, each checked against its right reply.

    PYTHONPATH=tests python -m bench.soak
    PYTHONPATH=tests python -m bench.soak --seconds 30 --model FOLDER --tolerance 0.25 -- --load-format dummy

By default the model is tiny and its pool so small that requests are preempted. Flags after `--` take the place of the
default ones. Fails on a wrong or lost reply, on pages that stay held, and if memory grows by more than 2%.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

from bench.arguments import new_parser
from bench.process import allow_many_sockets, is_idle, judge_memory, report
from bench.soak.cases import judge_variety
from bench.soak.run import Soak
from support.daemon import Daemon
from support.tiny_model import write_tiny_model

FLAGS = "--load-format=dummy --device=cpu --dtype=float32 --threads=1 --block-size=16 --kv-cache-tokens=512"


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--seconds", type=float, default=3600, help="stops sooner, if the requests take longer")
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", type=Path, help="a model's folder")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="how far rounding may move a log probability")
    parser.add_argument("flags", nargs="*", default=FLAGS.split(), help=f"for paged serve; by default {FLAGS}")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    allow_many_sockets()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or write_tiny_model(Path(folder, "model"), hidden_size=64, intermediate_size=64)
        with Daemon(arguments.build_dir, [model, *arguments.flags], Path(folder, "log")) as daemon:
            soak = Soak(daemon, arguments.seed, arguments.tolerance)
            start = time.monotonic()
            asyncio.run(soak.run(arguments.requests, arguments.seconds, arguments.concurrency))
            seconds, metrics, left_nothing = time.monotonic() - start, daemon.metrics(), is_idle(daemon)

    print(*soak.faults, sep="\n", end="\n" if soak.faults else "")
    print(f"{soak.n_sent} requests in {seconds:.0f} s:", ", ".join(f"{n} {how}" for how, n in soak.outcomes.items()))
    hits = metrics["vllm:prefix_cache_hits_total"] / max(metrics["vllm:prefix_cache_queries_total"], 1)
    print(f"{metrics['vllm:num_preemptions_total']:.0f} preemptions; {hits:.0%} of prompt tokens came from the cache")
    replies = (
        f"{len(soak.faults)} wrong or lost replies; log probabilities moved by {soak.drift:.2g} at most",
        not soak.faults,
    )
    return report(
        [judge_variety(soak.cases), replies, ("no request or page is left", left_nothing), judge_memory(soak.memory_mb)]
    )


if __name__ == "__main__":
    sys.exit(main())
