"""One request, repeated in waves of changing size among strangers, in a pool so small that requests are preempted."""

import collections
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

from bench.h100.lab import LLAMA, Lab, Result
from support.daemon import Daemon

WAVES = (1, 3, 8, 20, 48, 100)  # repeats, each with about one stranger
POOL_PROMPTS = 24  # the pool's size, in prompts of the repeated request
COLD_SHARE = 0.25


class Crowd:
    def __init__(self, lab: Lab, daemon: Daemon) -> None:
        self._daemon, self._load, self._rng = daemon, lab.sizes.repeated, random.Random(0)
        self._vocab_size = lab.config(LLAMA)["vocab_size"]
        self._prompt = self._tokens(self._load.input_len)
        self._salts = (f"salt {serial}" for serial in itertools.count())

    def _tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(self._vocab_size), k=count)

    def _answer(self, salt: str) -> tuple[bytes, int]:
        """Every token with its logprobs, as they came over the wire, and how much of the prompt was cached."""
        reply = self._daemon.generate(
            prompt_token_ids=self._prompt,
            max_tokens=self._load.output_len,
            ignore_eos=True,
            temperature=1,
            top_p=0.95,
            seed=7,
            logprobs=5,
            cache_salt=salt,
        )
        logprobs = [entry.SerializeToString() for response in reply.responses for entry in response.logprobs]
        if len(logprobs) != self._load.output_len:
            raise RuntimeError(f"{len(logprobs)} of {self._load.output_len} tokens came with logprobs")
        return b"".join(logprobs), reply.usage.cached_tokens

    def _send(self, body: Result) -> None:
        if (response := self._daemon.post("/v1/completions", body)).status != 200:
            raise RuntimeError(response.body.decode())

    def _stranger(self, salt: str) -> Result:
        """Some start as the repeated prompt does, and so leave a part of it in the cache."""
        rng, load = self._rng, self._load
        shared = self._prompt[: rng.randrange(load.input_len)] if salt and rng.random() < 0.5 else []
        prompt = shared + self._tokens(int((2 * load.input_len) ** rng.random()))
        length = rng.randint(1, 3 * load.output_len)
        return {"prompt": prompt, "max_tokens": length, "ignore_eos": True} | ({"cache_salt": salt} if salt else {})

    def wave(self, pool: ThreadPoolExecutor, size: int) -> list[tuple[bytes, int]]:
        answers, strangers = [], []
        for _ in range(size):
            salt = next(self._salts) if self._rng.random() < COLD_SHARE else ""
            if size > 1:
                strangers.append(pool.submit(self._send, self._stranger(salt)))
            answers.append(pool.submit(self._answer, salt))
        for stranger in strangers:
            stranger.result()
        return [answer.result() for answer in answers]


def count_answers(lab: Lab, n_repeats: int, *flags: str) -> Result:
    pool_size = ["--kv-cache-tokens", POOL_PROMPTS * lab.sizes.repeated.input_len]
    with lab.serve_dummy(LLAMA, *pool_size, *flags) as daemon, ThreadPoolExecutor(2 * max(WAVES)) as pool:
        crowd, sizes = Crowd(lab, daemon), itertools.cycle(WAVES)
        answers: list[tuple[bytes, int]] = []
        while len(answers) < n_repeats:
            answers += crowd.wave(pool, min(next(sizes), n_repeats - len(answers)))
        return {
            "repeats": len(answers),
            "distinct": len({logprobs for logprobs, _ in answers}),
            "by_cached_tokens": dict(sorted(collections.Counter(cached for _, cached in answers).items())),
            "preemptions": daemon.metrics()["vllm:num_preemptions_total"],
        }
