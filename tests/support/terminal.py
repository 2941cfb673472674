"""Runs a program on a pseudo-terminal, as a user at a keyboard would."""

import os
import re
import select
import subprocess
import termios
import time
from collections.abc import Mapping, Sequence

from support.daemon import SANITIZER_REPORT, wait_until


class Terminal:
    def __init__(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        self._master, self._slave = os.openpty()
        self.settings_before = self.settings()
        self.output = b""
        self._matched = 0
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            stdin=self._slave,
            stdout=self._slave,
            stderr=self._slave,
            env={**os.environ, "TERM": "xterm", "NO_COLOR": "", **(env or {})},
        )

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    def settings(self) -> list[object]:
        return termios.tcgetattr(self._master)

    def _read(self, seconds: float) -> bool:
        ready = bool(select.select([self._master], [], [], seconds)[0])
        if ready:
            self.output += os.read(self._master, 65536)
        return ready

    def expect(self, pattern: str, seconds: float = 30) -> None:
        """Waits for output that matches, after whatever matched before."""
        deadline = time.monotonic() + seconds
        while not (found := re.compile(pattern.encode()).search(self.output, self._matched)):
            assert time.monotonic() < deadline, f"no {pattern!r} in {self.output[self._matched :]!r}"
            self._read(0.1)
        self._matched = found.end()

    def type(self, keys: str) -> None:
        os.write(self._master, keys.encode())

    def type_at_prompt(self, keys: str) -> None:
        """Waits until a line editor has shown its prompt and is asleep in its read."""
        self.expect(r"(>>>|\.\.\.) $")
        wait_until(self._is_asleep, "the line editor")
        self.type(keys)

    def _is_asleep(self) -> bool:
        with open(f"/proc/{self.process.pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] == "S"

    def wait(self, seconds: float = 30) -> int:
        wait_until(lambda: not self._read(0) and self.process.poll() is not None, "the program's end", seconds)
        while self._read(0):
            pass
        assert not SANITIZER_REPORT.search(self.output.decode(errors="replace")), self.output.decode(errors="replace")
        return self.process.returncode
