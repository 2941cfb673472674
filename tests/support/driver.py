"""A program built from tests/LAYER/NAME_driver.c, which answers each line of JSON with another."""

import json
import subprocess
from pathlib import Path
from typing import Any


class Driver:
    def __init__(self, build_dir: Path, program: str) -> None:
        self.process = subprocess.Popen([build_dir / "tests" / program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"the driver died on {request!s:.10000}"
        reply: dict[str, Any] = json.loads(line)
        return reply

    def close(self) -> None:
        self.process.communicate()
        assert self.process.returncode == 0
