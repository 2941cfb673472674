"""Perplexity of a model on a text, with each type of KV pool.

PYTHONPATH=tests python -m bench.kv_perplexity [--model MODEL] [--text FILE] [--device cuda]
"""

import argparse
import math
import tempfile
from pathlib import Path

from support.daemon import Daemon

POOLS = {"bfloat16": ["--dtype", "bfloat16"], "fp8": ["--dtype", "bfloat16", "--kv-cache-dtype", "fp8"]}


def score(daemon: Daemon, text: str, window: int) -> list[float]:
    """The logprob of every token but the first of each window. The windows do not overlap."""
    tokens = daemon.post("/tokenize", {"prompt": text}).json()["tokens"]
    logprobs: list[float] = []
    for start in range(0, len(tokens), window):
        reply = daemon.generate(prompt_token_ids=tokens[start : start + window], max_tokens=1, prompt_logprobs=0)
        logprobs += [entry.logprob for response in reply.responses for entry in response.prompt_logprobs]
    return logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GFDL-1.3"))
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    args = parser.parse_args()

    text = " ".join(args.text.read_text().split())  # where a file wraps its lines cannot be predicted
    baseline = None
    with tempfile.TemporaryDirectory() as scratch:
        for name, flags in POOLS.items():
            with Daemon(args.build_dir, [args.model, "--device", args.device, *flags], Path(scratch) / "log") as daemon:
                logprobs = score(daemon, text, args.window)
            perplexity = math.exp(-sum(logprobs) / len(logprobs))
            baseline = baseline or perplexity
            print(f"{name:9} {len(logprobs)} tokens, perplexity {perplexity:.3f} ({perplexity / baseline - 1:+.2%})")


if __name__ == "__main__":
    main()
