"""Our ids and text against those of `tokenizers` and transformers. Set PAGED_TEST_TEXTS for a longer search."""

import copy
import functools
import json
import os
import random
import re
from contextlib import closing
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from bench.synthetic_tokenizer import write_synthetic_tokenizer
from support.sample_text import PROSE, hard_text
from support.tokenizer_driver import TokenizerDriver, TokenizerError
from support.tokenizer_families import (
    FAMILIES,
    UNMARK,
    added_token,
    bos_template,
    byte_level,
    metaspace,
    replace,
    sequence,
    split,
    train,
    write_tokenizer,
)

N_TEXTS = int(os.environ.get("PAGED_TEST_TEXTS", "200"))
BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]


@pytest.fixture(scope="module")
def ours(build_dir):
    with closing(TokenizerDriver(build_dir)) as driver:
        yield driver


@functools.cache
def trained(family):
    return train(family).to_str()


def description(family, **sections):
    return json.loads(trained(family)) | copy.deepcopy(sections)


@pytest.fixture
def load(ours, tmp_path):
    """Loads a description on both sides, and returns the reference."""

    def load_both(described):
        (tmp_path / "tokenizer.json").write_text(json.dumps(described))
        ours.load(tmp_path)
        return Tokenizer.from_file(str(tmp_path / "tokenizer.json"))

    return load_both


def sample_texts(reference, count=N_TEXTS):
    rng = random.Random(1)
    extras = sorted(token.content for token in reference.get_added_tokens_decoder().values())
    return ["", " ", PROSE, *(hard_text(rng, extras) for _ in range(count))]


def check_encoding(ours, reference, texts=None, add_special_tokens=True, special_as_text=False):
    texts = texts or sample_texts(reference)
    reference.encode_special_tokens = special_as_text
    got = ours.ask(encode=texts, add_special_tokens=add_special_tokens, special_as_text=special_as_text)["ids"]
    for text, ids in zip(texts, got, strict=True):
        assert ids == reference.encode(text, add_special_tokens=add_special_tokens).ids, ascii(text[:300])
    reference.encode_special_tokens = False


def check_decoding(ours, reference):
    rng = random.Random(2)
    size = reference.get_vocab_size()
    has_byte_tokens = reference.token_to_id("<0x80>") is not None
    for text in sample_texts(reference, N_TEXTS // 2):
        skip = rng.random() < 0.5
        ids = reference.encode(text).ids
        reply = ours.ask(decode=ids, skip_special_tokens=skip)
        assert reply["text"] == "".join(reply["pieces"]) == reference.decode(ids, skip), ascii(text)

        # What a model with random weights says: broken characters, and ids that have no token.
        ids = [rng.choice([id, id, rng.randrange(300), rng.randrange(size + 50)]) for id in ids[:20]]
        reply = ours.ask(decode=ids, skip_special_tokens=skip)
        assert reply["text"] == reference.decode(ids, skip), ids
        assert has_byte_tokens or "".join(reply["pieces"]) == reply["text"], ids


def check_everything(ours, reference):
    check_encoding(ours, reference)
    check_encoding(ours, reference, add_special_tokens=False, special_as_text=True)
    check_decoding(ours, reference)


@pytest.mark.parametrize("family", FAMILIES)
def test_family(ours, load, family):
    check_everything(ours, load(description(family)))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_published(ours, name):
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(name, "tokenizer.json")
        hf_hub_download(name, "tokenizer_config.json")
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    ours.load(Path(path).parent)
    check_everything(ours, Tokenizer.from_file(path))


@pytest.mark.parametrize("family", ["gpt2", "llama2", "llama3", "tekken", "qwen", "gemma3"])
def test_long_runs(ours, load, family):
    units = ["a", "E", " ", "\n", " \n", "1", "天", "\u0301\u0323"]
    check_encoding(ours, load(description(family)), [unit * (30_000 // len(unit.encode())) + "x" for unit in units])


def test_a_repeated_group_may_outgrow_the_regex_stack(ours, load):
    check_encoding(ours, load(description("mistral", pre_tokenizer=split("(?:a|bc)+"))), ["abc" * 20_000 + " a"])


@pytest.mark.parametrize("family", ["qwen", "llama2", "mistral", "gemma3"])
def test_a_stream_continues_its_prompt(ours, load, family):
    reference = load(description(family))
    rng = random.Random(3)
    for text in sample_texts(reference):
        ids = reference.encode(text.replace("\ufffd", "")).ids
        n_prompt = rng.randint(0, len(ids))
        if reference.decode(ids[:n_prompt]).endswith("\ufffd"):
            continue
        stream = DecodeStream(ids=ids[:n_prompt], skip_special_tokens=True)
        want = "".join(stream.step(reference, id) or "" for id in ids[n_prompt:])
        assert "".join(ours.ask(decode=ids, n_prompt=n_prompt, skip_special_tokens=True)["pieces"]) == want, ascii(text)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_a_stream_gives_each_character_as_soon_as_it_is_whole(ours, load, family):
    ids = load(description(family)).encode("𓂁𓃂", add_special_tokens=False).ids[-8:]
    assert ours.ask(decode=ids)["pieces"] == ["", "", "", "𓂁", "", "", "", "𓃂", ""]
    assert ours.ask(decode=ids, n_prompt=6)["pieces"] == ["", "𓃂", ""]
    assert ours.ask(decode=ids[:5])["pieces"] == ["", "", "", "𓂁", "", "\ufffd"]


NORMALIZERS = [
    *({"type": name} for name in ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "ByteLevel"]),
    *({"type": "Strip", "strip_left": left, "strip_right": not left} for left in [False, True]),
    replace(" {2,}", " ", "Regex"),
    replace(r"\s+|e", "", "Regex"),
    replace("a*", "-", "Regex"),
    replace("  ", "x"),
    sequence("normalizers"),
    sequence("normalizers", {"type": "NFKD"}, sequence("normalizers", {"type": "StripAccents"}, {"type": "Lowercase"})),
]
PRE_TOKENIZERS = [
    None,
    *(split(r"[ae.]|\s", behavior, invert) for behavior in BEHAVIORS for invert in [False, True]),
    *(split("e*", behavior) for behavior in BEHAVIORS),
    *(split("  ", behavior, kind="String") for behavior in BEHAVIORS),
    *({"type": "Punctuation", "behavior": behavior} for behavior in BEHAVIORS),
    *(metaspace(scheme, splits) for scheme in ["always", "first", "never"] for splits in [False, True]),
    *(byte_level(use_regex, add_prefix_space=True) for use_regex in [False, True]),
    *({"type": "Digits", "individual_digits": individual} for individual in [False, True]),
    *(
        split(pattern, "Removed")
        for pattern in [r"\w+", r"\W", r"[\w]", r"\d", r"^.|.$", r"\p{Han}", r"\p{^Latin}", r"[\u3040-\u30ff\v]"]
    ),
    split(r" ?[^(\s|[.,!?…。，、।۔،])]+"),
    {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True},
    {"type": "Whitespace"},
    {"type": "WhitespaceSplit"},
    {"type": "CharDelimiterSplit", "delimiter": "天"},
    sequence("pretokenizers", {"type": "WhitespaceSplit"}, metaspace("first", True)),
    sequence("pretokenizers", byte_level(), {"type": "Digits", "individual_digits": False}, split("[0-9]{3}")),
]
DECODERS = [
    None,
    *(metaspace(scheme, True) for scheme in ["always", "first", "never"]),
    sequence("decoders", {"type": "ByteFallback"}, metaspace("always", True)),
    sequence("decoders", *UNMARK, {"type": "Strip", "content": " ", "start": 3, "stop": 0}),
    sequence("decoders", replace("e+", "E", "Regex"), {"type": "Fuse"}, replace("▁", "__")),
    byte_level(),
]
POST_PROCESSORS = [
    None,
    byte_level(),
    sequence("processors", byte_level(), bos_template("<s>", 1)),
    bos_template("<s>", 1) | {"single": bos_template("<s>", 1)["single"][::-1]},
    {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 0]},
    {
        "type": "RobertaProcessing",
        "cls": ["<s>", 1],
        "sep": ["</s>", 0],
        "trim_offsets": True,
        "add_prefix_space": True,
    },
]


@pytest.mark.parametrize("normalizer", NORMALIZERS, ids=ascii)
def test_normalizer(ours, load, normalizer):
    check_encoding(ours, load(description("mistral", normalizer=normalizer)))


@pytest.mark.parametrize("pre_tokenizer", PRE_TOKENIZERS, ids=ascii)
def test_pre_tokenizer(ours, load, pre_tokenizer):
    # A mark before every word makes each cut show in the ids.
    mark_words = metaspace("always", False) | {"replacement": "§"}
    marked = pre_tokenizer and sequence("pretokenizers", pre_tokenizer, mark_words)
    check_encoding(ours, load(description("mistral", pre_tokenizer=marked)))


@pytest.mark.parametrize("decoder", DECODERS, ids=ascii)
def test_decoder(ours, load, decoder):
    check_decoding(ours, load(description("mistral", decoder=decoder)))


@pytest.mark.parametrize("post_processor", POST_PROCESSORS, ids=lambda stage: stage and stage["type"])
def test_post_processor(ours, load, post_processor):
    reference = load(description("mistral", post_processor=post_processor))
    for add_special_tokens in [False, True]:
        check_encoding(ours, reference, ["", "The step"], add_special_tokens)


@pytest.mark.parametrize("unk_token", [None, "<unk>"])
@pytest.mark.parametrize("fuse_unk", [False, True])
@pytest.mark.parametrize("byte_fallback", [False, True])
def test_unknown_characters(ours, load, unk_token, fuse_unk, byte_fallback):
    described = description("mistral")
    model = described["model"]
    model |= {"unk_token": unk_token, "fuse_unk": fuse_unk, "byte_fallback": byte_fallback}
    model["vocab"]["no E2"] = model["vocab"].pop("<0xE2>")
    check_encoding(ours, load(described))


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize("family", ["llama3", "llama2"])
def test_merges_in_any_order_and_with_gaps(ours, load, family, ignore_merges):
    described = description(family)
    model = described["model"]
    merges = random.Random(4).sample(model["merges"], len(model["merges"]) * 3 // 4)
    model |= {"merges": [" ".join(pair) for pair in merges + merges[:20]], "ignore_merges": ignore_merges}
    check_encoding(ours, load(described))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", ["qwen", "llama2", "mistral"])
def test_added_token_flags(ours, load, family, seed):
    rng = random.Random(seed)
    described = description(family)
    for content in ["<a>", "<a><b>", "<b>", "a><", "the", "aa", "e\u0301", "天天", "two words", "=="]:
        flags = {flag: rng.random() < 0.4 for flag in ["single_word", "lstrip", "rstrip", "normalized"]}
        special = not flags["normalized"] and rng.random() < 0.5
        described["added_tokens"].append(added_token(content, special=special, **flags))
    described["added_tokens"].append(added_token("\n\n"))
    check_everything(ours, load(described))


def test_token_lookups(ours, load):
    reference = load(description("gemma3"))
    size = reference.get_vocab_size()
    for id in range(size):
        token = ours.ask(describe=id)
        spelling = reference.id_to_token(id)
        assert (token["spelling"], token["found"]) == (spelling, id)
        assert token["special"] == (spelling in FAMILIES["gemma3"].special)
        want = (
            bytes.fromhex(spelling[3:5]) if re.fullmatch("<0x..>", spelling) else reference.decode([id], False).encode()
        )
        assert bytes(token["bytes"]) == want
    for id in [-1, size, 2**31 - 1]:
        assert ours.ask(describe=id) == {"spelling": "", "bytes": [], "special": False, "found": -1}


@pytest.mark.parametrize("family", ["llama3", "llama2"])
def test_the_token_limit_is_exact(ours, load, family):
    reference = load(description(family))
    for text in [*sample_texts(reference, 50), "a" * 5000, " " * 5000]:
        ids = reference.encode(text).ids
        assert ours.encode(text, max_tokens=len(ids)) == ids
        for limit in {len(ids) - 1, len(ids) // 100} - {0}:
            with pytest.raises(TokenizerError, match=f"more than {limit} tokens") as refusal:
                ours.encode(text, max_tokens=limit)
            assert refusal.value.status == "too large"


def check_against_transformers(ours, folder):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(folder)
    loaded = ours.load(folder)
    assert loaded["size"] == len(reference)
    for role, id in [("bos", reference.bos_token_id), ("eos", reference.eos_token_id)]:
        assert loaded[role] == (-1 if id is None else id)
    for text in sample_texts(reference.backend_tokenizer):
        ids = reference(text)["input_ids"]
        assert ours.encode(text) == ids, ascii(text)
        assert ours.ask(decode=ids, skip_special_tokens=True)["text"] == reference.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_family_in_transformers(ours, tmp_path, family):
    write_tokenizer(family, tmp_path)
    check_against_transformers(ours, tmp_path)


def listed(content, **flags):
    return {key: value for key, value in added_token(content, **flags).items() if key != "id"}


@pytest.mark.parametrize(
    ("config", "special_tokens_map"),
    [
        ({"add_bos_token": True, "add_eos_token": True, "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}, {}),
        ({"pad_token": "<pad>", "eos_token": "</think>", "bos_token": "the", "image_token": "<image>"}, {}),
        ({"additional_special_tokens": ["<x>", "<think>"], "model_max_length": int(1e30)}, {}),
        ({"extra_special_tokens": {"audio_token": "<audio>"}}, {}),
        ({"eos_token": {"__type": "AddedToken", **listed("<end>", lstrip=True)}}, {}),
        ({"split_special_tokens": True}, {}),
        (
            {"eos_token": "<|im_end|>"},
            {"eos_token": listed("<end>", rstrip=True), "additional_special_tokens": ["<y>"]},
        ),
        (
            {
                "added_tokens_decoder": {
                    "10000": listed("<late>"),
                    "1203": listed("<tool_call>", rstrip=True, special=True),
                    "9000": listed("<early>", special=True),
                }
            },
            {"eos_token": "<ignored>"},
        ),
    ],
    ids=range(8),
)
def test_configuration(ours, tmp_path, config, special_tokens_map):
    (tmp_path / "tokenizer.json").write_text(trained("qwen"))
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **config})
    )
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(special_tokens_map))
    check_against_transformers(ours, tmp_path)


@pytest.mark.parametrize("size", [258, 300, 20_000])
def test_synthetic_tokenizer(ours, tmp_path, size):
    write_synthetic_tokenizer(tmp_path, size)
    reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert ours.load(tmp_path)["size"] == reference.get_vocab_size() == size
    words = reference.decode_batch([[id] for id in range(256, size - 2)])
    assert all(word.removeprefix(" ").isalpha() for word in words)
    assert [encoding.ids for encoding in reference.encode_batch(words)] == [[id] for id in range(256, size - 2)]
    check_encoding(ours, reference)
