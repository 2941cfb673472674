"""Damaged and unsupported tokenizers are refused with the file's name and the cause."""

import json
import random
from contextlib import closing

import pytest

from bench.synthetic_tokenizer import synthetic_tokenizer
from support.sample_text import PROSE
from support.tokenizer_driver import TokenizerDriver, TokenizerError
from support.tokenizer_families import FAMILIES, bos_template, byte_level, metaspace, replace, sequence, split

SOUND = synthetic_tokenizer(262)


@pytest.fixture(scope="module")
def ours(build_dir):
    with closing(TokenizerDriver(build_dir)) as driver:
        yield driver


def model(**changes):
    return {"model": SOUND["model"] | changes}


def check_refusal(ours, path, status, cause):
    with pytest.raises(TokenizerError) as refusal:
        ours.load(path.parent)
    assert str(path) in str(refusal.value)
    assert cause in str(refusal.value)
    assert refusal.value.status == status


UNSUPPORTED = {
    "Unigram": model(type="Unigram", vocab=[["a", -1.5]]),
    "WordPiece": {"model": {"vocab": {"a": 0}}},
    "dropout": model(dropout=0.1),
    "end_of_word_suffix": model(end_of_word_suffix="</w>"),
    "continuing_subword_prefix": model(continuing_subword_prefix="##"),
    "normalizer: Precompiled": {"normalizer": sequence("normalizers", {"type": "NFC"}, {"type": "Precompiled"})},
    "stages": {"pre_tokenizer": sequence("pretokenizers", *[split("a")] * 33)},
    "pre_tokenizer: UnicodeScripts": {"pre_tokenizer": {"type": "UnicodeScripts"}},
    "Sideways": {"pre_tokenizer": split("a", "Sideways")},
    "sometimes": {"pre_tokenizer": metaspace("sometimes", True)},
    "intersection": {"pre_tokenizer": split(r"[\p{L}&&[^a]]")},
    "{n,m}+": {"pre_tokenizer": split(r"\p{N}{1,3}+")},
    r"\h": {"pre_tokenizer": split(r"\h+")},
    "option m": {"pre_tokenizer": split("(?m:.)")},
    "post_processor: Other": {"post_processor": {"type": "Other"}},
    "decoder: CTC": {"decoder": {"type": "CTC"}},
    "decoder: Replace": {"decoder": sequence("decoders", byte_level(), replace("ab", "c"))},
}
DAMAGED = {
    '"model" must be an object': {"model": 3},
    "vocab is empty": model(vocab={}),
    "vocab must map": model(vocab={"a": -1}),
    "too large": model(vocab={"a": 2**31}),
    "two tokens have the id 0": model(vocab={"a": 0, "b": 0}, merges=[]),
    '"ab" is not in the vocabulary': model(merges=[["a", "b"]]),
    "merges must list": model(merges=["ab"]),
    'added_tokens: "content"': {"added_tokens": [{"id": 1}]},
    "bad regular expression": {"pre_tokenizer": split("(a")},
    '"type" must be a string': {"normalizer": {}},
    "one character": {"decoder": metaspace("first", True) | {"replacement": ""}},
    "id is not in the vocabulary": {"post_processor": bos_template("<s>", 262)},
}


@pytest.mark.parametrize("cause", UNSUPPORTED | DAMAGED)
def test_description(ours, tmp_path, cause):
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(SOUND | (UNSUPPORTED | DAMAGED)[cause]))
    check_refusal(ours, path, "invalid" if cause in DAMAGED else "unsupported", cause)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "ends early"),
        (json.dumps(SOUND).encode()[:-40], "ends early"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not valid JSON at byte 0"),
        (b'{"model": {"vocab": {"\xff": 0}}}', "not valid UTF-8 at byte 22"),
        (b'{"model": {"vocab": {"\\ud800": 0}, "merges": []}}', "vocab must map"),
        (b'{"model": nul}', "not valid JSON"),
    ],
    ids=range(6),
)
def test_syntax(ours, tmp_path, contents, cause):
    (tmp_path / "tokenizer.json").write_bytes(contents)
    check_refusal(ours, tmp_path / "tokenizer.json", "invalid", cause)


def test_missing_file(ours, tmp_path):
    check_refusal(ours, tmp_path / "tokenizer.json", "not found", "No such file")


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
def test_damaged_configuration(ours, tmp_path, name):
    (tmp_path / "tokenizer.json").write_text(json.dumps(SOUND))
    (tmp_path / name).write_text('{"eos_token": ')
    check_refusal(ours, tmp_path / name, "invalid", "not valid JSON")


def test_a_missing_unknown_token_fails_only_the_texts_that_need_it(ours, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(SOUND | model(unk_token="<unk>") | {"pre_tokenizer": None}))
    ours.load(tmp_path)
    with pytest.raises(TokenizerError, match=r"no token for U\+5929"):
        ours.encode("a天")
    assert ours.encode("ab") == [97, 98]


def mutate(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = mutate(value[key], rng)
        return value
    return rng.choice([None, True, -1, 0, 300, 1.5, "", " ", "\0", "▁", "\\", "[", [], {}, [[]]])


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_random_damage_is_refused_or_harmless(ours, tmp_path, family):
    rng = random.Random(0)
    path = tmp_path / "tokenizer.json"
    sound = SOUND | {name: getattr(family, name) for name in ["normalizer", "pre_tokenizer", "decoder"]}
    sound["post_processor"] = bos_template("<s>", 1)
    n_refused = 0
    for attempt in range(120):
        contents = bytearray(json.dumps(mutate(sound, rng) if attempt % 3 else sound).encode())
        if attempt % 3 == 0:
            contents[rng.randrange(len(contents))] = rng.choice(b'"\\[]{},: 0u\0')
        path.write_bytes(contents)
        try:
            ours.load(tmp_path)
        except TokenizerError as error:
            assert str(path) in str(error)
            n_refused += 1
        else:
            reply = ours.ask(decode=ours.encode(PROSE[-200:]))
            assert "".join(reply["pieces"]) == reply["text"]
    assert 0 < n_refused < 120
