"""Other people's servers, for as long as a test needs them."""

import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import environ
from pathlib import Path

from support.daemon import wait_until


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def listening(command: Sequence[object], port: int, log: Path, env: Mapping[str, str] | None = None) -> Iterator[None]:
    def accepts() -> bool:
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with log.open("wb") as out:
        process = subprocess.Popen(
            [str(part) for part in command], stdout=out, stderr=out, env={**environ, **(env or {})}
        )
    try:
        wait_until(accepts, f"{command[0]} to listen", 120)
        yield
    finally:
        process.terminate()
        process.wait(60)
