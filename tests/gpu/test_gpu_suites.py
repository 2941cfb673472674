"""The C suites on a GPU in each type and back end, and the GPU code under compute-sanitizer."""

import os
import shutil
import subprocess

import pytest

from support.checkpoints import SPECS, VOCAB_SIZE, write_checkpoint
from support.parity import random_prompts

DEVICE_SUITES = [
    f"device_test_{name}" for name in ("chain", "experts", "linear", "memory", "rows", "sample", "store_kv")
]
SUITES = [
    *((suite, "auto") for suite in DEVICE_SUITES),
    *(("attention_test_attention", b) for b in ("native", "cudnn")),
]


@pytest.fixture(autouse=True)
def _needs_a_gpu(pytestconfig):
    if pytestconfig.getoption("--device") != "cuda":
        pytest.skip("needs a GPU: pass --device cuda")


@pytest.fixture
def memcheck():
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    # One test asks for too much memory on purpose, and the libraries probe for features by failing.
    return ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]


def run(command, text="", **env):
    result = subprocess.run(
        [str(part) for part in command],
        input=text,
        env={**os.environ, "PD_TEST_DEVICE": "cuda", **env},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("suite", "backend"), SUITES)
def test_suite(build_dir, suite, backend, dtype):
    run([build_dir / "tests" / suite], PD_TEST_DTYPE=dtype, PD_TEST_ATTENTION=backend)


@pytest.mark.parametrize(("suite", "backend"), SUITES)
def test_suite_under_memcheck(memcheck, build_dir, suite, backend):
    assert "ERROR SUMMARY: 0 errors" in run([*memcheck, build_dir / "tests" / suite], PD_TEST_ATTENTION=backend)


@pytest.mark.parametrize("backend", ["native", "cudnn"])
@pytest.mark.parametrize("name", ["llama3", "gemma3", "gpt2", "qwen3-moe"])
def test_whole_steps_under_memcheck(memcheck, build_dir, tmp_path, name, backend):
    folder = write_checkpoint(SPECS[name], tmp_path, "cuda")
    prompts = "".join(" ".join(map(str, prompt)) + "\n" for prompt in random_prompts([1, 300, 64, 65, 7], VOCAB_SIZE))
    driver = [build_dir / "tests/model_step_driver", folder, "cuda", "bfloat16", backend, 4096, 4]
    assert "ERROR SUMMARY: 0 errors" in run([*memcheck, *driver], prompts)
