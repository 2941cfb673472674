"""Our tokenizer as a Python object, through the program built from tests/text/tokenizer_driver.c."""

import json
import subprocess
from pathlib import Path
from typing import Any


class TokenizerError(Exception):
    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = status


class TokenizerDriver:
    def __init__(self, build_dir: Path, program: str = "text_tokenizer_driver") -> None:
        self.process = subprocess.Popen([build_dir / "tests" / program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, **request: Any) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, "the driver died"
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise TokenizerError(reply["status"], reply["error"])
        return reply

    def load(self, folder: Path) -> dict[str, Any]:
        return self.ask(load=str(folder))

    def encode(self, text: str, **options: Any) -> list[int]:
        ids: list[int] = self.ask(encode=[text], **options)["ids"][0]
        return ids

    def close(self) -> None:
        self.process.communicate()
        assert self.process.returncode == 0
