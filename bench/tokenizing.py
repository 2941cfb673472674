"""Loading and encoding on one thread, against `tokenizers`, in CPU time. Fails if we are slower or give other ids.

    PYTHONPATH=tests python -m bench.tokenizing [MODEL_FOLDER...]

Measures the folders given, tokenizers trained with the pipelines of four families, and two large synthetic ones.
"""

import os
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from bench.arguments import new_parser
from bench.synthetic_tokenizer import write_synthetic_tokenizer
from support.sample_text import PROSE
from support.tokenizer_driver import TokenizerDriver
from support.tokenizer_families import write_tokenizer

ROUNDS = 3


def python_source(pattern: str) -> str:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob(pattern))
    return "".join(path.read_text(encoding="utf-8") for path in paths)


def pieces(text: str, size: int) -> list[str]:
    return [text[start : start + size] for start in range(0, len(text), size)]


def workloads() -> dict[str, list[str]]:
    """English and code come from Python's own manual and library."""
    return {
        "English": pieces("".join(topics.values())[:300_000], 4000),
        "code": pieces(python_source("[a-c]*.py")[:300_000], 4000),
        "many scripts": [PROSE * 4] * 30,
        "100,000 letters": ["a" * 100_000],
        "100,000 spaces": [" " * 100_000],
        "100,000 newlines": ["\n" * 100_000],
    }


def generated_folders(root: Path) -> Iterator[Path]:
    corpus = (python_source("[d-t]*.py") + PROSE * 4).splitlines(keepends=True)
    for family in ["llama2", "llama3", "qwen", "gemma3"]:
        write_tokenizer(family, root / family, 32_000, corpus)
        yield root / family
    for size in [128_256, 262_144]:
        write_synthetic_tokenizer(root / f"synthetic-{size}", size)
        yield root / f"synthetic-{size}"


def time_reference(reference: Tokenizer, texts: list[str]) -> tuple[float, list[list[int]]]:
    start = time.process_time()
    encodings = reference.encode_batch_fast(texts)  # its quickest call: no offsets
    return time.process_time() - start, [encoding.ids for encoding in encodings]


def compare(ours: TokenizerDriver, folder: Path) -> Iterator[tuple[str, float, float]]:
    """Yields each task with our seconds and theirs."""
    start = time.process_time()
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    yield "load", ours.load(folder)["seconds"], time.process_time() - start
    for name, texts in workloads().items():
        our_times, their_times = [], []
        for _ in range(ROUNDS):
            seconds, ids = time_reference(reference, texts)
            reply = ours.ask(encode=texts)
            if reply["ids"] != ids:
                sys.exit(f"{folder}: the ids differ on {name}")
            our_times.append(reply["seconds"])
            their_times.append(seconds)
        yield f"{name}, {len(''.join(texts).encode()) // 1000} kB", min(our_times), min(their_times)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    ratios = []
    with tempfile.TemporaryDirectory() as root, closing(TokenizerDriver(arguments.build_dir)) as ours:
        for folder in [*arguments.folders, *generated_folders(Path(root))]:
            print(f"{folder.name:<42} {'paged':>9} {'tokenizers':>12}")
            for task, our_seconds, their_seconds in compare(ours, folder):
                ratios.append(their_seconds / our_seconds)
                print(f"  {task:<40} {our_seconds * 1e3:6.1f} ms {their_seconds * 1e3:9.1f} ms {ratios[-1]:6.1f}x")
    if min(ratios) < 1:
        sys.exit("slower than tokenizers")


if __name__ == "__main__":
    main()
