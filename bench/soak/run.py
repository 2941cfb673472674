"""The mix of requests, and what became of each."""

import asyncio
import random
import time
from collections import Counter
from typing import Any

from bench.process import is_idle, memory_mb
from bench.soak.cases import Case, Choice, WrongReply, check, largest_drift, make_cases
from bench.soak.clients import GrpcClient, HttpClient, Refused
from support.daemon import Daemon, wait_until

N_CASES = 200
CANCELLED_SHARE, DEADLINE_SHARE, INVALID_SHARE = 0.1, 0.1, 0.01
LOST_SECONDS = 120
MAX_FAULTS = 20


class Soak:
    def __init__(self, daemon: Daemon, seed: int, tolerance: float) -> None:
        self.daemon, self.tolerance = daemon, tolerance
        self.rng = random.Random(seed)
        self.cases = make_cases(daemon, self.rng, N_CASES)
        self.latencies: dict[int, float] = {}  # moving means in seconds, by max_tokens
        self.n_sent = 0
        self.drift = 0.0
        self.outcomes: Counter[str] = Counter()
        self.faults: list[str] = []
        self.memory_mb: list[float] = []

    def vary(self, case: Case) -> dict[str, Any]:
        """In ways that leave each choice as it is. Salts make the cache miss and evict."""
        return case.fields | {
            "n": self.rng.choice((1, 1, 1, 1, 1, 2)),
            "priority": self.rng.randrange(3),
            "cache_salt": str(self.rng.randrange(1000) if self.rng.random() < 0.05 else 0),
        }

    async def attempt(self, fields: dict[str, Any], choices: list[Choice]) -> str:
        usual = self.latencies.get(fields["max_tokens"], 0.05)
        fate, protocol = self.rng.random(), self.rng.choice(("grpc", "events", "json"))
        cancel_after = self.rng.uniform(0, 1.2) * usual if fate < CANCELLED_SHARE else None
        deadline = self.rng.uniform(0.7, 1.3) * usual if fate > 1 - DEADLINE_SHARE else None
        if protocol == "grpc":
            request, patience = self.grpc.generate(fields, choices, deadline), cancel_after
        else:
            request, patience = self.http.generate(fields, choices, protocol == "events"), cancel_after or deadline
        start = time.perf_counter()
        try:
            await asyncio.wait_for(request, patience or LOST_SECONDS)
        except Refused:
            return "refused"
        except asyncio.TimeoutError:
            if not cancel_after and not deadline:
                raise WrongReply(f"no end after {LOST_SECONDS} s over {protocol}") from None
            return "cancelled" if cancel_after else "past their deadline"
        if not cancel_after and not deadline:
            self.latencies[fields["max_tokens"]] = 0.95 * usual + 0.05 * (time.perf_counter() - start)
        return "completed"

    async def send_one(self) -> None:
        case, is_valid = self.rng.choice(self.cases), self.rng.random() >= INVALID_SHARE
        fields = self.vary(case) | ({} if is_valid else {"top_p": 2})
        choices = [Choice() for _ in range(fields["n"])]
        try:
            outcome = await self.attempt(fields, choices)
            if outcome == ("refused" if is_valid else "completed"):
                raise WrongReply(f"wrongly {outcome}")
            self.drift = max(self.drift, *(largest_drift(case, choice) for choice in choices))
            followed = [check(case, choice, outcome == "completed", self.tolerance) for choice in choices]
            self.outcomes[outcome if all(followed) else "ended after a near tie"] += 1
        except (WrongReply, OSError, EOFError, ValueError) as error:
            self.faults.append(f"{error!r} for {fields}")

    async def keep_sending(self, n_requests: int, end: float) -> None:
        while self.n_sent < n_requests and time.monotonic() < end and len(self.faults) < MAX_FAULTS:
            self.n_sent += 1
            if self.n_sent % 50 == 0:
                self.memory_mb.append(memory_mb(self.daemon, "RssAnon"))
            await self.send_one()

    async def run(self, n_requests: int, seconds: float, concurrency: int) -> None:
        self.grpc, self.http = GrpcClient(self.daemon), HttpClient(self.daemon)
        end = time.monotonic() + seconds
        await asyncio.gather(*(self.keep_sending(n_requests, end) for _ in range(concurrency)))
        # With the connections still open, so that closing them cannot clear up what a cancellation left.
        try:
            await asyncio.to_thread(wait_until, lambda: is_idle(self.daemon), "no request and no page to be left")
        except TimeoutError as error:
            self.faults.append(str(error))
        self.http.close()
        await self.grpc.channel.close()
