"""A conversation as OpenAI's clients send it gives the prompt that transformers makes of its own form."""

import json

import pytest

from support.openai_http import whole
from support.tiny_model import write_tiny_model

SPECIAL = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
ARGUMENTS = {"city": "Zürich", "days": 2}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}}]


def conversation(with_tools, on_the_wire):
    def content(text):
        return [{"type": "text", "text": text}] if on_the_wire else text

    blanks = {"tool_calls": None, "refusal": None, "reasoning": None, "function_call": None} if on_the_wire else {}
    function = {"name": "weather", "arguments": json.dumps(ARGUMENTS) if on_the_wire else ARGUMENTS}
    call = {"id": "call_1", "type": "function", "function": function}
    tool_round = [
        {"role": "assistant", **blanks, "content": None if on_the_wire else "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": content("Rain.")},
    ]
    return [
        {"role": "system", "content": content("Be brief.")},
        {"role": "user", "content": content("Weather?")},
        *(tool_round if with_tools else []),
        {"role": "assistant", "content": "Wet.", **blanks},
        {"role": "user", "content": "Thanks."},
    ]


@pytest.mark.parametrize(
    ("name", "with_tools"),
    [("llama3_1", True), ("qwen2_5", True), ("qwen3", True), ("gptoss", True), ("gemma3", False), ("phi3", False)],
)
def test_published_templates(serve, shared_data, tmp_path, name, with_tools):
    from transformers.utils.chat_template_utils import render_jinja_template

    template = (shared_data / f"chat-templates/{name}.jinja").read_text()
    model = write_tiny_model(tmp_path)
    (model / "tokenizer_config.json").write_text(json.dumps(SPECIAL | {"chat_template": template}))
    daemon = serve(model, "--load-format", "dummy")
    tools = TOOLS if with_tools else None

    tokens = whole(daemon, "/tokenize", messages=conversation(with_tools, True), tools=tools)["tokens"]
    (expected,), _ = render_jinja_template(
        [conversation(with_tools, False)], tools=tools, chat_template=template, add_generation_prompt=True, **SPECIAL
    )
    assert whole(daemon, "/detokenize", tokens=tokens)["prompt"] == expected

    if with_tools:
        messages = conversation(with_tools, True)
        messages[2]["tool_calls"][0]["function"]["arguments"] = '{"city": "Zür'
        tokens = whole(daemon, "/tokenize", messages=messages, tools=tools)["tokens"]
        assert "Zür" in whole(daemon, "/detokenize", tokens=tokens)["prompt"]


def test_broken_arguments_are_left_out_for_a_template_that_needs_an_object(serve, tiny_model):
    template = "{% for c in messages[0].tool_calls %}{{ c.function.arguments | items | list }}{% endfor %}"
    daemon = serve(tiny_model, "--load-format", "dummy", "--chat-template", template)
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ('{"a": 1}', '{"a": "cut sh')]
    tokens = whole(daemon, "/tokenize", messages=[{"role": "assistant", "tool_calls": calls}])["tokens"]
    assert bytes(tokens) == b"[('a', 1)][]"
