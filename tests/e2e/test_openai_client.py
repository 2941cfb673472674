"""A real model through the `openai` client and curl, against transformers."""

import json
import subprocess
from collections import Counter

import openai
import pytest

from support.openai_http import parse_events

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TOLERANCE = 2e-3


@pytest.fixture(scope="module")
def folder(paged):
    pulled = paged("pull", MODEL)
    if pulled.returncode:
        pytest.skip(f"cannot fetch {MODEL}: {pulled.stderr[-200:]}")
    return pulled.stdout.strip()


@pytest.fixture(scope="module")
def daemon(module_serve, folder):
    flags = ("--device", "cpu", "--dtype", "float32", "--max-model-len", 1024, "--kv-cache-tokens", 4096)
    return module_serve(folder, *flags, "--api-key", "sesame", "--served-model-name", MODEL)


@pytest.fixture(scope="module")
def client(daemon):
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="sesame", max_retries=0)


@pytest.fixture(scope="module")
def tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def logits_after(folder):
    """`logits_after(ids)[i]` is transformers' row for the token that follows ids[i]."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return lambda ids: model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def test_a_chat_has_transformers_prompt_text_and_logprobs(client, tokenizer, logits_after):
    request = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 20}
    reply = client.chat.completions.create(
        **request, logprobs=True, top_logprobs=3, extra_body={"return_token_ids": True}
    )
    choice = reply.choices[0]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False))
    assert reply.prompt_token_ids == prompt
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(choice.token_ids))
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"

    rows = logits_after(prompt + choice.token_ids[:-1])[len(prompt) - 1 :].log_softmax(-1)
    assert choice.token_ids == rows.argmax(-1).tolist()
    for entry, row in zip(choice.logprobs.content, rows, strict=True):
        values, tokens = row.topk(3)
        assert [top.token for top in entry.top_logprobs] == [tokenizer.decode(token) for token in tokens]
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values.tolist(), abs=TOLERANCE)
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)

    with client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.content == choice.message.content


def test_echo_scores_the_prompt_cached_or_not(client, tokenizer, logits_after):
    prompt = " ".join(f"Line {i} is short." for i in range(12))
    ids = tokenizer.encode(prompt)
    assert len(ids) > 64
    rows = logits_after(ids[:-1]).log_softmax(-1)
    expected = [row[token].item() for row, token in zip(rows, ids[1:], strict=True)]

    choice = client.completions.create(model=MODEL, prompt=prompt, echo=True, logprobs=1, max_tokens=0).choices[0]
    assert choice.text == "".join(choice.logprobs.tokens) == prompt
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=TOLERANCE)
    best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
    assert best == pytest.approx(rows.amax(-1).tolist(), abs=TOLERANCE)
    offsets = tokenizer(prompt, return_offsets_mapping=True).offset_mapping
    assert choice.logprobs.text_offset == [start for start, _ in offsets]

    again = client.completions.create(model=MODEL, prompt=ids, max_tokens=1, extra_body={"prompt_logprobs": 2})
    first, *scored = again.choices[0].prompt_logprobs
    own = [entry[str(token)] for entry, token in zip(scored, ids[1:], strict=True)]
    assert first is None
    assert [entry["logprob"] for entry in own] == pytest.approx(expected, abs=TOLERANCE)
    assert [entry["rank"] == 1 for entry in own] == [a == b for a, b in zip(rows.argmax(-1), ids[1:], strict=True)]


@pytest.mark.parametrize(
    "rules",
    [
        {"repetition_penalty": 1.8},
        {"frequency_penalty": 2},
        {"presence_penalty": 2, "frequency_penalty": 1, "repetition_penalty": 1.1},
        {"logit_bias": {"28": -100, "30": 3}},
    ],
)
def test_penalties_and_biases_choose_as_their_definitions_do(client, tokenizer, logits_after, rules):
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor

    prompt = tokenizer.encode("one, two, one, two,")
    extra = rules | {"return_token_ids": True, "ignore_eos": True}
    reply = client.completions.create(model=MODEL, prompt=prompt, temperature=0, max_tokens=14, extra_body=extra)
    tokens = reply.choices[0].token_ids
    rows = logits_after(prompt + tokens[:-1])[len(prompt) - 1 :]
    assert tokens != rows.argmax(-1).tolist(), "the rules made no difference"

    penalise = RepetitionPenaltyLogitsProcessor(float(rules.get("repetition_penalty", 1)))
    for position, row in enumerate(rows):
        for token, bias in rules.get("logit_bias", {}).items():
            row[int(token)] += bias
        row = penalise(torch.tensor([prompt + tokens[:position]]), row[None])[0]
        for token, count in Counter(tokens[:position]).items():
            row[token] -= count * rules.get("frequency_penalty", 0) + rules.get("presence_penalty", 0)
        assert row[tokens[position]] >= row.max() - TOLERANCE


def test_errors_become_the_clients_exceptions(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        client.chat.completions.create(model="gpt-4", messages=QUESTION)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024"):
        client.chat.completions.create(model=MODEL, messages=QUESTION, max_tokens=1024, stream=True)


@pytest.mark.parametrize("protocol", ["--http1.1", "--http2", "--http2-prior-knowledge"])
def test_curl_streams(daemon, protocol):
    body = {"prompt": "The capital of France is", "temperature": 0, "stop": ".", "stream": True}
    command = ["curl", "-sSfN", "--noproxy", "*", protocol, "-H", "Authorization: Bearer sesame"]
    result = subprocess.run(
        [*command, "-d", json.dumps(body), f"{daemon.url}/v1/completions"], capture_output=True, check=True, timeout=300
    )
    assert "".join(chunk["choices"][0]["text"] for chunk in parse_events(result.stdout)) == " Paris"
