"""The daemon against transformers, over gRPC, on checkpoints that transformers wrote.

On a GPU: pytest tests/model/test_parity.py tests/model/test_step_table.py -n 16 --device cuda --attention-backend cudnn
"""

import shutil

import grpc
import pytest

from support.checkpoints import SPECS, VOCAB_SIZE, edit_tensors
from support.parity import Reference, continue_greedily, random_prompts, root_mean_square

# With pages of 64 tokens, these end or begin to decode on either side of a border, and pass every window in SPECS.
RAGGED_LENGTHS = [1, 2, 55, 63, 64, 65, 127, 128, 129, 190, 333]
# One for each kind of pool: one full group, one windowed, several of both, and no RoPE.
POOL_KINDS = ["llama3", "mistral", "gemma3", "gpt2"]


@pytest.fixture
def start(serve):
    """Small limits mean few plans and graphs, and leave a GPU's memory to the other tests."""

    def start(folder, dtype, *flags):
        limits = ["--max-model-len", 512, "--max-num-seqs", 12, "--max-num-batched-tokens", 512]
        return serve(folder, "--dtype", dtype, *limits, "--kv-cache-tokens", 8192, *flags)

    return start


@pytest.mark.parametrize("name", SPECS)
def test_alone_and_in_a_ragged_batch(name, dtype, device, checkpoint, start):
    daemon = start(checkpoint(name), dtype)
    reference = Reference(checkpoint(name), dtype, device)
    reference.check(continue_greedily(daemon, random_prompts([110], VOCAB_SIZE, seed=1), 40))
    reference.check(continue_greedily(daemon, random_prompts(RAGGED_LENGTHS, VOCAB_SIZE, seed=2), 12))
    reference.check(continue_greedily(daemon, random_prompts([300, 5], VOCAB_SIZE, seed=3), 2, prompt_logprobs=2))


@pytest.mark.parametrize("name", [*POOL_KINDS, "qwen3-moe"])
def test_in_chunks_and_after_preemption(name, dtype, device, checkpoint, start):
    daemon = start(checkpoint(name), dtype, "--max-num-batched-tokens", 37, "--kv-cache-tokens", 512)
    reference = Reference(checkpoint(name), dtype, device)
    reference.check(continue_greedily(daemon, random_prompts([400], VOCAB_SIZE, seed=1), 8, prompt_logprobs=0))

    # Each fits in one page at first, and all of them need a second.
    crowd = continue_greedily(daemon, random_prompts(range(20, 32), VOCAB_SIZE, seed=2), 150)
    assert daemon.metrics()["vllm:num_preemptions_total"] > 0
    reference.check(crowd)


def test_on_pages_that_a_faulted_request_has_left(dtype, device, checkpoint, start, tmp_path):
    poison = VOCAB_SIZE - 1

    def plant(tensors):
        tensors["model.embed_tokens.weight"][poison] = float("nan")
        return tensors

    folder = shutil.copytree(checkpoint("llama2"), tmp_path / "model")
    edit_tensors(folder, plant)
    daemon = start(folder, dtype, "--kv-cache-tokens", 512)
    with pytest.raises(grpc.RpcError) as failure:
        daemon.generate(prompt_token_ids=[poison] * 500, max_tokens=4)
    assert failure.value.code() == grpc.StatusCode.INTERNAL
    results = continue_greedily(daemon, random_prompts([3, 66, 130], poison), 8)
    Reference(folder, dtype, device).check(results)


@pytest.mark.parametrize("pool_type", ["bfloat16", "float16"])
def test_a_narrow_pool_on_the_cpu(pool_type, device, checkpoint, start):
    if device != "cpu":
        pytest.skip("every test on a GPU has a narrow pool")
    daemon = start(checkpoint("qwen3"), pool_type, "--block-size", 16)
    results = continue_greedily(daemon, random_prompts([15, 16, 17, 100], VOCAB_SIZE), 20)
    Reference(checkpoint("qwen3"), pool_type).check(results)


def test_an_fp8_pool_uses_the_checkpoints_scales(device, checkpoint, start, tmp_path, pytestconfig):
    if pytestconfig.getoption("--attention-backend") == "cudnn":
        pytest.skip("cuDNN cannot read an FP8 pool")

    def leave_the_range_of_fp8(tensors):
        """Powers of two that cancel, so the model stays what it was."""
        for layer in range(2):
            prefix = f"model.layers.{layer}.self_attn."
            for module, factor in {"q": 2.0**-11, "k": 2.0**11, "v": 2.0**-13, "o": 2.0**13}.items():
                tensors[f"{prefix}{module}_proj.weight"] *= factor
            weight = tensors[prefix + "k_proj.weight"]
            tensors[prefix + "k_scale"] = weight.new_tensor(2.0**11)
            tensors[prefix + "v_proj.v_scale"] = weight.new_tensor([2.0**-13])
        return tensors

    scaled = shutil.copytree(checkpoint("llama3-v4-tied"), tmp_path / "model")
    edit_tensors(scaled, leave_the_range_of_fp8)
    reference = Reference(checkpoint("llama3-v4-tied"), device=device)
    for folder in (checkpoint("llama3-v4-tied"), scaled):
        daemon = start(folder, "bfloat16", "--kv-cache-dtype", "fp8")
        errors = reference.errors(continue_greedily(daemon, random_prompts(RAGGED_LENGTHS, VOCAB_SIZE), 12))
        assert 0.03 < root_mean_square(errors) < 0.3  # three bits of mantissa; wrong scales give more than 1
