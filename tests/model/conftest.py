"""Fixtures for comparing with transformers, on the device that --device names."""

import functools
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

from support.checkpoints import SPECS, write_checkpoint


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """A test that takes `dtype` runs in each type that the device computes in."""
    if "dtype" in metafunc.fixturenames:
        on_gpu = metafunc.config.getoption("--device") == "cuda"
        metafunc.parametrize("dtype", ["bfloat16", "float16"] if on_gpu else ["float32"])


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> str:
    return pytestconfig.getoption("--device")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory: pytest.TempPathFactory, device: str) -> Callable[[str], Path]:
    """`checkpoint(name)` is the folder of that entry of SPECS. Copy it before changing it."""

    @functools.cache
    def write(name: str) -> Path:
        if SPECS[name].outliers and device == "cpu":
            pytest.skip("only a GPU is quick enough for this checkpoint")
        return write_checkpoint(SPECS[name], tmp_path_factory.mktemp(name), device)

    return write


@pytest.fixture
def last_words(paged: Callable[..., subprocess.CompletedProcess[str]]) -> Callable[..., str]:
    """`last_words(folder, *flags)` is the message of a daemon that must refuse to start."""

    def run(folder: Path, *flags: object) -> str:
        result = paged("serve", folder, "--port", 0, "--device", "cpu", *flags)
        assert result.returncode == 1, result.stderr
        return result.stderr.splitlines()[-1]

    return run
