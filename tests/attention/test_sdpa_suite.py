"""Runs the attention library's suite in a process of its own, which a sanitizer's runtime can be loaded into."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


def run_module(module, *arguments, **variables):
    env = os.environ | {"PYTHONPATH": f"{FOLDER.parent}:{FOLDER}"} | variables
    done = subprocess.run([sys.executable, "-m", module, *map(str, arguments)], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sanitizer_variables(build_dir):
    """The runtime has to be loaded before Python, which leaks by design."""
    needs = subprocess.check_output(["ldd", build_dir / "bin/libpaged_attention.so"], text=True)
    runtime = re.search(r"\S*/libasan\.so\S*", needs)
    return {"LD_PRELOAD": runtime[0], "ASAN_OPTIONS": "detect_leaks=0"} if runtime else {}


@pytest.fixture
def run_suite(build_dir, tmp_path, request):
    def run(*arguments):
        results, device = tmp_path / "results.json", request.config.getoption("--device")
        options = ["--build", build_dir, "--device", device, "--workers", 1, "--quiet", "--json", results]
        run_module("sdpa_suite", *options, *arguments, **sanitizer_variables(build_dir))
        return {result["name"]: result["verdict"] for result in json.loads(results.read_text())["results"]}

    return run


def test_features_plans_and_combinations(run_suite, build_dir):
    """The sanitizer's allocator makes PyTorch slow on the features' larger tensors."""
    names = ["seeded", "plan", "splitting", "invariant"] if sanitizer_variables(build_dir) else []
    verdicts = run_suite(*names, "--combinations", 40)
    assert list(verdicts.values()).count("passed") > (20 if names else 100)


@pytest.mark.full
def test_many_combinations(run_suite):
    assert len(run_suite("seeded", "--combinations", 600)) == 600


def test_the_table_shows_refusals_failures_and_gaps(tmp_path):
    def write(name, verdicts):
        common = {"device": "cuda", "backend": "cudnn", "stage": "forward", "identity": "card"}
        results = [common | {"name": job, "feature": job[0], "verdict": verdict} for job, verdict in verdicts.items()]
        (tmp_path / name).write_text(json.dumps({"version": 1, "results": results}))
        return tmp_path / name

    first = write("first", {"a0": "failed", "a1": "passed", "b0": "passed", "b1": "refused", "c0": "failed"})
    second = write("second", {"a0": "passed", "a1": "not run", "d0": "not run", "e0": "refused"})
    assert run_module("sdpa_suite.table", first, second).splitlines()[2:7] == [
        "| a | yes |  |",
        "| b | 1 of 2 |  |",
        "| c | no, **1 failed** |  |",
        "| d | not run |  |",
        "| e | no |  |",
    ]
