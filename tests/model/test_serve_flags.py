"""What `paged serve` makes of its flags and of generation_config.json, and what it says at start-up."""

import json
import re

import pytest

from support.tiny_model import write_tiny_model

DUMMY = ("--load-format", "dummy")
GREEDY = {"prompt": "hello", "max_tokens": 12, "temperature": 0}


def info(daemon):
    return daemon.inference.Info(daemon.pb.InfoRequest(), timeout=30)


def test_the_log_says_what_was_chosen_and_what_shrank(serve, tiny_model):
    daemon = serve(tiny_model, *DUMMY, "--kv_cache_tokens=1000", "--max-num-batched-tokens", 100)
    assert re.search(r"device: .+ \(.+\)", daemon.log)
    assert re.search(r"attention: \w+", daemon.log)
    assert "KV pool: 1024 tokens in 16 pages of 64, bfloat16" in daemon.log
    assert "--max-num-seqs shrank from 256 to 100" in daemon.log
    limit = int(daemon.wait_for_log(r"--max-model-len shrank from 4096 to (\d+)")[1])
    assert 1024 <= limit == info(daemon).max_model_len <= 1025
    assert len(daemon.generate(prompt_token_ids=[1] * (limit - 5), ignore_eos=True).token_ids) == 5


def test_a_vllm_command_line_works(serve, tiny_model):
    flags = "-tp 1 --trust-remote-code --enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes"
    more = "--dtype half --max-model-len 1k --swap-space 4 --enforce-eager --served-model-name a"
    daemon = serve(f"--model={tiny_model}", *DUMMY, *flags.split(), *more.split(), "--allowed-origins", '["*"]')
    assert (info(daemon).model, info(daemon).max_model_len) == ("a", 1000)
    assert daemon.get("/v1/models", {"Origin": "https://example.com"}).headers["Access-Control-Allow-Origin"]


def test_vllms_lists_and_defaults(serve, tiny_model, tiny_daemon):
    flags = "--served-model-name a b --api-key k1 k2 --max-model-len -1 --no-enable-log-requests --task generate"
    template = ("--chat-template", "{{ x }}{{ y }}", "--default-chat-template-kwargs", '{"x": "a", "y": "b"}')
    sampling = ("--override-generation-config", '{"temperature": 0, "max_new_tokens": 5}')
    daemon = serve(tiny_model, *DUMMY, *flags.split(), *template, *sampling)
    key = {"Authorization": "Bearer k2"}
    models = daemon.get("/v1/models", key).json()["data"]
    assert [(model["id"], model["max_model_len"]) for model in models] == [("a", 4096), ("b", 4096)]

    chat = {"model": "b", "messages": [{"role": "user", "content": ""}], "chat_template_kwargs": {"y": "c"}}
    reply = daemon.post("/v1/chat/completions", chat | {"return_token_ids": True}, key).json()
    assert bytes(reply["prompt_token_ids"]) == b"ac"
    assert reply["choices"][0]["token_ids"] == tiny_daemon.generate(prompt="ac", max_tokens=5, temperature=0).token_ids


def test_a_list_that_has_swallowed_the_model_is_pointed_out(paged, tiny_model):
    assert "put it before --api-key" in paged("serve", "--api-key", "k", tiny_model).stderr


@pytest.mark.parametrize("variable", ["PAGED_API_KEY", "VLLM_API_KEY"])
def test_a_key_in_the_environment_is_enforced(serve, tiny_model, variable):
    daemon = serve(tiny_model, *DUMMY, env={variable: "sesame"})
    assert daemon.get("/v1/models").status == 401
    assert daemon.get("/v1/models", {"Authorization": "Bearer sesame"}).status == 200


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--quantization awq", "--quantization"),
        ("--speculative-config {}", "--speculative-config: 'method' is needed"),
        ("--deterministic --speculative-config {}", "--deterministic excludes --speculative-config"),
        ("--attention-only --kv-host-gib 1", "--attention-only excludes"),
        ("--tensor-parallel-size 2", "--tensor-parallel-size above 1"),
        ("--enable-lora", "--enable-lora is not supported"),
        ("--served-model-name=", "cannot be empty"),
        ('--override-generation-config {"num_beams":2}', "--override-generation-config: num_beams is not supported"),
        ('--override-generation-config {"top_p":2}', "top_p must be"),
        ("--default-chat-template-kwargs []", "--default-chat-template-kwargs: not a JSON object"),
        ("--block-size 48", "power of two"),
        ("--tool-call-parser pythonic", "pythonic"),
        ("--kv-host-gib 1 --no-enable-prefix-caching", "need prefix caching"),
        ("--allowed-origins [1]", "--allowed-origins"),
        ("--attention-only --tokenizer ./other", "--attention-only excludes --tokenizer"),
        ("--skip-tokenizer-init --default-chat-template-kwargs {}", "--skip-tokenizer-init excludes"),
    ],
)
def test_misuse_is_found_before_anything_loads(paged, tmp_path, flags, cause):
    """The folder holds no model. systemd restarts the daemon after any other exit code."""
    result = paged("serve", tmp_path, "--port", 0, *flags.split())
    assert result.returncode == 2
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-model-len 4097", "more than the model's context of 4096"),
        ("--max-model-len 2000 --kv-cache-tokens 1000", "--max-model-len 2000 does not fit"),
        ("--max-num-seqs 9 --max-num-batched-tokens 8", "--max-num-seqs 9 is more than"),
        ("--kv-cache-tokens 1000g", "cannot allocate a KV pool"),
        ("--attention-backend cudnn", "cuDNN"),
        ("--chat-template /nonexistent/template.jinja", "/nonexistent/template.jinja"),
    ],
)
def test_refusals(paged, tiny_model, flags, cause):
    result = paged("serve", tiny_model, *DUMMY, "--port", 0, "--device", "cpu", *flags.split())
    assert result.returncode == 1
    assert cause in result.stderr


def test_dummy_weights_follow_the_seed(serve, tiny_model, tiny_daemon):
    usual = tiny_daemon.generate(**GREEDY).token_ids
    assert serve(tiny_model, *DUMMY).generate(**GREEDY).token_ids == usual
    assert serve(tiny_model, *DUMMY, "--seed", 1).generate(**GREEDY).token_ids != usual


def test_a_tokenizer_may_be_missing_or_borrowed(serve, tiny_model, tiny_daemon, tmp_path):
    bare = write_tiny_model(tmp_path / "bare", tokenizer=False)
    usual = tiny_daemon.generate(**GREEDY)
    ids_only = serve(bare, *DUMMY).generate(prompt_token_ids=list(b"hello"), max_tokens=12, temperature=0)
    assert (ids_only.token_ids, ids_only.text) == (usual.token_ids, "")
    assert serve(bare, *DUMMY, "--tokenizer", tiny_model).generate(**GREEDY).text == usual.text


def test_generation_config_gives_defaults_and_a_list_of_ends(serve, tiny_daemon, tmp_path):
    greedy = tiny_daemon.generate(**GREEDY).token_ids
    up_to_the_end = greedy[: greedy.index(greedy[6]) + 1]
    folder = write_tiny_model(tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": [10**6, greedy[6]]}))
    reply = serve(folder, *DUMMY).generate(prompt="hello", max_tokens=12, seed=1)
    assert (reply.token_ids, reply.finish_reason) == (up_to_the_end, "stop")

    neutral = serve(folder, *DUMMY, "--generation-config", "vllm")
    assert neutral.generate(prompt="hello", max_tokens=12, seed=1).token_ids != up_to_the_end
    assert neutral.generate(**GREEDY).token_ids == up_to_the_end


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"type": "linear", "factor": 2.0}, 8192),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}, 16384),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}, 4096),
    ],
)
def test_rope_scaling_stretches_the_context(serve, tmp_path, scaling, context):
    assert info(serve(write_tiny_model(tmp_path, rope_scaling=scaling), *DUMMY)).max_model_len == context


def test_a_cpu_takes_small_steps_beside_a_stream_by_default(serve, tiny_model):
    daemon = serve(tiny_model, *DUMMY, "--device", "cpu", "--max-model-len", 1024)
    prompts = [[1] * 8, *([token] * 1000 for token in range(2, 12))]
    daemon.post("/v1/completions", {"prompt": prompts, "max_tokens": 20, "ignore_eos": True})
    # Steps of 512 tokens would be done in 20 for the prompts and 19 for the last reply.
    assert daemon.metrics()["paged:steps_total"] >= 10_000 // 128


def test_decode_step_tokens_cuts_a_prompt_beside_a_stream(serve, tiny_model):
    daemon = serve(tiny_model, *DUMMY, "--max-num-batched-tokens", 64, "--decode-step-tokens", 8)
    daemon.post("/v1/completions", {"prompt": [[1] * 640, [2] * 640], "max_tokens": 100, "ignore_eos": True})
    # The first prompt has the whole budget. The second gets 7 tokens a step, or at worst starts when the first is over.
    assert 640 // 64 + 640 // 7 + 99 <= daemon.metrics()["paged:steps_total"] <= 2 * (640 // 64 + 99)
