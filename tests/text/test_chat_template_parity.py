"""Our prompts against those of transformers.

PAGED_TEST_TEMPLATES names a folder of further *.jinja files to try, and PAGED_TEST_CHATS sets the chats for each.
"""

import copy
import json
import os
import random
from contextlib import closing
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from jinja2 import TemplateError
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from support import conversations
from support.template_driver import TemplateDriver

N_CHATS = int(os.environ.get("PAGED_TEST_CHATS", "150"))
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
HELLO = [{"role": "user", "content": "Hello"}]
LOOPING_MACRO = "{% macro f(n, x) %}{% for c in x %}{% endfor %}{% endmacro %}"
# The tool-call parser, the reasoning parser, and whether content is wanted as parts.
SHARED = {
    "cohere2": ("none", "none", False),
    "deepseekv3": ("none", "qwen3", False),
    "gemma3": ("none", "none", True),
    "gptoss": ("none", "none", False),
    "llama3": ("none", "none", False),
    "llama3_1": ("llama3_json", "none", False),
    "phi3": ("none", "none", False),
    "qwen2_5": ("hermes", "none", False),
    "qwen3": ("hermes", "qwen3", False),
}
FURTHER = (
    sorted(Path(os.environ["PAGED_TEST_TEMPLATES"]).glob("*.jinja")) if "PAGED_TEST_TEMPLATES" in os.environ else []
)


@pytest.fixture(scope="module")
def ours(build_dir):
    with closing(TemplateDriver(build_dir)) as driver:
        yield driver


@pytest.fixture
def template_path(shared_data, name):
    return name if isinstance(name, Path) else shared_data / f"chat-templates/{name}.jinja"


def with_string_arguments(messages):
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return messages


def reference(render, messages, kwargs, **options):
    """The prompt, or the exception. A template that trips over a call's arguments gets them again as a string."""
    errors = []
    for attempt in (messages, with_string_arguments(messages)):
        try:
            return render(attempt, **options, **kwargs)
        except Exception as error:
            errors.append(error)
            if type(error) is TemplateError:
                break
    return errors[0]


def compare_chats(ours, render, extra_kwargs, **where):
    """Returns how many chats were rendered rather than refused."""
    n_rendered = 0
    for seed in range(N_CHATS):
        rng = random.Random(seed)
        chat = conversations.conversation(rng, rng.randint(1, 4))
        chat["kwargs"] |= extra_kwargs
        want, got = reference(render, **chat), ours.ask(**where, **chat)
        if not isinstance(want, str):
            assert "error" in got, f"seed {seed}: transformers says {want!r}"
            assert type(want) is not TemplateError or got["error"][:40] == str(want).split("\0")[0][:40]
            continue
        if got.get("text") != want:  # the date may have changed between the renders
            want = reference(render, **chat)
        assert got.get("text", got.get("error")) == want, f"seed {seed}"
        n_rendered += 1
    return n_rendered


@pytest.mark.parametrize("name", [*SHARED, *FURTHER], ids=lambda name: Path(name).stem)
def test_published_templates(ours, name, template_path):
    source = template_path.read_text()

    def render(messages, **options):
        return render_jinja_template([messages], chat_template=source, **options)[0][0]

    n_rendered = compare_chats(ours, render, TOKENS, template=template_path)
    assert name not in SHARED or n_rendered > N_CHATS / 3


def test_smollm2_from_its_folder(ours):
    try:
        folder = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*token*.json", "config.json"]
        )
    except OSError as error:
        pytest.skip(f"cannot download the tokenizer: {error}")
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def render(messages, **options):
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)

    assert compare_chats(ours, render, {}, folder=folder) > N_CHATS / 3


@pytest.mark.parametrize("name", SHARED)
def test_what_is_inferred(ours, name, template_path):
    got = ours.ask(template=template_path, messages=HELLO)
    assert (got["tool_parser"], got["reasoning_parser"], got["wants_parts"]) == SHARED[name]


@pytest.mark.parametrize(
    ("source", "wants_parts"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", False),
        ("{% for m in messages %}{% for c in m.tool_calls %}{% endfor %}{% endfor %}", False),
        ("{% for d in documents %}{% for c in d.content %}{% endfor %}{% endfor %}", False),
        ("{% for m in messages %}{% for c in m['content'] | selectattr('text') %}{% endfor %}{% endfor %}", True),
        (
            "{% set a = messages[1:] %}{% set b = a %}{% for m in b %}{% for c in m.content %}{% endfor %}{% endfor %}",
            True,
        ),
        (LOOPING_MACRO + "{% for m in messages %}{{ f(1, m.content) }}{% endfor %}", True),
        (LOOPING_MACRO + "{% for m in messages %}{{ f(n=m.content) }}{% endfor %}", False),
    ],
)
def test_content_form(ours, source, wants_parts):
    assert ours.ask(template=source, messages=HELLO)["wants_parts"] == wants_parts


@pytest.mark.parametrize("as_files", [True, False])
@pytest.mark.parametrize("tools", [None, [], [{"type": "function"}]])
def test_folders_that_transformers_writes(ours, tmp_path, as_files, tools):
    tail = "{{ bos_token }}|{{ eos_token }}|{{ pad_token is defined }}|{{ image_token }}|{{ tools }}|{{ documents }}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), extra_special_tokens={"image_token": "<img>"}, **TOKENS
    )
    tokenizer.chat_template = {"default": "plain" + tail, "tool_use": "tools" + tail, "rag": "unused"}
    tokenizer.save_pretrained(tmp_path, save_jinja_files=as_files)
    want = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(HELLO, tools=tools, tokenize=False)
    assert ours.ask(folder=tmp_path, messages=HELLO, tools=tools)["text"] == want


def test_where_the_template_comes_from(ours, tmp_path):
    def render(**options):
        return ours.ask(folder=tmp_path, messages=HELLO, **options)

    assert render()["not_found"]
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"bos_token": {"content": "<s>"}}))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ bos_token }}json"}))
    assert render()["text"] == "<s>json"
    config = {"chat_template": "{{ bos_token }}config", "model_max_length": 10**30, "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert render()["text"] == "<s>config"
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}file\n")
    assert render()["text"] == "<s>file"
    assert render(template="{{ bos_token }}flag")["text"] == "<s>flag"
    assert render(kwargs={"bos_token": "B", "messages": []})["text"] == "Bfile"

    missing = render(template=tmp_path / "typo.jinja")
    assert "typo.jinja: no such" in missing["error"] and not missing["not_found"]
    (tmp_path / "chat_template.jinja").write_text("one\n{% if %}")
    assert "chat_template.jinja: line 2: expected an expression" in render()["error"]
    (tmp_path / "tokenizer_config.json").write_text("{")
    assert "tokenizer_config.json: line 1" in render()["error"]


def plain_text(rng):
    return "".join(
        rng.choices(["Hi", " ", "\n", "a < b", "{x}", "日本語😀", "<tool", '"'], k=rng.randint(0, 5))
    ).strip()


def model_reply(rng, name):
    """What a model that was trained on this template would write."""

    def call(key):
        size = rng.choice([0, 0, 1000])
        arguments = conversations.json_object(rng) | ({"long": "é" * size} if size else {})
        return json.dumps({"name": rng.choice(conversations.NAMES), key: arguments}, ensure_ascii=False)

    if name == "llama3_1":
        return rng.choice([call("parameters"), plain_text(rng), '{"name": "Ada", "age": 36}'])
    calls = [f"<tool_call>\n{call('arguments')}\n</tool_call>" for _ in range(rng.randint(0, 3))]
    reply = "\n".join(filter(None, [plain_text(rng), *calls]))
    return f"<think>\n{plain_text(rng)}\n</think>\n\n{reply}" if name == "qwen3" else reply


@pytest.mark.parametrize(
    ("name", "end"), [("qwen2_5", "<|im_end|>\n"), ("qwen3", "<|im_end|>\n"), ("llama3_1", "<|eot_id|>")]
)
def test_a_parsed_reply_renders_as_it_was_written(ours, name, end, template_path):
    rng = random.Random(1)
    chat = {"template": template_path, "tools": [conversations.tool(rng, "search")], "kwargs": TOKENS}
    prompt = ours.ask(**chat, messages=HELLO, add_generation_prompt=True)
    parsers = {key: prompt[key] for key in ("tool_parser", "reasoning_parser")}
    n_calls = 0
    for _ in range(200):
        reply = model_reply(rng, name)
        message = {"role": "assistant", "content": ""}
        for kind, text in ours.ask(reply=reply, prompt=prompt["text"], **parsers)["events"]:
            if kind == "name":
                n_calls += 1
                message.setdefault("tool_calls", []).append({"type": "function", "function": {"name": text}})
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] = json.loads(text)
            else:
                message["reasoning_content" if kind == "reasoning" else "content"] = text
        assert ours.ask(**chat, messages=[*HELLO, message])["text"] == prompt["text"] + reply + end
    assert n_calls > 30


def test_arguments_are_checked_as_python_checks_json(ours):
    rng = random.Random(2)
    verdicts = []
    for _ in range(3000):
        arguments = list(json.dumps({"a": conversations.json_value(rng)}))
        at = rng.randrange(1, len(arguments))
        arguments[at : at + rng.randint(0, 1)] = rng.choice(["", *'{}[],:"\\-+.0e1u '])
        call = '{"name": "f", "arguments": ' + "".join(arguments) + "}"
        if len(call) > 256:
            continue
        try:
            want = json.loads(call)["arguments"]
        except ValueError:
            want = None
        reply = f"<tool_call>{call}</tool_call>"
        events = ours.ask(reply=reply, tool_parser="hermes", reasoning_parser="none")["events"]
        if want is None:
            assert events == [["content", reply]]
        else:
            assert events[0] == ["name", "f"] and json.loads(events[1][1]) == want
        verdicts.append(want is None)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8
