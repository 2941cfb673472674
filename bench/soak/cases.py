"""Requests whose right replies are known, from having run alone on the idle daemon."""

import random
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from support.daemon import Daemon

N_ALTERNATIVES = 20
WORDS = ["page", "pool", "cache", "token", "stream", "step", "über", "世界"]


@dataclass
class Choice:
    """What has arrived so far."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    finish_reason: str = ""


@dataclass
class Case:
    fields: dict[str, Any]  # of a GenerateRequest
    right: Choice
    alternatives: list[dict[int, float]]  # for each token, the likeliest ids with their log probabilities


class WrongReply(Exception):
    pass


def largest_drift(case: Case, got: Choice) -> float:
    """Of the log probabilities, while the tokens agree."""
    pairs = zip(got.token_ids, case.right.token_ids, got.logprobs, case.right.logprobs, strict=False)
    return max((abs(a - b) for _, _, a, b in takewhile(lambda row: row[0] == row[1], pairs)), default=0)


def check(case: Case, got: Choice, is_whole: bool, tolerance: float) -> bool:
    """Returns False if the reply took the other side of a near tie, after which its tokens cannot be compared."""
    right = case.right
    if len(got.token_ids) > len(right.token_ids):
        raise WrongReply(f"too many tokens: {got}")
    if is_whole and (len(got.token_ids), got.finish_reason) != (len(right.token_ids), right.finish_reason):
        raise WrongReply(f"{got} does not end as {right} does")
    for at, token in enumerate(got.token_ids):
        logprob = case.alternatives[at].get(token, float("-inf"))
        if not right.logprobs[at] - logprob <= tolerance:
            raise WrongReply(f"token {at} is {token}, not {right.token_ids[at]} of {case.alternatives[at]}")
        if got.logprobs and not abs(got.logprobs[at] - logprob) <= tolerance:
            raise WrongReply(f"token {at} has the log probability {got.logprobs[at]}, not {logprob}")
        if token != right.token_ids[at]:
            return False
    if got.text != (right.text if is_whole else right.text[: len(got.text)]):
        raise WrongReply(f"the text is {got.text!r}, not {right.text!r}")
    return True


def random_prompt(rng: random.Random, info: Any, prefixes: list[list[int]]) -> dict[str, Any]:
    text = " ".join(rng.choices(WORDS, k=rng.randint(2, 6)))
    kind = rng.randrange(4)
    if kind == 0 and info.has_chat_template:
        return {"messages": [{"role": "user", "content": text}]}
    if kind == 1 and info.has_tokenizer:
        return {"prompt": text}
    tail = [rng.randrange(info.vocab_size) for _ in range(rng.randint(1, 40))]
    return {"prompt_token_ids": rng.choice(prefixes) + tail}


def solve(daemon: Daemon, fields: dict[str, Any]) -> Case:
    reply = daemon.generate(**fields, logprobs=N_ALTERNATIVES, cache_salt="alone")
    scores = [score for response in reply.responses for score in response.logprobs]
    right = Choice(reply.token_ids, [score.logprob for score in scores], reply.text, reply.finish_reason)
    assert len(right.token_ids) == len(scores) == fields["max_tokens"]
    alternatives = [{top.token_id: top.logprob for top in (score, *score.top_logprobs)} for score in scores]
    return Case(fields, right, alternatives)


def make_cases(daemon: Daemon, rng: random.Random, count: int) -> list[Case]:
    info = daemon.inference.Info(daemon.pb.InfoRequest())
    prefixes = [[rng.randrange(info.vocab_size) for _ in range(size)] for size in (0, 0, 16, 63, 64, 130, 260)]
    greedy = {"temperature": 0, "ignore_eos": True}
    return [
        solve(daemon, random_prompt(rng, info, prefixes) | greedy | {"max_tokens": rng.choice((1, 2, 3, 5, 8, 20))})
        for _ in range(count)
    ]


def judge_variety(cases: list[Case]) -> tuple[str, bool]:
    """Replies that are all alike would not show one that reached the wrong client."""
    n_distinct = len({tuple(case.right.token_ids) for case in cases})
    return f"{len(cases)} requests have {n_distinct} different right replies", n_distinct > len(cases) / 4
