"""Our templates and reply parser, through the program built from tests/text/template_driver.c."""

import json
import subprocess
from pathlib import Path
from typing import Any


class TemplateDriver:
    def __init__(self, build_dir: Path) -> None:
        self.process = subprocess.Popen(
            [build_dir / "tests/text_template_driver"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def ask(self, **request: Any) -> dict[str, Any]:
        """The answer has either "text" or "error". Fields that are None are left out."""
        assert self.process.stdin and self.process.stdout
        given = {key: value for key, value in request.items() if value is not None}
        self.process.stdin.write(json.dumps(given, default=str).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"the driver died on {request}"
        answer: dict[str, Any] = json.loads(line)
        return answer

    def close(self) -> None:
        self.process.communicate()
        assert self.process.returncode == 0
