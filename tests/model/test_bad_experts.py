"""Checkpoints whose experts are damaged, or are not those of their config.json."""

import math
import shutil

import grpc
import pytest

from support.checkpoints import edit_json, edit_tensors

LIMITS = ["--max-model-len", 64, "--max-num-seqs", 4, "--max-num-batched-tokens", 64, "--kv-cache-tokens", 512]
SEPARATE = "model.layers.1.block_sparse_moe."
FUSED = "model.layers.1.mlp.experts."


def in_fp8(tensor):
    import torch

    return tensor.to(torch.float8_e4m3fn)


@pytest.fixture
def copy(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "tensor", "change", "cause"),
    [
        ("mixtral", SEPARATE + "experts.3.w3.weight", None, "it is missing"),
        ("mixtral", SEPARATE + "experts.2.w2.weight", lambda t: t.T, "[176, 128], but config.json implies [128, 176]"),
        ("mixtral", SEPARATE + "experts.0.w1.weight", lambda t: t[None], "its shape is [1, 176, 128]"),
        ("mixtral", SEPARATE + "gate.weight", None, "it is missing"),
        ("mixtral", SEPARATE + "gate.weight", in_fp8, "is in FP8, which is supported only"),
        ("mixtral-fused", FUSED + "down_proj", lambda t: t[1:], "[3, 128, 256], but config.json implies [4, 128, 256]"),
        ("mixtral-fused", FUSED + "down_proj", lambda t: t[0], "its shape is [128, 256]"),
        ("mixtral-fused", FUSED + "gate_up_proj", lambda t: t.mT, "its shape is [4, 128, 512]"),
        ("mixtral-fused", FUSED + "gate_up_proj", in_fp8, "has no quantization_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors(copy, last_words, name, tensor, change, cause):
    def damage(tensors):
        before = tensors.pop(tensor)
        return tensors | {tensor: change(before).contiguous()} if change else tensors

    folder = copy(name)
    edit_tensors(folder, damage)
    message = last_words(folder)
    assert tensor in message
    assert cause in message


@pytest.mark.parametrize("n_experts", [3, 5])
def test_another_number_of_experts(copy, last_words, n_experts):
    folder = copy("mixtral")
    edit_json(folder / "config.json", lambda config: config.update(num_local_experts=n_experts))
    assert f"gate.weight: its shape is [4, 128], but config.json implies [{n_experts}, 128]" in last_words(folder)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_router_that_is_not_finite_fails_its_requests(copy, serve, value):
    def plant(tensors):
        tensors[SEPARATE + "gate.weight"][2] = value
        return tensors

    folder = copy("mixtral")
    edit_tensors(folder, plant)
    daemon = serve(folder, "--device", "cpu", "--attention-backend", "auto", *LIMITS)
    with pytest.raises(grpc.RpcError) as failure:
        daemon.generate(prompt_token_ids=[1, 2, 3], max_tokens=1)
    assert failure.value.code() == grpc.StatusCode.INTERNAL
    assert daemon.get("/health").status == 200
