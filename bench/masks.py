"""The CPU time of a grammar's masks and of compiling it, with a real tokenizer.

    PYTHONPATH=tests python -m bench.masks FOLDER

FOLDER has a tokenizer.json, such as that of HuggingFaceTB/SmolLM3-3B, which is Llama 3's with 128,256 tokens. Each
grammar is compiled afresh, and every mask counts, the first too. "Cold" sweeps 8 MB through the processor's caches
before each mask. Fails if the masks of usual grammars take 50 us or more on average, warm or cold.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import mean
from typing import Any

from tokenizers import Tokenizer

from bench.arguments import new_parser
from support.grammar_driver import CHOICE, REGEX, SCHEMA
from support.schema_models import INSTANCES, MODELS, STORY

Case = tuple[str, int, Any, list[str] | None]  # name, kind, value, and replies or None for random ones
TARGET_US = 50


def string(**keywords: Any) -> dict[str, Any]:
    return {"type": "string", **keywords}


def documents(instances: list[Any]) -> list[str]:
    values = [each.model_dump(mode="json") for each in instances]
    return [json.dumps(value, indent=indent, ensure_ascii=False) for value in values for indent in (None, 2)]


def usual_cases() -> list[Case]:
    cases: list[Case] = [("any object", SCHEMA, {"type": "object"}, documents(INSTANCES))]
    for model in MODELS:
        own = [each for each in INSTANCES if type(each) is model]
        cases.append((model.__name__, SCHEMA, model.model_json_schema(), documents(own)))
    return [
        *cases,
        ("long text", SCHEMA, string(minLength=50, maxLength=2000), [json.dumps(STORY * 10)]),
        ("email", SCHEMA, string(format="email"), ['"ada.lovelace@analytical-engines.example.org"']),
        ("regex", REGEX, r"[A-Z][\w ,]{0,500}\.", [STORY]),
        ("free text", REGEX, r"[\s\S]*", [STORY]),
    ]


def hard_cases(words: list[str]) -> list[Case]:
    """For the slowest mask, and the slowest refusal."""
    lengths = {f"field_{i}": string(minLength=i % 7, maxLength=10 + i) for i in range(1000)}
    patterns = {f"field_{i}": string(pattern=f"^[^{word}]*$") for i, word in enumerate(words[:2000])}
    return [
        ("10,000 choices", CHOICE, words[:10_000], None),
        ("1,000 lengths", SCHEMA, {"type": "object", "properties": lengths, "additionalProperties": True}, None),
        ("60 strings at once", SCHEMA, {"anyOf": [string(maxLength=i + 1) for i in range(60)]}, None),
        ("3,000 counted places", REGEX, "([^q]|q[^z]){0,3000}", None),
        ("2,000 patterns", SCHEMA, {"type": "object", "properties": patterns}, None),
        ("2^40 states", REGEX, ".*a.{40}", None),
        ("10^9 repeats", REGEX, "((a{1000}){1000}){1000}", None),
    ]


def measure(program: Path, folder: Path, mode: str, lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    text = "".join(json.dumps(line) + "\n" for line in lines)
    output = subprocess.run([program, folder, mode], input=text, text=True, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def row(name: str, warm: dict[str, Any], cold: dict[str, Any]) -> str:
    start = f"{name:22}{min(warm['compile_us'], cold['compile_us']) / 1e3:10.1f}"
    if "refusal" in warm:
        return f"{start}  refused"
    times = "".join(f"{mean(run['masks_us']):8.1f}{max(run['masks_us']):8.1f}" for run in (warm, cold))
    return f"{start}{warm['bytes'] / 1e3:8.0f}{len(warm['masks_us']):7}{times}"


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    vocabulary = sorted(tokenizer.get_vocab().items(), key=lambda item: item[1])
    usual = usual_cases()
    cases = usual + hard_cases([word for word, _ in vocabulary if word.isascii() and word.isalpha() and len(word) > 3])
    lines: list[dict[str, Any]] = [{"kind": REGEX, "value": "a", "replies": []}]  # makes the vocabulary's tries
    for _, kind, value, replies in cases:
        lines.append({"kind": kind, "value": value})
        if replies:
            lines[-1]["replies"] = [tokenizer.encode(text, add_special_tokens=False).ids for text in replies]
    program = arguments.build_dir / "bench/bench_grammar"
    (first, *warm), (_, *cold) = (measure(program, arguments.folder, mode, lines) for mode in ("warm", "cold"))

    print(f"{len(vocabulary)} tokens, arranged once in {first['compile_us'] / 1e3:.0f} ms")
    print(f"{'':22}compile ms      kB  masks warm us     max cold us     max")
    for case, *runs in zip(cases, warm, cold, strict=True):
        print(row(case[0], *runs))
    warm_us, cold_us = ([time for run in runs[: len(usual)] for time in run["masks_us"]] for runs in (warm, cold))
    compile_us = sum(run["compile_us"] for run in warm[: len(usual)])
    print(f"{len(warm_us)} masks of usual grammars: {mean(warm_us):.1f} us warm, {mean(cold_us):.1f} us cold")
    print(f"compiling, on a worker, spread over just these masks: {compile_us / len(warm_us):.1f} us more")
    return 0 if max(mean(warm_us), mean(cold_us)) < TARGET_US else 1


if __name__ == "__main__":
    sys.exit(main())
