"""Our grammars as a Python object, through the program built from tests/text/grammar_driver.c."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from support.tokenizer_driver import TokenizerDriver

SCHEMA, REGEX, CHOICE = 1, 2, 3


class Grammars:
    """Encodes and decodes with `tokenizers`. A refusal raises TokenizerError."""

    def __init__(self, build_dir: Path, folder: Path) -> None:
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.driver = TokenizerDriver(build_dir, "text_grammar_driver")
        self.driver.ask(load=str(folder))

    def accepts(self, kind: int, value: Any, texts: list[str], **options: int) -> list[bool]:
        replies = [self.tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        verdicts: list[bool] = self.driver.ask(kind=kind, value=value, replies=replies, **options)["verdicts"]
        return verdicts

    def samples(self, kind: int, value: Any, count: int, **options: int) -> list[str]:
        """Those of `count` random walks that came to an end."""
        walks = self.driver.ask(kind=kind, value=value, samples=count, **options)["samples"]
        return [self.tokenizer.decode(ids, skip_special_tokens=False) for ids in walks if ids is not None]
