"""A byte-level BPE tokenizer of any size, so that a model with dummy weights streams text as a real one does.

    python -m bench.synthetic_tokenizer FOLDER 128256

Ids 0 to 255 are the bytes and the last two are BOS and EOS. The others are made-up words with a leading space, each of
which encodes to its own id, so a prompt of N words has N tokens. It needs only the standard library.
"""

import argparse
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

BOS, EOS = "<|begin_of_text|>", "<|end_of_text|>"
CONSONANTS, VOWELS = "tnsrlmdkpbgvfhz", "aeiou"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_alphabet() -> list[str]:
    """The character that byte-level BPE writes for each byte."""
    stand_ins = map(chr, itertools.count(0x100))
    return [chr(byte) if byte != 0x20 and chr(byte).isprintable() else next(stand_ins) for byte in range(256)]


def words() -> Iterator[str]:
    """Shortest first, so that each is an earlier word and one more letter."""
    for length in itertools.count(1):
        for letters in itertools.product(*(VOWELS if i % 2 else CONSONANTS for i in range(length))):
            yield "".join(letters)


def byte_level_bpe(tokens: Sequence[str], special_tokens: Sequence[str]) -> dict[str, Any]:
    """A tokenizer.json of the bytes, then `tokens`, each an earlier one and a letter, then the special tokens."""
    vocabulary = [*byte_alphabet(), *tokens]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": text, **flags} for i, text in enumerate(special_tokens, len(vocabulary))],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(vocabulary)},
            "merges": [f"{token[:-1]} {token[-1]}" for token in tokens],
        },
    }


def synthetic_tokenizer(vocab_size: int) -> dict[str, Any]:
    alphabet = byte_alphabet()
    n_words = vocab_size - len(alphabet) - 2
    if n_words < 0:
        raise ValueError("the vocabulary needs room for the 256 bytes, BOS and EOS")
    return byte_level_bpe([alphabet[ord(" ")] + word for word in itertools.islice(words(), n_words)], [BOS, EOS])


def write_synthetic_tokenizer(folder: Path, vocab_size: int) -> None:
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "chat_template": CHAT_TEMPLATE,
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in [("tokenizer.json", synthetic_tokenizer(vocab_size)), ("tokenizer_config.json", config)]:
        (folder / name).write_text(json.dumps(contents, ensure_ascii=False), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("vocab_size", type=int)
    arguments = parser.parse_args()
    write_synthetic_tokenizer(arguments.folder, arguments.vocab_size)


if __name__ == "__main__":
    main()
