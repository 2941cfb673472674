"""--deterministic gives the same bits however a request is batched, cut, cached or preempted."""

import pytest

from support.checkpoints import VOCAB_SIZE, edit_json
from support.parity import Reference, continue_greedily, random_prompts
from support.tiny_model import write_tiny_model

N_NEW = 70
PROMPTS = random_prompts([330, 1, 30, 64, 57, 129, 60, 62], VOCAB_SIZE)
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "seed": 7}


@pytest.fixture
def start(serve, dtype, pytestconfig):
    if pytestconfig.getoption("--attention-backend") == "cudnn":
        pytest.skip("--deterministic refuses cuDNN")

    def start(folder, *flags):
        limits = ["--max-model-len", 512, "--max-num-seqs", 8, "--max-num-batched-tokens", 512]
        return serve(folder, "--deterministic", "--dtype", dtype, *limits, "--kv-cache-tokens", 8192, *flags)

    return start


def outcomes(continuations):
    return [(item.tokens, item.scores) for item in continuations]


@pytest.mark.parametrize("name", ["llama3", "gemma3-v4", "gpt2"])
def test_every_way_to_a_token_gives_the_same_logprobs(name, dtype, device, checkpoint, start):
    roomy = start(checkpoint(name))
    alone = [continue_greedily(roomy, [prompt], N_NEW, **SAMPLED)[0] for prompt in PROMPTS]
    Reference(checkpoint(name), dtype, device).check(alone, greedy=False)

    batched = continue_greedily(roomy, PROMPTS, N_NEW, cache_salt="cold", **SAMPLED)
    assert not any(item.cached_tokens for item in batched)
    assert outcomes(batched) == outcomes(alone)

    cached = continue_greedily(roomy, PROMPTS, N_NEW, **SAMPLED)
    assert cached[0].cached_tokens > 0
    assert outcomes(cached) == outcomes(alone)

    cramped = start(checkpoint(name), "--max-num-batched-tokens", 37, "--kv-cache-tokens", 512, "--threads", 1)
    for attempt in range(20):  # a GPU may finish one request before the next arrives
        crowded = continue_greedily(cramped, PROMPTS[::-1], N_NEW, cache_salt=str(attempt), **SAMPLED)
        assert outcomes(crowded) == outcomes(alone)[::-1]
        if cramped.metrics()["vllm:num_preemptions_total"]:
            break
    else:
        pytest.fail("no request was preempted")

    # What was decoded a token at a time is scored as one prompt.
    for item in alone:
        [scored] = continue_greedily(roomy, [item.prompt + item.tokens], 1, prompt_logprobs=5)
        assert set(item.scores) <= set(scored.scores)


def test_over_http_with_a_schema_penalties_and_pages_from_the_disk(start, tmp_path):
    """In bfloat16 on the CPU too, and with a context that is otherwise cut into spans."""
    folder = write_tiny_model(tmp_path / "model")
    flags = ["--load-format", "dummy", "--dtype", "bfloat16", "--max-model-len", 2048, "--kv-disk-dir", tmp_path / "kv"]
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 40}
    [prompt] = random_prompts([1300], 256)
    request = SAMPLED | {"prompt": prompt, "n": 2, "max_tokens": 30, "logprobs": 3, "frequency_penalty": 0.5}

    def ask(daemon, **fields):
        reply = daemon.post("/v1/completions", request | {"guided_json": schema} | fields).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]

    with start(folder, *flags) as daemon:
        _, choices = ask(daemon)
    assert choices[0]["text"] != choices[1]["text"]
    daemon = start(folder, *flags, "--max-num-batched-tokens", 37, "--threads", 3)
    assert ask(daemon) == (1280, choices)
    assert ask(daemon, cache_salt="cold") == (0, choices)


def test_attention_alone_has_no_weights_to_refuse(start, tmp_path):
    folder = write_tiny_model(tmp_path, model_type="mixtral", quantization_config={"quant_method": "fp8"})
    assert "attention only" in start(folder, "--attention-only").log


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ({}, ["--quantization", "fp8"], "--quantization fp8"),
        ({}, ["--kv-cache-dtype", "fp8"], "--kv-cache-dtype fp8"),
        ({}, ["--attention-backend", "cudnn"], "--attention-backend cudnn"),
        ({}, ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}'], "--speculative-config"),
        ({"quantization_config": {"quant_method": "fp8"}}, [], "an FP8 checkpoint"),
        ({"model_type": "mixtral"}, [], "a mixture of experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(paged, tmp_path, settings, flags, cause):
    folder = write_tiny_model(tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(settings))
    result = paged("serve", folder, "--port", 0, "--load-format", "dummy", "--deterministic", *flags)
    assert result.returncode != 0
    assert any("--deterministic" in line and cause in line for line in result.stderr.splitlines()), result.stderr
