"""Speculation may change no answer. The models here choose among few tokens, so many guesses are right."""

import json
import math
import random
import re
from contextlib import contextmanager
from dataclasses import replace

import pytest

from support.checkpoints import SPECS, write_checkpoint
from support.daemon import Generation
from support.parity import N_TOP, Reference, continuation_of, continue_greedily, random_prompts
from support.tiny_model import write_tiny_model

DRAFT_TOKENS = 4
SPECULATE = (
    "--speculative-config",
    json.dumps({"method": "ngram", "num_speculative_tokens": DRAFT_TOKENS, "prompt_lookup_min": 1}),
)
SMALL = ("--kv-cache-tokens", 4096, "--max-num-seqs", 4)
N_CHOICES, TEMPERATURE = 4, 0.7
VOCAB = N_TOP  # so a token's alternatives are its whole distribution
LETTERS = {str(ord("a")): 100, str(ord("b")): 98.5, str(ord("c")): 97.5}


@pytest.fixture(scope="module")
def device(pytestconfig):
    return pytestconfig.getoption("--device")


@pytest.fixture(scope="module")
def dtype(device):
    return "float16" if device == "cuda" else "float32"


@pytest.fixture
def start(serve, tmp_path, device, dtype):
    """Gives a speculating daemon on that checkpoint, and the same in transformers."""

    def start_model(name, *flags):
        few_experts = {"num_experts": VOCAB} if "num_experts" in SPECS[name].config else {}  # a GPU takes no more
        spec = replace(SPECS[name], config=SPECS[name].config | {"vocab_size": VOCAB} | few_experts)
        folder = write_checkpoint(spec, tmp_path, device)
        return serve(folder, "--dtype", dtype, *SMALL, *SPECULATE, *flags), Reference(folder, dtype, device)

    return start_model


@contextmanager
def drafting(daemon, least):
    """At least so many guesses must be accepted within it, and as many rejected."""
    before = daemon.metrics()
    yield
    after = daemon.metrics()
    drafted, accepted = (
        after[name] - before[name]
        for name in ("vllm:spec_decode_num_draft_tokens_total", "vllm:spec_decode_num_accepted_tokens_total")
    )
    assert min(accepted, drafted - accepted) >= least, f"{accepted} of {drafted} guesses were accepted"


def sample_together(daemon, prompt, seed):
    """The choices of one request run side by side however busy the machine is. A tiny model needs such a batch on a
    GPU, where few of a lone stream's drafts would pay."""
    fields = {"max_tokens": 200, "ignore_eos": True, "logprobs": N_TOP, "temperature": TEMPERATURE, "seed": seed}
    responses = daemon.generate(prompt_token_ids=prompt, n=N_CHOICES, **fields).responses
    return [continuation_of(prompt, Generation([r for r in responses if r.index == i])) for i in range(N_CHOICES)]


@pytest.mark.parametrize("name", ["llama3", "mistral", "qwen3-window", "qwen3-moe"])
def test_answers_survive_windows_preemption_and_the_cache(start, name):
    daemon, reference = start(name, "--block-size", 16, "--kv-cache-tokens", 320)
    with drafting(daemon, 10):
        sampled = sample_together(daemon, *random_prompts([17], VOCAB), seed=0)
        greedy = continue_greedily(daemon, random_prompts([1, 15, 33], VOCAB), 200)
    assert daemon.metrics()["vllm:num_preemptions_total"] > 0
    greedy += continue_greedily(daemon, random_prompts([9], VOCAB), 200)
    (again,) = continue_greedily(daemon, [greedy[-1].prompt + greedy[-1].tokens], 20)
    assert again.cached_tokens == 208, "the pages that drafts filled are found again"
    reference.check(sampled, greedy=False)
    reference.check([*greedy, again])


def distributions(result):
    """Of each new token, from the daemon's logprobs."""
    weights = [[0.0] * VOCAB for _ in result.tokens]
    for position, token, logprob in result.scores:
        weights[position - len(result.prompt)][token] = math.exp(logprob / TEMPERATURE)
    return [[weight / sum(row) for weight in row] for row in weights]


def test_sampling_keeps_the_distribution_of_transformers(start):
    """A draw's place within its own distribution is uniform, in any order of the tokens that does not depend on the
    draw. Here the token that followed the last one before comes first, as the likeliest guess. With 9 degrees of
    freedom, chi-square passes 45 once in a million trials."""
    n_bins, rng = 10, random.Random(0)
    daemon, reference = start("llama3")
    with drafting(daemon, 300):
        prompts = random_prompts([8] * 8, VOCAB)
        results = [one for i, prompt in enumerate(prompts) for one in sample_together(daemon, prompt, i * N_CHOICES)]
    reference.check(results, greedy=False)
    counts = [0] * n_bins
    for result in results:
        followers, last = {}, result.prompt[-1]
        for token, chances in zip(result.tokens, distributions(result), strict=True):
            guess = followers.get(last, 0)
            order = [guess, *(other for other in range(VOCAB) if other != guess)]
            place = sum(chances[other] for other in order[: order.index(token)]) + rng.random() * chances[token]
            counts[int(place * n_bins)] += 1
            followers[last], last = token, token
    expected = sum(counts) / n_bins
    assert sum((count - expected) ** 2 / expected for count in counts) < 45, counts


def start_pair(serve, folder, dtype, *flags):
    """Without speculation and with it."""
    return [
        serve(folder, "--load-format", "dummy", "--dtype", dtype, *SMALL, *flags, *more) for more in ((), SPECULATE)
    ]


@pytest.fixture(scope="module")
def pair(module_serve, tiny_model, dtype):
    return start_pair(module_serve, tiny_model, dtype)


def complete(daemon, fields, seed):
    body = {"prompt": "abc", "max_tokens": 90, "logit_bias": LETTERS, "logprobs": 2, "n": 2, "seed": 2 * seed} | fields
    response = daemon.post("/v1/completions", body)
    assert response.status == 200, response.body
    return response.json()


def outline(reply):
    return reply["usage"]["completion_tokens"], [(c["text"], c["finish_reason"]) for c in reply["choices"]]


def logprobs(reply):
    return [logprob for choice in reply["choices"] for logprob in choice["logprobs"]["token_logprobs"]]


def same_replies(pair, device, fields, gpu_tolerance=0.1):
    """Gives the speculating daemon's choices. In 16 bits, rounding decides a draw now and then."""
    with drafting(pair[1], 10):
        plain, fast = ([complete(daemon, fields, seed) for seed in range(8)] for daemon in pair)
    same = [(a, b) for a, b in zip(plain, fast, strict=True) if outline(a) == outline(b)]
    assert len(same) >= len(plain) * (0.5 if device == "cuda" else 1)
    for a, b in same:
        assert logprobs(b) == pytest.approx(logprobs(a), abs=gpu_tolerance if device == "cuda" else 1e-3)
    return [choice for reply in fast for choice in reply["choices"]]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.2, "top_p": 0.95},
        {"frequency_penalty": 0.03, "presence_penalty": 0.5, "repetition_penalty": 1.002},
        {"stop": ["abaaac", "cb"], "include_stop_str_in_output": True},
        {"stop_token_ids": [ord("c")], "min_tokens": 41},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_seed_gives_the_same_reply(pair, device, fields):
    same_replies(pair, device, fields)


def test_drafts_obey_a_constraint_up_to_its_end(pair, device):
    pattern = "(abca|abb|cc){12,15}x"
    for choice in same_replies(pair, device, {"structured_outputs": {"regex": pattern}}):
        assert re.fullmatch(pattern, choice["text"])
        assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "fields", [{"guided_regex": "a{20}bc"}, {"guided_regex": "a{20}b?", "min_tokens": 21}], ids=["form", "min_tokens"]
)
def test_a_stop_token_that_the_constraint_needs_is_a_bad_request(pair, fields):
    body = {"prompt": "a", "max_tokens": 40, "stop_token_ids": [ord("b")]} | fields
    for daemon in pair:
        response = daemon.post("/v1/completions", body)
        assert response.status == 400
        assert "stop_token_ids" in response.json()["error"]["message"]


def test_a_schema_experts_and_fp8_go_together(serve, tmp_path, device, dtype):
    experts = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 4}
    pair = start_pair(serve, write_tiny_model(tmp_path, **experts), dtype, "--quantization", "fp8")
    words = ["lighthouse", "lightning", "lift"]
    schema = {"type": "array", "items": {"enum": words}, "minItems": 9, "maxItems": 9}
    fields = {"structured_outputs": {"json": schema, "disable_any_whitespace": True}, "max_tokens": 200}
    # A GPU rounds the activations of a draft's rows to FP8, and not those of a lone row.
    for choice in same_replies(pair, device, fields, gpu_tolerance=0.5):
        assert [word in words for word in json.loads(choice["text"])] == [True] * 9


def test_metrics_count_accepted_guesses_by_position(pair):
    complete(pair[1], {}, 0)
    metrics = pair[1].metrics()
    by_position = [value for series, value in metrics.items() if "accepted_tokens_per_pos_total{" in series]
    assert len(by_position) == DRAFT_TOKENS
    assert sum(by_position) == metrics["vllm:spec_decode_num_accepted_tokens_total"]
    assert metrics["vllm:spec_decode_num_drafts_total"] > by_position[0] > by_position[-1] > 0
