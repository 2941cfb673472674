"""paged.v1.Inference through Python's grpcio. The OpenAI routes are the reference for what each field does."""

import json
import math

import grpc
import pytest

from support.tiny_model import CONFIG, END_OF_TURN, byte_tokenizer, write_tiny_model
from support.wire import wait_for_requests

GREEDY = {"temperature": 0, "ignore_eos": True}
# Keeps a random model to printable ASCII, so that texts compare as they are.
LETTERS = dict.fromkeys(range(ord("a"), ord("z") + 1), 50.0)
USER = [{"role": "user", "content": "hi"}]
WHOLE_REPLY = 259


def complete(daemon, **fields):
    response = daemon.post("/v1/completions", {"return_token_ids": True, **fields})
    assert response.status == 200, response.body
    return response.json()


def test_info_describes_the_model(tiny_daemon, pb):
    info = tiny_daemon.inference.Info(pb.InfoRequest())
    assert (info.model, info.vocab_size, info.max_model_len) == ("tiny", CONFIG["vocab_size"], 4096)
    assert info.has_tokenizer and info.has_chat_template and info.version


def test_only_the_last_response_has_a_reason_and_usage(tiny_daemon):
    reply = tiny_daemon.generate(prompt="a\0b", max_tokens=9, **GREEDY)
    assert [response.finish_reason for response in reply.responses] == [""] * 8 + ["length"]
    assert [response.HasField("usage") for response in reply.responses] == [False] * 8 + [True]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 9, 12)
    assert reply.token_ids == tiny_daemon.generate(prompt_token_ids=b"a\0b", max_tokens=9, **GREEDY).token_ids


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"seed": -5},
        {"seed": 1, "temperature": 0.5, "top_k": 5},
        {"seed": 1, "top_p": 0.25},
        {"seed": 1, "min_p": 0.875},
        {"temperature": 0, "repetition_penalty": 2},
        {"temperature": 0, "frequency_penalty": -1},
        {"temperature": 0, "presence_penalty": 2},
        {"temperature": 0, "logit_bias": {END_OF_TURN: 100}, "min_tokens": 5},
        {"temperature": 0, "logit_bias": {257: 100}, "skip_special_tokens": False},
        {"temperature": 0, "truncate_prompt_tokens": 2},
        {"temperature": 0, "echo": True},
    ],
    ids=lambda fields: list(fields)[-1],
)
def test_fields_mean_what_they_do_over_http(tiny_daemon, fields):
    want = complete(tiny_daemon, prompt="Hello", max_tokens=30, **fields)
    got = tiny_daemon.generate(prompt="Hello", max_tokens=30, **fields)
    choice = want["choices"][0]
    assert (got.token_ids, got.text, got.finish_reason) == (
        choice["token_ids"],
        choice["text"],
        choice["finish_reason"],
    )
    assert got.usage.prompt_tokens == want["usage"]["prompt_tokens"]


def test_choices_are_told_apart_by_index(tiny_daemon):
    fields = {"prompt": "Hello", "n": 3, "seed": 4, "max_tokens": 12, "ignore_eos": True}
    reply = tiny_daemon.generate(**fields)
    got = [[token for r in reply.responses if r.index == index for token in r.token_ids] for index in range(3)]
    assert got == [choice["token_ids"] for choice in complete(tiny_daemon, **fields)["choices"]]
    assert [r.usage.completion_tokens for r in reply.responses if r.HasField("usage")] == [36]


def test_the_stop_that_matched_is_named(tiny_daemon):
    fields = {"prompt": "Hello", "seed": 2, "max_tokens": 40, "logit_bias": LETTERS}
    text = tiny_daemon.generate(**fields).text
    stop = text[20:23]
    reply = tiny_daemon.generate(stop=["123", stop], **fields)
    assert (reply.text, reply.finish_reason, reply.responses[-1].stop_string) == (text.split(stop)[0], "stop", stop)
    assert tiny_daemon.generate(stop=[stop], include_stop_str_in_output=True, **fields).text == reply.text + stop
    by_id = tiny_daemon.generate(stop_token_ids=[ord(text[5])], **fields)
    assert by_id.responses[-1].stop_token_id == by_id.token_ids[-1] == ord(text[5])


def test_logprobs_of_a_reply_equal_those_of_the_same_text_as_a_prompt(tiny_daemon):
    first = tiny_daemon.generate(prompt="x" * 600, max_tokens=5, logprobs=3, **GREEDY)
    sampled = [entry for response in first.responses for entry in response.logprobs]
    assert [entry.token_id for entry in sampled] == first.token_ids
    for entry in sampled:
        assert len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob
        assert entry.token_id > 255 or entry.token == bytes([entry.token_id])
    ids = [*b"x" * 600, *first.token_ids]
    second = tiny_daemon.generate(prompt_token_ids=ids, max_tokens=0, prompt_logprobs=1)
    scored = [entry for response in second.responses for entry in response.prompt_logprobs]
    assert [entry.token_id for entry in scored] == ids[1:]
    assert [entry.logprob for entry in scored[-5:]] == pytest.approx([entry.logprob for entry in sampled], abs=0.02)
    assert second.finish_reason == "length" and second.usage.prompt_tokens == 605


def test_cached_tokens_follow_the_salt(tiny_daemon):
    def cached(salt):
        reply = tiny_daemon.generate(
            prompt="over gRPC " * 20, max_tokens=2, cache_salt=salt, continuous_usage_stats=True
        )
        assert all(response.HasField("usage") for response in reply.responses)
        return reply.usage.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 192, 0]


@pytest.fixture(scope="module")
def tool_daemon(module_serve, tmp_path_factory):
    """Its template shows all that it is given, and one of its tokens is a whole reply."""
    model = write_tiny_model(tmp_path_factory.mktemp("tools") / "model")
    tokenizer = byte_tokenizer()
    calls = "".join(f'<tool_call>\n{{"name": "{name}", "arguments": {{"z": 1}}}}\n</tool_call>' for name in "fg")
    reply = {"id": WHOLE_REPLY, "content": f"<think>hm</think>ok{calls}", "special": False}
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | reply)
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    (model / "chat_template.jinja").write_text(
        "{{ tools | tojson }}{{ messages | tojson }}{{ mood }}{{ add_generation_prompt }}"
    )
    return module_serve(model, "--load-format", "dummy", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")


def test_reasoning_and_tool_calls_come_apart_from_the_text(tool_daemon):
    def ask(**fields):
        bias = {WHOLE_REPLY: 100}
        reply = tool_daemon.generate(messages=USER, tools=[{"name": "f"}], logit_bias=bias, max_tokens=1, **fields)
        pieces = [piece for response in reply.responses for piece in response.tool_calls]
        calls = [
            (first.name, json.loads("".join(piece.arguments for piece in pieces if piece.index == first.index)))
            for first in pieces
            if first.id
        ]
        return "".join(response.reasoning_content for response in reply.responses), reply.text, calls

    assert ask() == ("hm", "ok", [("f", {"z": 1}), ("g", {"z": 1})])
    assert ask(parallel_tool_calls=False) == ("hm", "ok", [("f", {"z": 1})])
    assert ask(tool_choice="none")[1].startswith("ok<tool_call>")


def test_messages_and_tools_reach_the_template_as_over_http(tool_daemon):
    schema = {"type": "object", "properties": {"z": {"type": "number"}, "a": {"type": "string"}}}
    call = {"name": "f", "arguments": '{"z": 1.5}'}
    messages = [
        {"role": "user", "content": "é\0", "name": "ann"},
        {"role": "assistant", "content": "", "reasoning_content": "hm"},
        {"role": "tool", "content": "3", "tool_call_id": "c1"},
    ]

    def with_calls(calls):
        return [messages[0], messages[1] | {"tool_calls": calls}, messages[2]]

    want = tool_daemon.post(
        "/tokenize",
        {
            "messages": with_calls([{"id": "c1", "type": "function", "function": call}]),
            "tools": [{"type": "function", "function": {"name": "f", "description": "d", "parameters": schema}}],
            "chat_template_kwargs": {"mood": "calm"},
            "add_generation_prompt": False,
        },
    ).json()["tokens"]
    fields = {
        "messages": with_calls([{"id": "c1", **call}]),
        "tools": [{"name": "f", "description": "d", "parameters": json.dumps(schema)}],
        "chat_template_kwargs": '{"mood": "calm"}',
        "add_generation_prompt": False,
    }
    got = tool_daemon.generate(**fields, max_tokens=1, return_prompt_token_ids=True)
    assert bytes(got.responses[0].prompt_token_ids) == bytes(want)


def test_a_large_request_is_read_on_a_worker_to_the_same_effect(tiny_daemon):
    large = tiny_daemon.generate(prompt="x" * 50_000 + "Hello", truncate_prompt_tokens=5, max_tokens=9, **GREEDY)
    assert large.token_ids == tiny_daemon.generate(prompt="Hello", max_tokens=9, **GREEDY).token_ids


BAD_REQUESTS = [
    ({}, "empty"),
    ({"prompt": "a", "prompt_token_ids": [1]}, "exactly one"),
    ({"prompt_token_ids": [1, CONFIG["vocab_size"]]}, "320"),
    ({"prompt_token_ids": [2**32 - 1]}, "4294967295, which is outside the vocabulary"),
    ({"prompt_token_ids": [1] * 100_000}, "4096"),
    ({"prompt": "a" * 2_000_000}, "4096"),
    ({"prompt": "a", "max_tokens": 4096}, "4096"),
    ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
    ({"prompt": "a", "n": 0}, "n"),
    ({"prompt": "a", "temperature": math.nan}, "temperature"),
    ({"prompt": "a", "temperature": math.inf}, "temperature"),
    ({"prompt": "a", "top_p": math.nan}, "top_p"),
    ({"prompt": "a", "min_p": -math.inf}, "min_p"),
    ({"prompt": "a", "repetition_penalty": math.nan}, "repetition_penalty"),
    ({"prompt": "a", "logit_bias": {1: math.nan}}, "logit_bias"),
    ({"prompt": "a", "logit_bias": {2**32 - 1: 1}}, "logit_bias"),
    ({"prompt": "a", "stop_token_ids": [2**31]}, "stop_token_ids"),
    ({"messages": [{"content": "hi"}]}, "role"),
    ({"messages": USER, "tool_choice": "required"}, "tool_choice"),
    ({"messages": USER, "tools": [{"name": "f", "parameters": "{"}]}, "parameters"),
    ({"messages": USER, "chat_template_kwargs": "[]"}, "chat_template_kwargs"),
]


def test_bad_requests_name_their_fault_and_harm_no_other_stream(tiny_daemon, pb):
    fields = {"prompt": "a", "max_tokens": 1500, "logit_bias": {65: 100}}
    bystander = tiny_daemon.inference.Generate(pb.GenerateRequest(**fields))
    for bad, cause in BAD_REQUESTS:
        with pytest.raises(grpc.RpcError) as refusal:
            tiny_daemon.generate(**bad)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT, refusal.value.details()
        assert cause in refusal.value.details()
    assert "".join(response.text for response in bystander) == "A" * 1500
    wait_for_requests(tiny_daemon, 0)


def test_a_clients_text_comes_back_intact_in_a_status(tiny_daemon):
    with pytest.raises(grpc.RpcError) as refusal:
        tiny_daemon.generate(prompt="a", model="é%41\r\nx: y")
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
    assert "é%41\r\nx: y" in refusal.value.details()
