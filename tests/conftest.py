"""Options and fixtures for every Python test."""

import os
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from support.daemon import SANITIZER_REPORT, Daemon
from support.protos import Protos, load_protos
from support.scripted_server import ScriptedServer
from support.tiny_model import write_tiny_model

ROOT = Path(__file__).resolve().parent.parent


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")
    parser.addoption("--device", default="cpu", help="passed to every daemon")
    parser.addoption("--attention-backend", default="auto", help="passed to every daemon")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("--full") or "full" in config.getoption("markexpr"):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
    items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session")
def build_dir() -> Path:
    return ROOT / os.environ.get("PAGED_BUILD_DIR", "build")


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """Published configs, templates and traces, which are not ours to redistribute."""
    places = [ROOT.parent / "shared/data", ROOT / "shared/data"]
    if "PAGED_TEST_DATA" in os.environ:
        places = [Path(os.environ["PAGED_TEST_DATA"])]
    for place in places:
        if place.is_dir():
            return place
    pytest.skip(f"no test data in {places[0]}; set PAGED_TEST_DATA")


@pytest.fixture(scope="session")
def pb(build_dir: Path) -> Protos:
    return load_protos(build_dir)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """For `--load-format dummy`. It has a chat template and one token per byte."""
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def paged(build_dir: Path) -> Callable[..., subprocess.CompletedProcess[str]]:
    """`paged("pull", name, env={...}, input="...")` runs a command to its end. `env` adds to the environment."""

    def run(*arguments: object, env: Mapping[str, str] | None = None, input: str = "") -> Any:
        command = [str(part) for part in (build_dir / "bin/paged", *arguments)]
        result = subprocess.run(
            command,
            env={**os.environ, **(env or {})},
            input=input,
            capture_output=True,
            errors="surrogateescape",
            timeout=600,
            check=False,
        )
        assert not SANITIZER_REPORT.search(result.stderr), result.stderr
        return result

    return run


def daemon_starter(
    build_dir: Path, pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., Daemon]]:
    """`serve(model, *flags, env={...})` gives a ready Daemon, which is stopped and checked when the scope ends."""
    presets = [part for flag in ("--device", "--attention-backend") for part in (flag, pytestconfig.getoption(flag))]
    with ExitStack() as daemons:

        def start(model: object, *flags: object, env: Mapping[str, str] | None = None) -> Daemon:
            log_path = tmp_path_factory.mktemp("daemon") / "log"
            return daemons.enter_context(Daemon(build_dir, [model, *presets, *flags], log_path, env))

        yield start


serve = pytest.fixture(daemon_starter, name="serve")
module_serve = pytest.fixture(daemon_starter, name="module_serve", scope="module")
session_serve = pytest.fixture(daemon_starter, name="session_serve", scope="session")


@pytest.fixture(scope="session")
def tiny_daemon(session_serve: Callable[..., Daemon], tiny_model: Path) -> Daemon:
    """One daemon, serving the model "tiny", for all the tests that need no flags of their own."""
    return session_serve(tiny_model, "--load-format", "dummy", "--served-model-name", "tiny")


@pytest.fixture
def scripted(pb: Protos) -> Iterator[ScriptedServer]:
    with ScriptedServer(pb) as server:
        yield server


@pytest.fixture
def refusing_address() -> Iterator[str]:
    """HOST:PORT of a port that is ours, and where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
