"""Compares greedy continuations with transformers.

transformers reads each prompt together with our continuation, so one pass scores every position, and a tie that
rounding broke the other way does not spoil the positions after it.
"""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from support.daemon import Daemon, Generation

FLOAT32_TOLERANCE = 1e-3  # on any one logprob; the order of summation alone gives about 1e-5
N_TOP = 5


@dataclass
class Continuation:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    # (position, token, logprob): how likely that token is to stand at that position of prompt + tokens
    scores: list[tuple[int, int, float]] = field(default_factory=list)
    cached_tokens: int = 0


def random_prompts(lengths: Iterable[int], vocab_size: int, seed: int = 0) -> list[list[int]]:
    rng = random.Random(seed)
    return [[rng.randrange(vocab_size) for _ in range(length)] for length in lengths]


def continuation_of(prompt: list[int], generation: Generation) -> Continuation:
    scores = []
    for kind, start in (("prompt_logprobs", 1), ("logprobs", len(prompt))):
        entries = [entry for response in generation.responses for entry in getattr(response, kind)]
        for position, entry in enumerate(entries, start):
            scores += [(position, scored.token_id, scored.logprob) for scored in (entry, *entry.top_logprobs)]
    return Continuation(prompt, generation.token_ids, scores, generation.usage.cached_tokens)


def continue_greedily(daemon: Daemon, prompts: Sequence[list[int]], n_new: int, **fields: Any) -> list[Continuation]:
    """Sends all the prompts at once, over gRPC."""
    fields = {"max_tokens": n_new, "temperature": 0, "ignore_eos": True, "logprobs": N_TOP} | fields
    requests = [daemon.pb.GenerateRequest(prompt_token_ids=prompt, **fields) for prompt in prompts]
    streams = [daemon.inference.Generate(request, timeout=300) for request in requests]
    results = [continuation_of(p, Generation(list(stream))) for p, stream in zip(prompts, streams, strict=True)]
    assert [len(result.tokens) for result in results] == [n_new] * len(prompts)
    return results


def root_mean_square(values: Any) -> float:
    return math.sqrt(values.square().mean().item())


def upper_quartile(values: Any) -> float:
    return float(values.abs().quantile(0.75))


def largest(values: Any) -> float:
    return float(values.abs().max())


class Reference:
    """A checkpoint in transformers. `dtype` is the daemon's, and decides how close it must come."""

    def __init__(self, folder: Path, dtype: str = "float32", device: str = "cpu") -> None:
        import torch
        from transformers import AutoModelForCausalLM

        def load(name: str) -> Any:
            model, report = AutoModelForCausalLM.from_pretrained(
                folder, dtype=getattr(torch, name), output_loading_info=True
            )
            assert not report["missing_keys"], "transformers made up some of the weights"
            return model.to(device)

        torch.set_num_threads(1)  # its idle threads spin, and tests run side by side
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new length
        self._exact = load("float32")
        self._rounded = None if dtype == "float32" else load(dtype)

    @staticmethod
    def _score(model: Any, continuations: Sequence[Continuation]) -> tuple[Any, Any]:
        """The model's own values for the scores, and how far each chosen token falls short of its best."""
        import torch

        values, shortfalls = [], []
        for item in continuations:
            with torch.no_grad():
                ids = torch.tensor([item.prompt + item.tokens[:-1]], device=model.device)
                logprobs = model(input_ids=ids, use_cache=False).logits[0].float().log_softmax(-1).cpu()
            positions, tokens, _ = zip(*item.scores, strict=True)
            values.append(logprobs[torch.tensor(positions) - 1, torch.tensor(tokens)])
            choices = logprobs[len(item.prompt) - 1 :]
            shortfalls.append(choices.amax(-1) - choices[torch.arange(len(item.tokens)), torch.tensor(item.tokens)])
        return torch.cat(values), torch.cat(shortfalls)

    def errors(self, continuations: Sequence[Continuation]) -> Any:
        """Our logprobs less those of float32."""
        return self._ours(continuations) - self._score(self._exact, continuations)[0]

    @staticmethod
    def _ours(continuations: Sequence[Continuation]) -> Any:
        import torch

        return torch.tensor([logprob for item in continuations for _, _, logprob in item.scores])

    def check(self, continuations: Sequence[Continuation], greedy: bool = True) -> None:
        """In float32 every logprob must match. In a narrower type, our error against float32 may be twice that of
        transformers in that type. A greedy token is the likeliest, but for ties within that error.

        Rounding also makes a few tokens choose other experts, and different ones here and there. Those are far off, so
        a mixture of experts in a narrower type is judged by the upper quartile."""
        exact, shortfalls = self._score(self._exact, continuations)
        errors = self._ours(continuations) - exact
        has_outliers = self._rounded and hasattr(self._exact.config, "num_experts_per_tok")
        typical, extreme = (upper_quartile, upper_quartile) if has_outliers else (root_mean_square, largest)
        tolerance = FLOAT32_TOLERANCE
        if self._rounded:
            their_errors = self._score(self._rounded, continuations)[0] - exact
            ours, theirs = typical(errors), typical(their_errors)
            print(f"error against float32: {ours:.5f}, transformers {theirs:.5f}, ratio {ours / theirs:.2f}")
            assert ours <= 2 * theirs, f"a typical error of {ours:.3g}, against transformers' {theirs:.3g}"
            tolerance = 4 * extreme(their_errors)  # extremes vary more than means do
        worst = extreme(errors)
        assert worst <= tolerance, f"a logprob is off by {worst:.3g}, more than {tolerance:.3g}"
        shortfall = extreme(shortfalls) if greedy else 0
        assert shortfall <= tolerance, f"a token trails the likeliest by {shortfall:.3g}"
