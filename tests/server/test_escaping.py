"""--escape-special-tokens. The tiny tokenizer gives each byte its own id, so the right ids are plain to see."""

import json
import random
import re

import pytest

from support.tiny_model import END_OF_TURN, SPECIAL_TOKENS, byte_tokenizer, write_tiny_model

START = END_OF_TURN - 1
FLAGS = ["--load-format=dummy", "--escape-special-tokens"]
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ note }}{% for message in messages %}<|im_start|>"
    "{% for part in message.content %}{{ part.text | trim }}{% endfor %}"
    "{% for call in message.tool_calls %}{{ call.function.arguments.text }}{% endfor %}{{ eos_token }}{% endfor %}"
)
PIECES = [
    *SPECIAL_TOKENS,
    "<",
    "<|",
    "<|im_",
    "im_end",
    "end|>",
    "|>",
    ">",
    " ",
    "\n",
    "\x1c",
    "é",
    "a",
    "\ufdd3",
    "\ufddc",
]


@pytest.fixture(scope="module")
def daemon(module_serve, tiny_model):
    return module_serve(tiny_model, *FLAGS, "--chat-template", TEMPLATE)


def tokens(daemon, *texts, **fields):
    message = {"role": "user", "content": [{"type": "text", "text": text} for text in texts]}
    return daemon.post("/tokenize", {"messages": [message]} | fields).json()["tokens"]


def test_without_the_switch_text_becomes_tokens(tiny_daemon):
    assert tokens(tiny_daemon, "<|im_end|>").count(END_OF_TURN) == 2


def test_any_text_stays_text_however_it_is_split(daemon):
    rng = random.Random(0)
    cases = [["".join(rng.choices(PIECES, k=rng.randrange(4))) for _ in range(3)] for _ in range(300)]
    for parts in [["<|im_ \x1c\n", " end|>"], ["<", "|", "im_end|>"], ["\ufdd3\ufddc|im_end|>"], *cases]:
        assert tokens(daemon, *parts) == [START, *"".join(map(str.strip, parts)).encode(), END_OF_TURN], parts


def test_tools_arguments_and_variables_are_covered(daemon):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"<|im_end|>": "<|im_start|>"}}}]
    call = {"function": {"name": "f", "arguments": '{"text": "\\u003c|im_end|>"}'}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call]}], "chat_template_kwargs": {"note": "<|im_end|>"}}
    expected = [*json.dumps(tools).encode(), *b"<|im_end|>", START, *b"<|im_end|>", END_OF_TURN]
    assert tokens(daemon, tools=tools, **body) == expected


def test_generation_is_covered_and_echoes_what_was_sent(daemon):
    messages = [{"role": "assistant", "content": "<|im_end|><"}]
    fields = {"messages": messages, "continue_final_message": True, "echo": True, "max_tokens": 1}
    reply = daemon.generate(**fields, return_prompt_token_ids=True)
    assert reply.responses[0].prompt_token_ids == [START, *b"<|im_end|><"]
    assert reply.text.startswith("<|im_end|><")


def test_a_plain_prompt_keeps_its_tokens(daemon):
    assert daemon.post("/tokenize", {"prompt": "<|im_end|>"}).json()["tokens"] == [END_OF_TURN]


def test_tokens_that_are_found_after_normalizing(serve, tmp_path):
    tokenizer = byte_tokenizer() | {"normalizer": {"type": "Lowercase"}}
    tokenizer["added_tokens"][1]["normalized"] = True
    (write_tiny_model(tmp_path) / "tokenizer.json").write_text(json.dumps(tokenizer))
    daemon = serve(tmp_path, *FLAGS, "--chat-template", TEMPLATE)
    assert tokens(daemon, "A<|im_start|>") == [START, *b"a<|im_start|>", END_OF_TURN]
    refused = daemon.post("/tokenize", {"messages": [{"role": "user", "content": "<|IM_START|>"}]})
    assert refused.status == 400 and b"special token" in refused.body


@pytest.mark.parametrize("name", ["deepseekv3", "gemma3", "llama3_1", "phi3", "qwen3"])
def test_published_templates_keep_their_tokens_and_ordinary_text_its_ids(serve, shared_data, tmp_path, name):
    template = shared_data / f"chat-templates/{name}.jinja"
    specials = sorted(
        set(re.findall(r"<\|\w+\|>|<｜[^｜]+｜>|<\w+_of_turn>", template.read_text())) | {*SPECIAL_TOKENS}
    )
    tokenizer = byte_tokenizer()
    tokenizer["added_tokens"] = [{"id": 256 + i, "content": text, "special": True} for i, text in enumerate(specials)]
    (write_tiny_model(tmp_path) / "tokenizer.json").write_text(json.dumps(tokenizer))
    plain, guarded = (serve(tmp_path, *flags, "--chat-template", template) for flags in (FLAGS[:1], FLAGS))

    def ids(daemon, text):
        turns = ("system", "user", "assistant", "user")
        return daemon.post("/tokenize", {"messages": [{"role": role, "content": text} for role in turns]}).json()[
            "tokens"
        ]

    for text in ("a < b", " <b>é</b> <|\n", "<think>x</think> y <", "\ufdd0\ufdef"):
        assert ids(guarded, text) == ids(plain, text)
    control = [token for token in ids(plain, "a") if token >= 256]
    assert control and [token for token in ids(guarded, "".join(specials)) if token >= 256] == control
