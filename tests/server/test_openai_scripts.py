"""Stops, reasoning and tool calls through the whole server, on a model whose replies are known."""

import json

import openai
import pytest

from support.openai_http import CHAT, COMPLETIONS, both_ways, chunks, essence, refusal, whole
from support.scripted_model import POISON, write_scripted_model
from support.tiny_model import END_OF_TURN

STORY = 'Once upon a time, 日本語 🙂🙃 met "quotes" and\nlines. THE END of it'
WEATHER = {"city": "Zürich", "days": list(range(100, 160))}  # short arguments would come in one piece
SCRIPTS = {
    "1": STORY,
    "2": "<think>\nThey want a forecast.\n</think>\n\nLet me look.\n"
    f'<tool_call>\n{{"name": "weather", "arguments": {json.dumps(WEATHER, ensure_ascii=False)}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    "3": '{"name": "weather", "parameters": {"city": "Oslo"}}',
}
# It shows what it was given, so that /tokenize reveals how messages were converted.
TEMPLATE = "{{ {'messages': messages, 'tools': tools, 'effort': reasoning_effort | default(none)} | tojson }}{{ cue }}"
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tells it.", "parameters": {"type": "object"}}}
    for name in ("weather", "clock")
]
QUESTION = [{"role": "user", "content": "Well?"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"), SCRIPTS, TEMPLATE)


@pytest.fixture(scope="module")
def daemon(module_serve, model):
    return module_serve(model, "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")


def recite(daemon, **fields):
    return both_ways(daemon, COMPLETIONS, **{"prompt": "1", "max_tokens": 200} | fields)["choices"][0]


def chat(daemon, cue, **fields):
    return both_ways(daemon, CHAT, messages=QUESTION, chat_template_kwargs={"cue": cue}, **fields)["choices"][0]


def given_to_template(daemon, **fields):
    return json.loads(whole(daemon, "/detokenize", tokens=whole(daemon, "/tokenize", **fields)["tokens"])["prompt"])


def test_the_ending_token_counts_but_has_no_text(daemon):
    choice = recite(daemon, return_token_ids=True)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (STORY, "stop", None)
    assert (choice["token_ids"][-1], choice["prompt_token_ids"]) == (END_OF_TURN, [ord("1")])
    assert recite(daemon, skip_special_tokens=False)["text"] == STORY
    assert recite(daemon, skip_special_tokens=False, include_stop_str_in_output=True)["text"] == STORY + "<|im_end|>"


@pytest.mark.parametrize("include", [False, True])
def test_any_part_of_the_text_can_be_the_stop(daemon, include):
    for start in range(len(STORY) - 1):
        stop = STORY[start : start + 1 + start % 9]
        choice = recite(daemon, stop=["never", stop], include_stop_str_in_output=include)
        assert choice["text"] == STORY[: STORY.index(stop)] + (stop if include else "")
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)


def test_text_held_for_a_stop_comes_out_at_the_end(daemon):
    assert recite(daemon, stop="END of it all")["text"] == STORY


def test_min_tokens_outranks_stop_strings(daemon):
    choice = recite(daemon, stop=["Once", "THE"], min_tokens=4)
    assert (choice["text"], choice["stop_reason"]) == (STORY.partition("THE")[0], "THE")


def test_a_stop_token_is_the_stop_reason(daemon):
    ids = recite(daemon, return_token_ids=True)["token_ids"]
    choice = recite(daemon, stop_token_ids=[ids[2]], ignore_eos=True, return_token_ids=True)
    assert (choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) == (ids[:3], "stop", ids[2])
    assert choice["text"] == whole(daemon, "/detokenize", tokens=ids[:2])["prompt"]


def test_a_cut_at_any_token_decodes_as_those_tokens_do(daemon):
    ids = recite(daemon, return_token_ids=True)["token_ids"]
    for count in range(1, len(ids)):
        choice = recite(daemon, max_tokens=count)
        assert choice["text"] == whole(daemon, "/detokenize", tokens=ids[:count])["prompt"]
        assert choice["finish_reason"] == "length"


def test_a_fault_ends_its_own_request_with_an_error(daemon):
    assert "finite" in refusal(daemon, COMPLETIONS, {"prompt": ["1", POISON], "n": 2}, 500)
    error = chunks(daemon, COMPLETIONS, prompt=["1", POISON], max_tokens=200)[-1]["error"]
    assert (error["code"], error["type"]) == (500, "server_error")
    assert recite(daemon)["text"] == STORY


def test_logprobs_spell_the_text_even_where_tokens_split_characters(daemon):
    entries = chat(daemon, "1", logprobs=True)["logprobs"]["content"][:-1]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == STORY

    choice = recite(daemon, logprobs=0, echo=True, prompt="é1")
    tokens, offsets = choice["logprobs"]["tokens"][:-1], choice["logprobs"]["text_offset"]
    assert tokens[:3] == ["bytes:\\xc3", "bytes:\\xa9", "1"]
    assert offsets[-1] == len(choice["text"])
    for token, offset in zip(tokens, offsets, strict=False):
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)


def test_reasoning_content_and_calls_are_told_apart(daemon):
    choice = chat(daemon, "2", tools=TOOLS)
    message = choice["message"]
    assert message["reasoning"] == message["reasoning_content"] == "They want a forecast."
    assert (message["content"], choice["finish_reason"]) == ("Let me look.", "tool_calls")
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]
    assert calls == [("weather", WEATHER), ("clock", {})]
    assert len({call["id"] for call in message["tool_calls"]}) == 2


@pytest.mark.parametrize("fields", [{}, {"tools": []}, {"tools": TOOLS, "tool_choice": "none"}])
def test_calls_stay_text_unless_tools_are_offered(daemon, fields):
    choice = chat(daemon, "2", **fields)
    assert choice["message"]["content"] == SCRIPTS["2"].partition("</think>\n\n")[2]
    assert "tool_calls" not in choice["message"]
    assert choice["finish_reason"] == "stop"


def test_later_calls_and_reasoning_can_be_left_out(daemon):
    message = chat(daemon, "2", tools=TOOLS, parallel_tool_calls=False, include_reasoning=False)["message"]
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["weather"]
    assert message["reasoning"] is None


def test_text_completions_are_not_parsed(daemon):
    assert recite(daemon, prompt="2", skip_special_tokens=False)["text"] == SCRIPTS["2"]


def test_a_reply_cut_anywhere_serves_as_history(daemon):
    n_tokens = len(chat(daemon, "2", return_token_ids=True)["token_ids"])
    for count in range(1, n_tokens, 5):
        choice = chat(daemon, "2", tools=TOOLS, max_tokens=count)
        assert choice["finish_reason"] == "length"
        whole(daemon, CHAT, messages=[*QUESTION, choice["message"], *QUESTION], tools=TOOLS, max_tokens=1)


def test_the_openai_client_completes_a_tool_round(daemon):
    client = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0)
    request = {"model": "", "tools": TOOLS, "extra_body": {"chat_template_kwargs": {"cue": "2"}}}
    with client.chat.completions.stream(messages=QUESTION, **request) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert [json.loads(call.function.arguments) for call in streamed.tool_calls] == [WEATHER, {}]

    message = client.chat.completions.create(messages=QUESTION, **request).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "fine"} for call in message.tool_calls]
    assert client.chat.completions.create(messages=[*QUESTION, message, *results], **request).choices
    seen = given_to_template(daemon, messages=[*QUESTION, message.model_dump(), *results], tools=TOOLS)
    assert [call["function"]["arguments"] for call in seen["messages"][1]["tool_calls"]] == [WEATHER, {}]
    assert None not in seen["messages"][1].values()
    assert (seen["messages"][2:], seen["tools"]) == (results, TOOLS)


@pytest.mark.parametrize("cue", ["1", "2"])
def test_strict_tools_leave_a_well_formed_reply_as_it_is(daemon, cue):
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    assert essence(chat(daemon, cue, tools=strict)) == essence(chat(daemon, cue, tools=TOOLS))
    assert given_to_template(daemon, messages=QUESTION, tools=strict)["tools"] == strict


def test_huge_integers_are_rounded_in_a_schema_but_not_in_a_call(daemon):
    def tools(*values):
        return [{"type": "function", "function": {"name": "f", "parameters": {"enum": values}}}]

    exact, huge = [2**63 - 1, -(2**63), 1e-300, f'"{2**64}'], [2**63, 2**64 - 1, -(2**63) - 1, 10**30]
    call = {"function": {"name": "f", "arguments": json.dumps({"id": 2**64 - 1})}}
    messages = [{"role": "assistant", "tool_calls": [call]}]
    seen = given_to_template(daemon, messages=messages, tools=tools(*exact, *huge))
    assert json.dumps(seen["tools"]) == json.dumps(tools(*exact, *map(float, huge)))
    assert seen["messages"][0]["tool_calls"] == [call]


def test_messages_reach_the_template_as_vllm_converts_them(daemon):
    parts = [{"type": "text", "text": "a"}, "b", {"type": "refusal", "refusal": "c"}]
    messages = [
        {"role": "developer", "content": parts, "name": "dev"},
        {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": []},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": ""}}]},
    ]
    seen = given_to_template(daemon, messages=messages, reasoning_effort="low")
    assert seen["messages"] == [
        {"role": "system", "content": "a\nb\nc", "name": "dev"},
        {"role": "assistant", "content": "", "reasoning": "hm", "reasoning_content": "hm"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
    ]
    assert seen["effort"] == "low"


def test_a_calls_first_piece_has_its_id_and_name(daemon):
    stream = chunks(daemon, CHAT, messages=QUESTION, tools=TOOLS, chat_template_kwargs={"cue": "2"})
    first, *rest = (c for chunk in stream for c in chunk["choices"][0]["delta"].get("tool_calls", []) if not c["index"])
    assert (first["type"], first["function"]["name"], first["id"][:5]) == ("function", "weather", "call_")
    assert rest, "the arguments were not streamed"
    assert all(set(piece) == {"index", "function"} and set(piece["function"]) == {"arguments"} for piece in rest)


def test_llama_calls_and_a_template_that_wants_parts(serve, model):
    template = (
        "{% for m in messages %}{{ raise_exception('no tools here') if m.role == 'tool' }}"
        "{{ 'developer' if m.role == 'developer' }}"
        "{% for part in m['content'] %}[{{ part.text }}]{% endfor %}{% endfor %}3"
    )
    daemon = serve(model, "--tool-call-parser", "llama3_json", "--chat-template", template)
    message = both_ways(daemon, CHAT, messages=QUESTION, tools=TOOLS)["choices"][0]["message"]
    assert message["content"] is None
    assert message["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}

    messages = [
        {"role": "developer", "content": "a"},
        {"role": "user", "content": ["b", {"type": "text", "text": "c"}]},
    ]
    assert bytes(whole(daemon, "/tokenize", messages=messages)["tokens"]) == b"developer[a][b][c]3"
    assert "no tools here" in refusal(daemon, CHAT, {"messages": [{"role": "tool", "content": "x"}], "stream": True})
