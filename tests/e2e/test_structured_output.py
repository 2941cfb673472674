"""Constrained replies through the whole daemon. The weights are random, so only the masks keep a reply in form."""

import json
import re
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Literal

import grpc
import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

from support.openai_http import CHAT, COMPLETIONS, both_ways, error_of, whole
from support.schema_models import MODELS, Address, Shelter
from support.tiny_model import CHAT_TEMPLATE, END_OF_TURN, write_tiny_model
from support.wire import Http1

QUESTION = [{"role": "user", "content": "Well?"}]
MARKERS = {
    text: 259 + i for i, text in enumerate(["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"])
}
HURRY = {str(ord(byte)): 5 for byte in '"]}'} | {str(ord(byte)): -5 for byte in " \t\r\n"}
WILD = {"temperature": 2, "seed": 1, "max_tokens": 1000, "logit_bias": HURRY}
NGRAM = json.dumps({"method": "ngram", "num_speculative_tokens": 4})


class Weather(BaseModel):
    city: str = Field(max_length=8)
    unit: Literal["C", "F"]
    days: list[int] = Field(max_length=2)


def tool(name, model, **fields):
    return {"type": "function", "function": {"name": name, "parameters": model.model_json_schema(), **fields}}


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


TOOL_MODELS = {"weather": Weather, "adresse_é": Address, "shelter": Shelter}
TOOLS = [tool(name, model) for name, model in TOOL_MODELS.items()]
STRICT_TOOLS = [tool(name, model, strict=True) for name, model in TOOL_MODELS.items()]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its markers are special tokens, which must not slip into a string and vanish from the text."""
    folder = write_tiny_model(tmp_path_factory.mktemp("model"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": id, "content": text} for text, id in MARKERS.items()]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE + "{{ opening }}")
    return folder


@pytest.fixture(scope="module")
def plain(module_serve, model):
    return module_serve(model, "--load-format=dummy")


@pytest.fixture(scope="module", params=["hermes", "llama3_json"])
def thinker(request, module_serve, model):
    return module_serve(model, "--load-format=dummy", "--reasoning-parser=qwen3", "--tool-call-parser", request.param)


def finished(reply, least=4):
    choices = [choice for choice in reply["choices"] if choice["finish_reason"] != "length"]
    assert len(choices) >= least
    return choices


def texts(daemon, **fields):
    return [
        choice["text"] for choice in finished(whole(daemon, COMPLETIONS, **{"prompt": "x", "n": 8} | WILD | fields))
    ]


def favouring(*markers):
    return HURRY | {str(MARKERS[text]): 14 for text in markers}


def messages(daemon, n=6, **fields):
    return [c["message"] for c in finished(both_ways(daemon, CHAT, **{"messages": QUESTION, "n": n} | WILD | fields))]


def check_calls(message):
    calls = [call["function"] for call in message.get("tool_calls") or []]
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), TOOL_MODELS[call["name"]].model_json_schema())
    return [call["name"] for call in calls]


@pytest.mark.parametrize("described", MODELS)
def test_every_finished_sample_meets_its_schema(plain, described):
    schema = described.model_json_schema()
    for text in texts(plain, response_format=formatted(schema), logit_bias=favouring("<think>", "<tool_call>")):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_json_object(plain):
    for fields in ({"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}):
        assert all(isinstance(json.loads(message["content"]), dict) for message in messages(plain, **fields))


def test_vllms_fields_in_both_spellings(plain):
    schema = Weather.model_json_schema()
    for name, value, is_good in [
        ("json", schema, Weather.model_validate_json),
        ("json", json.dumps(schema), Weather.model_validate_json),
        ("regex", r"[é-ü]{2}\d+ (😀|no)", lambda text: re.fullmatch(r"[é-ü]{2}\d+ (😀|no)", text)),
        ("choice", ["yes", "yes, 日本"], lambda text: text in ("yes", "yes, 日本")),
    ]:
        found = texts(plain, structured_outputs={name: value, "grammar": None})
        assert all(map(is_good, found)) and found == texts(plain, **{f"guided_{name}": value})
    compact = {"json": {"type": "array", "items": {"const": 1}, "minItems": 3}, "disable_any_whitespace": True}
    assert all(re.fullmatch(r"\[1(,1){2,}\]", text) for text in texts(plain, structured_outputs=compact, logit_bias={}))


def test_the_openai_client_parses_replies_and_calls(plain):
    with openai.OpenAI(base_url=plain.url + "/v1", api_key="none") as client:
        ask = {"model": "", "messages": QUESTION, "n": 4} | WILD
        for choice in client.chat.completions.parse(response_format=Weather, **ask).choices:
            assert isinstance(choice.message.parsed, Weather)
        with client.chat.completions.stream(response_format=Address, **ask) as stream:
            assert isinstance(stream.get_final_completion().choices[3].message.parsed, Address)
        tools = [openai.pydantic_function_tool(Weather)]
        for choice in client.chat.completions.parse(tools=tools, tool_choice="required", **ask).choices:
            assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Weather)


@pytest.mark.parametrize("opening", ["", "<think>\n", "<think>\n\n</think>\n\n"])
def test_reasoning_is_free_and_what_follows_is_not(thinker, opening):
    ask = {"chat_template_kwargs": {"opening": opening}, "logit_bias": favouring("<think>", "</think>")}
    ask["logit_bias"][str(MARKERS["</think>"])] = 6
    found = messages(thinker, response_format=formatted(Weather.model_json_schema()), **ask)
    assert all(Weather.model_validate_json(message["content"]) for message in found)
    assert any(message.get("reasoning_content") for message in found) == ("</think>" not in opening)
    assert all(len(message["content"]) == 12 for message in messages(thinker, guided_regex=r"[\s\S]{12}", **ask))
    found = messages(thinker, tools=TOOLS, tool_choice="required", **ask)
    assert all(check_calls(message) and not message["content"] for message in found)


def test_required_calls_may_be_several_and_a_named_one_is_alone(thinker):
    eager = {"tools": TOOLS, "logit_bias": HURRY | {str(END_OF_TURN): -1}}
    names = [check_calls(message) for message in messages(thinker, 12, tool_choice="required", **eager)]
    assert all(names) and max(map(len, names)) > 1 and {name for some in names for name in some} == set(TOOL_MODELS)
    for message in messages(thinker, tool_choice="required", parallel_tool_calls=False, **eager):
        assert len(check_calls(message)) == 1
    named = {"type": "function", "function": {"name": "adresse_é"}}
    assert all(check_calls(message) == ["adresse_é"] for message in messages(thinker, tool_choice=named, **eager))


def test_a_strict_tool_leaves_the_choice_to_the_model(thinker):
    bias = HURRY | {str(id): 6 for id in (END_OF_TURN, MARKERS["<tool_call>"], MARKERS["<|python_tag|>"])}
    found = messages(thinker, 16, tools=STRICT_TOOLS, logit_bias=bias)
    assert {bool(check_calls(message)) for message in found} == {True, False}
    assert not any(re.search("<tool_call>|python_tag", message["content"] or "") for message in found)
    found = messages(thinker, 16, tools=STRICT_TOOLS, guided_choice=["yes", "no"], logit_bias=HURRY)
    assert {"call" if check_calls(message) else message["content"] for message in found} == {"call", "yes", "no"}


def test_content_cannot_pass_for_a_call(thinker):
    as_call = {"name": {"const": "weather"}, "parameters": {"const": {}}}
    schema = {"type": "object", "properties": as_call, "required": ["name"]}
    bias = HURRY | {str(ord(",")): 5}
    found = messages(thinker, 16, tools=STRICT_TOOLS, response_format=formatted(schema), logit_bias=bias)
    assert any(message["content"] for message in found)
    for message in found:
        assert check_calls(message) or json.loads(message["content"])["name"] == "weather"


def test_a_tool_that_is_not_strict_may_have_any_schema(thinker):
    loose = {"type": "function", "function": {"name": "f", "parameters": {"if": {}}, "strict": False}}
    for message in messages(thinker, tools=[loose], tool_choice="required"):
        assert isinstance(json.loads(message["tool_calls"][0]["function"]["arguments"]), dict)


def test_grpc(thinker):
    wild = WILD | {"logit_bias": {int(id): bias for id, bias in HURRY.items()}}

    def ask(**fields):
        return thinker.generate(prompt="x", **wild | fields).text

    Weather.model_validate_json(ask(json_schema=json.dumps(Weather.model_json_schema())))
    assert isinstance(json.loads(ask(json_object=True)), dict)
    assert re.fullmatch(r"\d{3}", ask(regex=r"\d{3}")) and ask(choice=["a b", "c"]) in ("a b", "c")
    tools = [{"name": name, "parameters": json.dumps(model.model_json_schema())} for name, model in TOOL_MODELS.items()]
    for fields in ({"tool_choice": "required", "parallel_tool_calls": False}, {"tool_name": "shelter"}):
        stream = list(
            thinker.inference.Generate(thinker.pb.GenerateRequest(messages=QUESTION, tools=tools, **wild | fields))
        )
        pieces = [piece for response in stream for piece in response.tool_calls]
        call = {"name": pieces[0].name, "arguments": "".join(piece.arguments for piece in pieces)}
        assert check_calls({"tool_calls": [{"function": call}]}) == [fields.get("tool_name", call["name"])]
        assert stream[-1].finish_reason == "tool_calls"
    for fields, cause in [({"json_schema": "{"}, "json_schema"), ({"regex": "a", "choice": ["a"]}, "combined")]:
        with pytest.raises(grpc.RpcError, match=cause) as failure:
            ask(**fields)
        assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_lengths_stops_and_logprobs(plain):
    ending = {"guided_regex": "a+", "logit_bias": {str(END_OF_TURN): 100}}
    assert set(texts(plain, **ending)) == {"a"}
    assert set(texts(plain, min_tokens=5, **ending)) == {"aaaaa"}
    assert set(texts(plain, guided_regex="ab", min_tokens=5, ignore_eos=True)) == {"ab"}
    assert set(texts(plain, guided_regex="abcd", stop=["c"])) == {"ab"}
    assert set(texts(plain, guided_regex="abc", logit_bias={str(ord("b")): -100}, top_k=1, top_p=0.1)) == {"abc"}
    cut = both_ways(plain, COMPLETIONS, prompt=["x", "y"], guided_regex="abcd", max_tokens=3, logprobs=1)["choices"]
    assert [(c["text"], c["finish_reason"], c["logprobs"]["tokens"]) for c in cut] == [
        ("abc", "length", list("abc"))
    ] * 2


def test_speculation_and_preemption_keep_the_form(serve, model):
    daemon = serve(
        model, "--load-format=dummy", "--kv-cache-tokens=512", "--block-size=16", "--speculative-config", NGRAM
    )
    item = {"type": "object", "properties": {"repeated key": {"enum": [[1], [[2]]]}}, "required": ["repeated key"]}
    schema = {"type": "array", "items": item, "minItems": 6, "maxItems": 8}

    def ask(seed):
        return texts(daemon, structured_outputs={"json": schema}, n=4, seed=seed, max_tokens=400)

    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(ask, range(3)):
            for text in found:
                jsonschema.validate(json.loads(text), schema)
    metrics = {name.split("{")[0]: value for name, value in daemon.metrics().items()}
    drafted, accepted = (metrics[f"vllm:spec_decode_num_{kind}_tokens_total"] for kind in ("draft", "accepted"))
    assert 0 < accepted < drafted and metrics["vllm:num_preemptions_total"] > 0


def test_speculation_changes_no_reasoning_or_call(serve, model):
    flags = ["--load-format=dummy", "--dtype=float32", "--reasoning-parser=qwen3", "--tool-call-parser=hermes"]
    plain = serve(model, *flags)
    fast = serve(model, *flags, "--kv-cache-tokens=512", "--block-size=16", "--speculative-config", NGRAM)
    ask = WILD | {"messages": QUESTION, "tools": TOOLS[:1], "tool_choice": "required", "n": 4, "max_tokens": 300}
    ask["logit_bias"] = favouring("<think>") | {str(MARKERS["</think>"]): 9, str(END_OF_TURN): -3}

    def outline(choice):
        message = choice["message"]
        calls = [call["function"] for call in message.get("tool_calls") or []]
        tokens = [entry["token"] for entry in choice["logprobs"]["content"]]
        return message.get("reasoning_content"), calls, message["content"], tokens, choice["finish_reason"]

    for fields in ({"frequency_penalty": 0.05}, {"stop": ['"F"'], "min_tokens": 150}):
        expected, found = (
            list(map(outline, whole(daemon, CHAT, logprobs=True, **ask | fields)["choices"]))
            for daemon in (plain, fast)
        )
        assert found == expected
        assert any(reasoning and calls for reasoning, calls, *_ in found)
    metrics = fast.metrics()
    assert metrics["vllm:spec_decode_num_accepted_tokens_total"] > 50 and metrics["vllm:num_preemptions_total"] > 0


def test_the_wait_for_a_compiler_counts_as_time_in_the_queue(serve, model):
    daemon = serve(model, "--load-format=dummy", "--queue-timeout", 0.2)
    with ExitStack() as stack:
        waiting = [stack.enter_context(Http1(daemon)) for _ in range(100)]
        for i, client in enumerate(waiting):
            client.post(COMPLETIONS, {"prompt": "x", "guided_regex": f".*a.{{{40 + i}}}"})
        assert waiting[-1].read().status == 429


def test_slow_patterns_hold_up_neither_known_ones_nor_the_end(serve, model):
    daemon = serve(model, "--load-format=dummy")
    assert set(texts(daemon, guided_regex="ab")) == {"ab"}
    with ExitStack() as stack:
        waiting = [stack.enter_context(Http1(daemon)) for _ in range(100)]
        for i, client in enumerate(waiting):
            client.post(COMPLETIONS, {"prompt": "x", "guided_regex": f".*a.{{{40 + i}}}"})
        assert waiting[0].read().status == 400
        assert set(texts(daemon, guided_regex="ab")) == {"ab"}
        assert not select.select([waiting[-1].socket], [], [], 0)[0]


BAD_TOOL = {"type": "function", "function": {"name": "f", "strict": True, "parameters": {"contains": {}}}}
NEVER = {"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}
NAMED = {"type": "function", "function": {"name": "absent"}}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"response_format": formatted({"contains": {}})}, "response_format.json_schema.schema", '"contains"'),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "required"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type", "structural_tag"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex", "response_format"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs.grammar", "not supported"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json", "invalid JSON"),
        ({"guided_regex": "(a{9999}){9999}"}, "guided_regex", "too complex"),
        ({"guided_choice": "a"}, "guided_choice", "array of strings"),
        ({"tools": [*TOOLS, BAD_TOOL], "tool_choice": "required"}, "tools[3].function.parameters", '"contains"'),
        ({"tools": [*TOOLS, NEVER], "tool_choice": "required"}, "tools[3].function.parameters", "no output"),
        ({"tools": [tool("f", Weather, strict=1)], "tool_choice": "none"}, "tools[0].function.strict", "true or false"),
        ({"tools": TOOLS, "tool_choice": NAMED}, "tool_choice", "absent"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice.type", "allowed_tools"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
    ],
)
def test_refusals_come_before_a_stream_begins(plain, fields, param, cause):
    error = error_of(plain, CHAT, {"messages": QUESTION, "stream": True} | fields)
    assert error["param"] == param and cause in error["message"]


def test_a_model_without_a_tokenizer_refuses(serve, tmp_path):
    daemon = serve(write_tiny_model(tmp_path, tokenizer=False), "--load-format=dummy")
    assert "needs a tokenizer" in error_of(daemon, COMPLETIONS, {"prompt": [1], "guided_regex": "a"})["message"]
