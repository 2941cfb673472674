"""Our tokenizer as a Python object, through the program built from tests/text/tokenizer_driver.c."""

from pathlib import Path
from typing import Any

from support.driver import Driver


class TokenizerError(Exception):
    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = status


class TokenizerDriver(Driver):
    def __init__(self, build_dir: Path, program: str = "text_tokenizer_driver") -> None:
        super().__init__(build_dir, program)

    def ask(self, **request: Any) -> dict[str, Any]:
        reply = self.exchange(request)
        if "error" in reply:
            raise TokenizerError(reply["status"], reply["error"])
        return reply

    def load(self, folder: Path) -> dict[str, Any]:
        return self.ask(load=str(folder))

    def encode(self, text: str, **options: Any) -> list[int]:
        ids: list[int] = self.ask(encode=[text], **options)["ids"][0]
        return ids
