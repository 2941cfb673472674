"""What the HTTP API takes and refuses, and the shape of its replies, on a random model with one token per byte."""

import json
import random
import select
import socket
import struct

import pytest

from support.daemon import wait_until
from support.openai_http import CHAT, COMPLETIONS, both_ways, chunks, error_of, refusal, whole
from support.tiny_model import CHAT_TEMPLATE, CONFIG, byte_tokenizer, write_tiny_model

LIMIT, VOCAB = CONFIG["max_position_embeddings"], CONFIG["vocab_size"]
HELLO = [{"role": "user", "content": "Hello"}]
BASES = {COMPLETIONS: {"prompt": "Hello", "max_tokens": 2}, CHAT: {"messages": HELLO, "max_tokens": 2}}
FIXED = {"seed": 1, "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "f"}}

# The error must name the field.
BAD_VALUES = {
    "best_of": [2],
    "bad_words": [["x"]],
    "allowed_token_ids": [[1]],
    "cache_salt": [1, "x" * 1025],
    "chat_template": ["{{ 1 }}"],
    "frequency_penalty": [2.1, -2.1],
    "functions": [[{"name": "f"}]],
    "guided_choice": [[], [1]],
    "guided_grammar": ["a"],
    "guided_json": [1, "{", {"if": {}}],
    "guided_regex": [1, "("],
    "ignore_eos": [1, "true"],
    "logit_bias": [[], {"x": 1}, {"-1": 1}, {"1": "2"}, {str(VOCAB): 1}, {"1": 1, "01": 2}, {"9" * 30: 1}],
    "max_tokens": [0, -1, 1.5, "2", LIMIT, 2**63 - 1, 1e300],
    "min_p": [-0.1, 1.1],
    "min_tokens": [-1, 3],
    "model": [1],
    "n": [0, 129, 2**62],
    "presence_penalty": [2.1],
    "priority": [2**31],
    "prompt_logprobs": [-1, 21],
    "repetition_penalty": [0, -1, 1e300],
    "response_format": [1, {"type": "yaml"}, {"type": "json_schema", "json_schema": {}}],
    "seed": ["1", 2**63],
    "stop": [1, "", [""], [1], ["a"] * 65, "a" * 1025],
    "stop_token_ids": [1, [-1], [VOCAB], [2**32], [1] * 129],
    "stream_options": [True, {"include_usage": 1}],
    "structured_outputs": [1, {"regex": "a", "choice": ["a"]}, {"json_object": 1}],
    "suffix": ["x"],
    "temperature": [-0.1, 1e300, "hot", True],
    "top_k": [-2, 0.5],
    "top_p": [0, 1.1],
    "truncate_prompt_tokens": [0, -2],
    "use_beam_search": [True],
}


@pytest.mark.parametrize("path", BASES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_value_is_refused_by_name_before_any_stream_byte(tiny_daemon, path, stream):
    for field, values in BAD_VALUES.items():
        for value in values:
            error = error_of(tiny_daemon, path, BASES[path] | {"stream": stream, field: value})
            assert field in error["message"], value
            if "context length" not in error["message"]:
                assert error["param"].partition(".")[0] == field, error


@pytest.mark.parametrize(
    ("path", "fields", "status", "param"),
    [
        (CHAT, {"model": "other"}, 404, "model"),
        (CHAT, {"max_completion_tokens": 0}, 400, "max_completion_tokens"),
        (CHAT, {"messages": [*HELLO, {"role": "user"}]}, 400, "messages[1]"),
        (CHAT, {"tool_choice": "required"}, 400, "tool_choice"),
        (COMPLETIONS, {"prompt": [VOCAB]}, 400, "prompt"),
        (COMPLETIONS, {"prompt": ["a", 1]}, 400, "prompt[1]"),
        (COMPLETIONS, {"prompt": [1] * LIMIT}, 400, None),
    ],
)
def test_param_is_the_field_at_fault(tiny_daemon, path, fields, status, param):
    assert error_of(tiny_daemon, path, BASES[path] | fields, status)["param"] == param


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": None}, "prompt is required"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["a", ""]}, "prompt[1]: the prompt is empty"),
        ({"prompt": 1}, "prompt must be"),
        ({"prompt": [1, "a"]}, "item 1"),
        ({"prompt": ["a", [1]]}, "must be a string"),
        ({"prompt": [VOCAB]}, "outside the vocabulary"),
        ({"prompt": [[1], [-1]]}, "outside the vocabulary"),
        ({"prompt": [2**32 + 1]}, "outside the vocabulary"),
        ({"prompt": [1] * LIMIT, "max_tokens": None}, f"maximum context length is {LIMIT}"),
        ({"prompt": "a" * 2_000_000}, f"maximum context length is {LIMIT}"),
        ({"prompt": ["a"] * 2049}, "at most 2048"),
        ({"prompt": ["a"] * 17, "n": 128}, "at most 2048"),
        ({"prompt": "a" * 4000, "n": 128, "echo": True, "logprobs": 20}, "split the request"),
        ({"logprobs": 21}, "logprobs"),
        ({"logprobs": True}, "logprobs"),
        ({"logit_bias": {str(i): 1 for i in range(1025)}}, "at most 1024"),
        ({"prompt_logprobs": 1}, "cannot be streamed"),
        ({"stream": False, "stream_options": {"include_usage": True}}, "needs stream"),
    ],
)
def test_bad_completions(tiny_daemon, fields, cause):
    assert cause in refusal(tiny_daemon, COMPLETIONS, BASES[COMPLETIONS] | {"stream": True} | fields)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "non-empty array"),
        ({"messages": "hi"}, "non-empty array"),
        ({"messages": [*HELLO, "hi"]}, "messages[1]"),
        ({"messages": [{"content": "hi"}]}, "role"),
        ({"messages": [{"role": "usr", "content": "hi"}]}, '"usr"'),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": 1}]}, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "text must be a string"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls"),
        ({"messages": [{"role": "user", "content": "a" * LIMIT}]}, "maximum context length"),
        ({"messages": HELLO * 5000, "n": 0}, "n must be"),
        ({"tools": [TOOL]}, "--tool-call-parser"),
        ({"tools": {}}, "tools"),
        ({"tools": [{"type": "function"}], "tool_choice": "none"}, "tools[0]"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "none"}, "web_search"),
        ({"tools": [TOOL], "tool_choice": "any"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function"}}, "tool_choice"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        ({"logprobs": 1}, "logprobs"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"modalities": ["audio"]}, "modalities"),
    ],
)
def test_bad_chats(tiny_daemon, fields, cause):
    assert cause in refusal(tiny_daemon, CHAT, BASES[CHAT] | {"stream": True} | fields)


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/tokenize", "/detokenize"])
def test_bad_json(tiny_daemon, path):
    for body in (b"", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"top_p": NaN}', b'{"a": "\\'):
        assert "invalid JSON" in refusal(tiny_daemon, path, body)
    assert "object" in refusal(tiny_daemon, path, b"[]")
    assert "nested" in refusal(tiny_daemon, path, b'{"a":' + b"[" * 64 + b"]" * 64 + b"}")
    assert "objects and arrays" in refusal(tiny_daemon, path, b"[" + b"{}," * 600_000 + b"{}]", 413)


def test_any_value_in_any_place_gets_an_answer(tiny_daemon):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    messages = [{"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [call]}, *HELLO]
    fields = {"echo": True, "stop": ["a"], "logit_bias": {"1": 1}, "tools": [TOOL], "tool_choice": "none", "n": 2}
    fields |= {"messages": messages, "prompt": [[1], [2]], "tokens": [1], "reasoning_effort": "low", "documents": []}
    oddities = [None, True, -1, 0, 3, 0.5, 2**63 - 1, "", "\0", "é" * 300, [], [[]], [None], {}, {"": {}}]
    rng = random.Random(0)

    def mutate(value):
        if isinstance(value, list | dict) and value and rng.random() < 0.85:
            key = rng.choice(range(len(value)) if isinstance(value, list) else list(value))
            value = value.copy()
            value[key] = mutate(value[key])
            return value
        return rng.choice(oddities)

    statuses = set()
    for _ in range(400):
        path = rng.choice([COMPLETIONS, CHAT, CHAT, "/tokenize", "/detokenize"])
        body = mutate({k: v for k, v in fields.items() if (k, path) != ("prompt", "/tokenize")})
        response = tiny_daemon.post(path, body | {"max_tokens": 1} if isinstance(body, dict) else body)
        statuses.add(response.status)
        assert ("error" in response.json()) == (response.status != 200)
    assert statuses == {200, 400}


def test_nulls_neutral_values_and_descriptions_change_nothing(tiny_daemon):
    extras = dict.fromkeys(BAD_VALUES) | {"user": "me", "metadata": {}, "best_of": 1, "length_penalty": 1.0}
    extras |= {"response_format": {"type": "text"}, "use_beam_search": False, "stop": [], "top_k": -1, "n": 1.0}
    for path, base in BASES.items():
        assert (
            whole(tiny_daemon, path, **extras | base | FIXED)["choices"]
            == (whole(tiny_daemon, path, **base | FIXED)["choices"])
        )


def test_unknown_fields_are_logged_once(tiny_daemon):
    for _ in range(2):
        whole(tiny_daemon, COMPLETIONS, **BASES[COMPLETIONS], frobnicate="secret", **{"new\nline": 1})
    (line,) = (line for line in tiny_daemon.log.splitlines() if "frobnicate" in line)
    assert "line" in line
    assert "secret" not in line


def test_models_and_routes(tiny_daemon):
    (model,) = tiny_daemon.get("/v1/models").json()["data"]
    assert (model["id"], model["object"], model["max_model_len"], model["vocab_size"]) == (
        "tiny",
        "model",
        LIMIT,
        VOCAB,
    )
    assert tiny_daemon.get("/v1/models/t%69ny").json()["id"] == "tiny"
    assert tiny_daemon.get("/v1/models/").json()["object"] == "list"
    assert tiny_daemon.get("/v1/models/other").status == 404
    assert "other" in refusal(tiny_daemon, CHAT, BASES[CHAT] | {"model": "other"}, 404)
    assert "other" in refusal(tiny_daemon, "/tokenize", {"model": "other", "prompt": "a"}, 404)
    assert "/v1/embeddings" in refusal(tiny_daemon, "/v1/embeddings", {}, 404)
    assert "GET" in refusal(tiny_daemon, "/v1/models", {}, 405)
    assert tiny_daemon.get(CHAT).headers["allow"] == "POST"
    assert tiny_daemon.get("/version").json()["version"].count(".") == 2


def test_the_tokenizer_routes(tiny_daemon):
    reply = whole(tiny_daemon, "/tokenize", prompt="a \0[[<|im_end|>", return_token_strs=True)
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == ([97, 32, 0, 91, 91, 258], 6, LIMIT)
    assert reply["token_strs"] == ["a", "Ġ", "Ā", "[", "[", "<|im_end|>"]
    assert whole(tiny_daemon, "/detokenize", tokens=[*reply["tokens"], VOCAB - 1])["prompt"] == "a \0[[<|im_end|>"
    assert whole(tiny_daemon, "/tokenize", prompt='"[' * 50_000)["count"] == 100_000
    assert whole(tiny_daemon, "/tokenize", prompt="")["tokens"] == []
    assert whole(tiny_daemon, "/detokenize", tokens=[])["prompt"] == ""
    assert "outside the vocabulary" in refusal(tiny_daemon, "/detokenize", {"tokens": [VOCAB]})
    assert "not both" in refusal(tiny_daemon, "/tokenize", {"prompt": "a", "messages": HELLO})
    info = tiny_daemon.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", CHAT_TEMPLATE)


def test_batches_are_numbered_by_prompt_then_sample(tiny_daemon):
    prompts = ["first", "the second"]
    reply = both_ways(tiny_daemon, COMPLETIONS, prompt=prompts, n=3, echo=True, return_token_ids=True, **FIXED)
    for index, choice in enumerate(reply["choices"]):
        assert choice["text"].startswith(prompts[index // 3])
        assert bytes(choice["prompt_token_ids"]).decode() == prompts[index // 3]
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"][:3]}) == 3
    assert reply["usage"] == {
        "prompt_tokens": 15,
        "completion_tokens": 6 * 16,
        "total_tokens": 111,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    as_ids = [list(prompt.encode()) for prompt in prompts]
    same = whole(tiny_daemon, COMPLETIONS, prompt=as_ids, n=3, echo=True, return_token_ids=True, **FIXED)
    assert same["choices"] == reply["choices"]


def test_only_a_seed_makes_samples_repeat(tiny_daemon):
    def sample(**fields):
        reply = whole(tiny_daemon, COMPLETIONS, prompt=["a", "a"], return_token_ids=True, ignore_eos=True, **fields)
        return [tuple(choice["token_ids"]) for choice in reply["choices"]]

    assert len({*sample(seed=0), *sample(seed=0)}) == 1
    assert len({*sample(), *sample(), *sample(seed=-1)}) == 6
    assert len({*sample(temperature=0), *sample(temperature=9e-6), *sample(top_k=1), *sample(top_p=1e-99)}) == 1


@pytest.mark.parametrize("length", [1, 9, 700])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_with_logprobs(tiny_daemon, length, max_tokens):
    fields = {"prompt": ["a" * length, "b" * length], "echo": True, "logprobs": 0, "max_tokens": max_tokens, "n": 2}
    for choice in both_ways(tiny_daemon, COMPLETIONS, **fields, **FIXED)["choices"]:
        logprobs = choice["logprobs"]
        assert {len(column) for column in logprobs.values()} == {length + max_tokens}
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["text_offset"][:length] == list(range(length))
        own = [{token: logprob} for token, logprob in zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)]
        assert logprobs["top_logprobs"][1:] == own[1:]
        assert choice["finish_reason"] == "length"


def test_alternatives_never_share_a_key(tiny_daemon):
    logprobs = whole(tiny_daemon, COMPLETIONS, prompt="a", logprobs=20, **FIXED)["choices"][0]["logprobs"]
    assert {len(top) for top in logprobs["top_logprobs"]} <= {20, 21}
    choice = whole(
        tiny_daemon, COMPLETIONS, prompt="a", logprobs=1, return_token_ids=True, return_tokens_as_token_ids=True
    )["choices"][0]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


def test_logprobs_with_a_tokenizer_that_adds_a_space_and_has_byte_tokens(serve, tmp_path):
    vocabulary = ["<s>", "▁", "a", "▁a", "<0x20>", "<0x61>"]
    folder = write_tiny_model(tmp_path, tokenizer=False, vocab_size=len(vocabulary))
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    tokenizer = {
        "added_tokens": [byte_tokenizer()["added_tokens"][0] | {"id": 0, "content": "<s>"}],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
            "special_tokens": {"<s>": {"ids": [0]}},
        },
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate(vocabulary)}, "merges": ["▁ a"]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    fields = {"prompt": "a aa", "echo": True, "logprobs": 6, "max_tokens": 2, "logit_bias": {"5": 100}}
    choice = both_ways(serve(folder, "--load-format", "dummy"), COMPLETIONS, **fields)["choices"][0]
    logprobs = choice["logprobs"]
    assert (choice["text"], logprobs["tokens"]) == ("a aaaa", ["<s>", " a", " a", "a", "a", "a"])
    assert logprobs["text_offset"] == [0, 0, 1, 3, 4, 5]
    assert [len(top) for top in logprobs["top_logprobs"][1:]] == [6] * 5
    assert [top["a"] for top in logprobs["top_logprobs"][3:]] == logprobs["token_logprobs"][3:]


def test_the_context_can_be_filled_exactly(tiny_daemon):
    def usage(**fields):
        counts = whole(tiny_daemon, COMPLETIONS, **fields, **FIXED)["usage"]
        return counts["prompt_tokens"], counts["completion_tokens"]

    assert usage(prompt=[1] * (LIMIT - 3)) == (LIMIT - 3, 3)
    assert usage(prompt=[1] * LIMIT, echo=True, max_tokens=0) == (LIMIT, 0)
    assert usage(prompt="\1" * 3 * LIMIT, truncate_prompt_tokens=-1, max_tokens=5) == (LIMIT - 5, 5)
    reply = whole(tiny_daemon, COMPLETIONS, prompt="abcdef", truncate_prompt_tokens=2, echo=True, max_tokens=0)
    assert reply["choices"][0]["text"] == "ef"


def test_a_chat_stream(tiny_daemon):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"messages": HELLO, "max_tokens": 9, "max_completion_tokens": 4, "return_token_ids": True, **FIXED}
    stream = chunks(tiny_daemon, CHAT, **fields, stream_options=options)
    assert stream[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert stream[0]["prompt_token_ids"] == whole(tiny_daemon, "/tokenize", messages=HELLO)["tokens"]
    assert [chunk["usage"]["completion_tokens"] for chunk in stream] == [0, 1, 2, 3, 4, 4]
    assert {(chunk["object"], chunk["model"]) for chunk in stream} == {("chat.completion.chunk", "tiny")}
    assert not any("usage" in chunk for chunk in chunks(tiny_daemon, CHAT, **fields))
    both_ways(tiny_daemon, CHAT, **fields, n=2, logprobs=True)


def test_an_open_assistant_message_is_continued(tiny_daemon):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    fields = {"messages": messages, "continue_final_message": True, "max_tokens": 2, "return_token_ids": True, **FIXED}
    plain, echoed = whole(tiny_daemon, CHAT, **fields), both_ways(tiny_daemon, CHAT, **fields, echo=True)
    assert bytes(plain["prompt_token_ids"][-14:]) == b"assistant\nWell"
    assert echoed["choices"][0]["message"]["content"] == "Well" + plain["choices"][0]["message"]["content"]


def test_the_request_id_names_the_reply(tiny_daemon):
    response = tiny_daemon.post(CHAT, BASES[CHAT], {"x-request-id": "abc-1"})
    assert (response.json()["id"], response.headers["x-request-id"]) == ("chatcmpl-abc-1", "abc-1")


def test_cached_tokens_follow_the_salt(tiny_daemon):
    def cached(salt):
        reply = whole(tiny_daemon, COMPLETIONS, prompt="salted " * 40, n=2, max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 256, 0]


def test_clients_that_leave_at_any_stage_leave_nothing_behind(tiny_daemon):
    long_reply = {"max_tokens": 3000, "ignore_eos": True, "n": 2}
    requests = [
        (COMPLETIONS, {"prompt": "a", **long_reply}),
        (CHAT, {"messages": HELLO, "stream": True, **long_reply}),
        (COMPLETIONS, {"prompt": "a" * 900, "echo": True, "logprobs": 20, "stream": True, **long_reply}),
        (COMPLETIONS, {"prompt": "a " * 100_000, "truncate_prompt_tokens": 9, **long_reply}),
        (CHAT, {"messages": HELLO * 5000, "truncate_prompt_tokens": 9, **long_reply}),
        ("/tokenize", {"prompt": "a " * 100_000}),
    ]
    for patience in (0, 0.002, 0.05):
        for path, fields in requests:
            body = json.dumps(fields)
            with socket.create_connection((tiny_daemon.host, tiny_daemon.port)) as client:
                client.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                select.select([client], [], [], patience)
    gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    wait_until(lambda: not any(tiny_daemon.metrics()[name] for name in gauges), "the engine to fall idle")
    whole(tiny_daemon, CHAT, **BASES[CHAT])


def test_without_a_tokenizer_ids_go_in_and_out_and_defaults_come_from_the_model(serve, tmp_path):
    model = write_tiny_model(tmp_path / "bare", tokenizer=False)
    defaults = {"do_sample": True, "top_k": 1, "max_new_tokens": 5, "eos_token_id": [7, 8]}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    daemon = serve(model, "--load-format", "dummy", "--max-num-seqs", 1, "--max-queued-requests", 2)

    def ids(**fields):
        return whole(daemon, COMPLETIONS, prompt=[1], return_token_ids=True, **fields)["choices"][0]["token_ids"]

    assert len(ids(ignore_eos=True)) == 5
    assert ids(max_tokens=9) == ids(max_tokens=9, temperature=0) != ids(max_tokens=9, top_k=0, seed=0)
    assert ids(logit_bias={"8": 100}) == [8]
    assert ids(logit_bias={"8": 100}, min_tokens=2)[2:] == [8]
    assert len(chunks(daemon, COMPLETIONS, prompt=[1], max_tokens=3, logprobs=1, ignore_eos=True)) == 3
    for path, body in (*BASES.items(), (COMPLETIONS, {"prompt": [1], "stop": "a"}), ("/tokenize", {"prompt": "a"})):
        assert "tokenizer" in refusal(daemon, path, body)

    response = daemon.post(COMPLETIONS, {"prompt": [[1]] * 200, "max_tokens": 4000, "ignore_eos": True, "stream": True})
    assert (response.status, response.json()["error"]["type"]) == (429, "rate_limit_error")
    assert response.headers["retry-after"]
    wait_until(lambda: not daemon.metrics()["vllm:num_requests_running"], "the refused batch to be withdrawn")
