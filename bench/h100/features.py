"""Rows for what a flag, a request or another kind of model turns on."""

import functools
import json
import statistics

from bench.h100.figures import SPECULATION
from bench.h100.lab import EXPERTS, LLAMA, QWEN_FP8, Lab, Load, Result, Skipped
from bench.h100.repeats import count_answers
from bench.h100.serving import decode_rate, first_token_run
from bench.speculation import replay_rates
from support.daemon import Daemon

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["owner", "member", "guest"]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "tags"],
    "additionalProperties": False,
}
ENDLESS_SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}  # no answer is long enough to close it
CONTROL_SHARE = 0.1


def decode_and_prefill(lab: Lab, daemon: Daemon) -> Result:
    return {
        "decode1": decode_rate(lab, daemon, lab.sizes.one_stream),
        "decode64": decode_rate(lab, daemon, lab.sizes.many_streams),
        "prefill_ms": first_token_run(lab, daemon)["median_ttft_ms"],
    }


@functools.cache
def llama_with(lab: Lab, *flags: str) -> Result:
    with lab.serve_dummy(LLAMA, *flags) as daemon:
        batch = lab.bench(daemon, *lab.sizes.batch.flags())["output_throughput"]
        return decode_and_prefill(lab, daemon) | {"batch": batch}


def against_default(lab: Lab, *flags: str) -> Result:
    default, changed = llama_with(lab), llama_with(lab, *flags)
    speeds = {key: changed[key] / default[key] for key in ("decode1", "decode64", "batch")}
    speeds["prefill"] = default["prefill_ms"] / changed["prefill_ms"]
    return {"default": default, "changed": changed, "speeds": speeds}


def fp8_weights(lab: Lab) -> Result:
    return against_default(lab, "--quantization", "fp8")


def deterministic(lab: Lab) -> Result:
    return against_default(lab, "--deterministic")


def repeats(lab: Lab) -> Result:
    """A shorter run without the flag shows that the load does change the answer."""
    return {
        "deterministic": count_answers(lab, lab.sizes.n_repeats, "--deterministic"),
        "default": count_answers(lab, int(CONTROL_SHARE * lab.sizes.n_repeats)),
    }


def large_model(lab: Lab, model: str) -> Result:
    with lab.serve_dummy(model) as daemon:
        return decode_and_prefill(lab, daemon) | {"log": daemon.log}


def fp8_checkpoint(lab: Lab) -> Result:
    return large_model(lab, QWEN_FP8)


def experts(lab: Lab) -> Result:
    return large_model(lab, EXPERTS)


def structured(lab: Lab) -> Result:
    """Streams with and without a schema take turns. Short prompts leave the masks the least time to hide in."""
    daemon, sizes = lab.shared_daemon(), lab.sizes
    load = Load(sizes.many_streams.streams, sizes.sampling.input_len, sizes.many_streams.output_len)
    constraint = {"response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": ENDLESS_SCHEMA}}}
    turns = [("free", "{}"), ("schema", json.dumps(constraint))]
    rates: dict[str, list[float]] = {"free": [], "schema": []}
    for _ in range(sizes.repeats):
        for name, body in turns:
            rates[name].append(decode_rate(lab, daemon, load, "--temperature", 1, "--extra-body", body))
        turns.reverse()
    kept = statistics.median(rates["schema"]) / statistics.median(rates["free"])
    return {"percent": 100 * (1 - kept), "tokens_s": rates}


def speculation(lab: Lab) -> Result:
    if not lab.settings.transcripts:
        raise Skipped("a real model's answers are needed; see --transcripts")
    lab.free_device()
    return replay_rates(lab.settings.build_dir, lab.settings.transcripts, lab.folder(LLAMA), 1, list(SPECULATION))
