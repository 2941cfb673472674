"""Perplexity of a model on a text, with FP8 in its pool and in its weights.

PYTHONPATH=tests python -m bench.perplexity [--model MODEL] [--text FILE] [--device cuda] [--only VARIANT...]

A GPU also rounds the activations that meet FP8 weights, and the CPU does not. `fp8-emulated` has transformers do both,
for a machine without a GPU.
"""

import math
import tempfile
from pathlib import Path
from typing import Any

from bench.arguments import new_parser
from support.daemon import Daemon
from support.fp8_checkpoints import is_product, round_to_fp8

FLAGS = {"fp8-pool": ["--kv-cache-dtype", "fp8"], "fp8-weights": ["--quantization", "fp8"]}
VARIANTS = [*FLAGS, "fp8-emulated"]


def score(daemon: Daemon, windows: list[list[int]]) -> list[float]:
    """The logprob of every token but the first of each window."""
    replies = [daemon.generate(prompt_token_ids=window, max_tokens=1, prompt_logprobs=0) for window in windows]
    return [entry.logprob for reply in replies for response in reply.responses for entry in response.prompt_logprobs]


def score_emulated(name: str, windows: list[list[int]]) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM

    def round_rows(rows: Any) -> Any:
        return round_to_fp8(rows, 1, rows.shape[-1])[2]

    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module_name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and is_product(module_name, module.weight):
            module.weight.copy_(round_rows(module.weight))
            module.register_forward_pre_hook(lambda _, inputs: round_rows(inputs[0]))
    logprobs: list[float] = []
    for ids in map(torch.tensor, windows):
        logits = model(ids[None], use_cache=False).logits[0, :-1]
        logprobs += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").neg().tolist()
    return logprobs


def perplexity_of(logprobs: list[float]) -> float:
    return math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GFDL-1.3"))
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    args = parser.parse_args()

    text = " ".join(args.text.read_text().split())  # where a file wraps its lines cannot be predicted
    with tempfile.TemporaryDirectory() as scratch:

        def start(*flags: str) -> Daemon:
            arguments = [args.model, "--device", args.device, "--dtype", "bfloat16", *flags]
            return Daemon(args.build_dir, arguments, Path(scratch) / "log")

        with start() as daemon:
            tokens = daemon.post("/tokenize", {"prompt": text}).json()["tokens"]
            windows = [tokens[first : first + args.window] for first in range(0, len(tokens), args.window)]
            baseline = perplexity_of(score(daemon, windows))
        print(f"{'bfloat16':12} {baseline:.3f} over {len(tokens) - len(windows)} tokens", flush=True)
        for variant in args.only:
            if variant in FLAGS:
                with start(*FLAGS[variant]) as daemon:
                    perplexity = perplexity_of(score(daemon, windows))
            else:
                perplexity = perplexity_of(score_emulated(args.model, windows))
            print(f"{variant:12} {perplexity:.3f} ({perplexity / baseline - 1:+.2%})", flush=True)


if __name__ == "__main__":
    main()
