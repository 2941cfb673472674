"""Small tokenizers with the pipelines that the model families publish, trained on the spot by `tokenizers`.

`write_tokenizer("llama3", folder)` makes a folder that both transformers and paged load.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers, trainers

from support.sample_text import training_text

Json = dict[str, Any]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SYMBOLS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3_WORDS = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|" + SYMBOLS_AND_SPACES
QWEN_WORDS = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|" + SYMBOLS_AND_SPACES
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def sequence(key: str, *stages: Json) -> Json:
    return {"type": "Sequence", key: list(stages)}


def byte_level(use_regex: bool = True, add_prefix_space: bool = False) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def split(pattern: str, behavior: str = "Isolated", invert: bool = False, kind: str = "Regex") -> Json:
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def replace(pattern: str, content: str, kind: str = "String") -> Json:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def metaspace(scheme: str, splits: bool) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits}


def added_token(content: str, **flags: bool) -> Json:
    unset = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": 0, "content": content, **unset, **flags}


def split_then_bytes(pattern: str) -> Json:
    return sequence("pretokenizers", split(pattern), byte_level(use_regex=False))


UNMARK = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
UNMARK_AND_STRIP = sequence("decoders", *UNMARK, {"type": "Strip", "content": " ", "start": 1, "stop": 0})
BYTE_FALLBACK = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}


@dataclass(frozen=True)
class Family:
    tokenizer_class: str
    special: list[str]  # the first is EOS
    bos: str | None = None  # the post-processor adds it
    plain: list[str] = field(default_factory=list)  # added tokens that are not special
    normalizer: Json | None = None
    pre_tokenizer: Json | None = None
    decoder: Json = field(default_factory=byte_level)
    model: Json = field(default_factory=dict)


FAMILIES = {
    "gpt2": Family("GPT2Tokenizer", ["<|endoftext|>"], pre_tokenizer=byte_level()),
    "smollm2": Family(
        "PreTrainedTokenizerFast",
        ["<|im_end|>", "<|im_start|>", "<|endoftext|>"],
        pre_tokenizer=sequence("pretokenizers", {"type": "Digits", "individual_digits": True}, byte_level()),
    ),
    "llama2": Family(
        "PreTrainedTokenizerFast",
        ["</s>", "<s>", "<unk>"],
        bos="<s>",
        normalizer=sequence("normalizers", {"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")),
        decoder=UNMARK_AND_STRIP,
        model=BYTE_FALLBACK,
    ),
    "llama3": Family(
        "PreTrainedTokenizerFast",
        ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"],
        bos="<|begin_of_text|>",
        pre_tokenizer=split_then_bytes(LLAMA3_WORDS),
        model={"ignore_merges": True},
    ),
    "mistral": Family(
        "LlamaTokenizer",
        ["</s>", "<s>", "<unk>", "[INST]", "[/INST]"],
        bos="<s>",
        pre_tokenizer=metaspace("first", splits=False),
        decoder=UNMARK_AND_STRIP,
        model=BYTE_FALLBACK,
    ),
    "tekken": Family(
        "PreTrainedTokenizerFast",
        ["</s>", "<s>", "[INST]", "[/INST]"],
        bos="<s>",
        pre_tokenizer=split_then_bytes(TEKKEN_WORDS),
        model={"ignore_merges": True},
    ),
    "qwen": Family(
        "Qwen2Tokenizer",
        ["<|im_end|>", "<|im_start|>", "<|endoftext|>"],
        plain=["<tool_call>", "</tool_call>", "<think>", "</think>"],
        normalizer={"type": "NFC"},
        pre_tokenizer=split_then_bytes(QWEN_WORDS),
    ),
    "gemma3": Family(
        "GemmaTokenizer",
        ["<eos>", "<bos>", "<unk>", "<pad>", "<mask>", "<start_of_turn>", "<end_of_turn>"],
        bos="<bos>",
        plain=["<div>", "\n", "\n\n", "\n\n\n", "▁▁", "▁▁▁"],
        normalizer=replace(" ", "▁"),
        pre_tokenizer=split(" ", "MergedWithPrevious", kind="String"),
        decoder=sequence("decoders", *UNMARK),
        model=BYTE_FALLBACK,
    ),
}


def bos_template(bos: str, bos_id: int) -> Json:
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}},
    }


def learn_vocabulary(family: Family, vocab_size: int, corpus: Iterable[str]) -> Json:
    untrained = {"normalizer": family.normalizer, "pre_tokenizer": family.pre_tokenizer}
    options: Json = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    if family.model.get("byte_fallback"):
        # As in SentencePiece: learn from words, keep the special and byte tokens in the vocabulary itself, and leave
        # rare characters to the byte tokens.
        untrained["pre_tokenizer"] = sequence("pretokenizers", metaspace("never", False), split("▁*[^▁]*"))
        byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
        options = {"special_tokens": family.special + byte_tokens, "limit_alphabet": vocab_size // 8}
    tokenizer = Tokenizer.from_str(json.dumps({**untrained, "model": {"type": "BPE", "vocab": {}, "merges": []}}))
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=vocab_size, show_progress=False, **options))
    model: Json = json.loads(tokenizer.to_str())["model"]
    return model


def train(name: str, vocab_size: int = 1200, corpus: Iterable[str] | None = None) -> Tokenizer:
    """Added tokens may follow the `vocab_size` learned ones."""
    family = FAMILIES[name]
    description = {
        "added_tokens": [added_token(text, special=text in family.special) for text in family.special + family.plain],
        "normalizer": family.normalizer,
        "pre_tokenizer": family.pre_tokenizer,
        "decoder": family.decoder,
        "model": learn_vocabulary(family, vocab_size, corpus or training_text()) | family.model,
    }
    if family.bos:
        bos_id = Tokenizer.from_str(json.dumps(description)).token_to_id(family.bos)
        assert bos_id is not None
        description["post_processor"] = bos_template(family.bos, bos_id)
    return Tokenizer.from_str(json.dumps(description))


def write_tokenizer(name: str, folder: Path, vocab_size: int = 1200, corpus: Iterable[str] | None = None) -> Tokenizer:
    family = FAMILIES[name]
    tokenizer = train(name, vocab_size, corpus)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": family.tokenizer_class, "bos_token": family.bos, "eos_token": family.special[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer
