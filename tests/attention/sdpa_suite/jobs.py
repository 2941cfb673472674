"""The suite as a list of named jobs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .cases import FEATURES, Case, draw
from .plans import STEPS
from .results import check_case, check_split_qkv

BACKENDS = {"cpu": ["native"], "cuda": ["cudnn"]}
COMBINATIONS = "Seeded combinations"


@dataclass(frozen=True)
class Job:
    name: str
    feature: str
    stage: str  # "forward", "backward" or "plan"
    backend: str
    required: bool  # a refusal is a failure
    check: Callable
    case: Case | None = None


def jobs_for(device, backend, n_combinations):
    def job(feature, stage, number, known, check, case=None):
        name = "-".join([backend, stage, *re.findall(r"[a-z0-9]+", feature.lower()), *number])
        return Job(name, feature, stage, backend, device == "cpu" or (known and backend == "cudnn"), check, case)

    def case_job(feature, number, known, case):
        stage = "backward" if case.backward else "forward"
        return job(feature, stage, [str(number)], known, partial(check_case, case=case), case)

    for feature, passes, *variants in FEATURES:
        for letter in passes:
            for number, options in enumerate(variants):
                case = Case(backward=letter in "bB", **options)
                yield case_job(feature, number, letter.isupper() and number == 0, case)
    yield job("Splitting QKV", "forward", [], True, check_split_qkv)
    yield from (job(step, "plan", [], True, check) for step, check in STEPS.items())
    yield from (case_job(COMBINATIONS, seed, False, draw(seed)) for seed in range(n_combinations))


def all_jobs(device, n_combinations):
    return [job for backend in BACKENDS[device] for job in jobs_for(device, backend, n_combinations)]
