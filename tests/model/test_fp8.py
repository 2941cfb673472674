"""FP8 weights against transformers, which runs on what they stand for."""

import json
import math

import grpc
import pytest

from support.checkpoints import VOCAB_SIZE, edit_json, edit_tensors
from support.fp8_checkpoints import by_compressed_tensors, by_quant_method_fp8, rounded_at_load
from support.parity import Reference, continue_greedily, random_prompts, upper_quartile

LIMITS = ["--max-model-len", 512, "--max-num-seqs", 4, "--max-num-batched-tokens", 512, "--kv-cache-tokens", 2048]
KEYS = "model.layers.1.self_attn.k_proj.weight"
EXPERT = "model.layers.1.block_sparse_moe.experts.2.w2.weight"

FORMS = {
    "at-load": ("qwen3-window", rounded_at_load),
    "at-load-transposed": ("gpt2-relu", rounded_at_load),
    "at-load-experts": ("qwen3-moe-mixed", rounded_at_load),
    "blocks": ("qwen3", by_quant_method_fp8(blocks=True)),
    "blocks-experts": ("mixtral", by_quant_method_fp8(blocks=True, left_out="self_attn")),
    "blocks-fused-experts": ("mixtral-fused", by_quant_method_fp8(blocks=True)),
    "tensors": ("llama-biases", by_quant_method_fp8(blocks=False, left_out="0.mlp")),
    "tensors-fused-experts": ("mixtral-fused", by_quant_method_fp8(blocks=False)),
    "compressed-tensors": ("mistral", by_compressed_tensors("FP8")),
    "compressed-channels": ("mistral", by_compressed_tensors("FP8_DYNAMIC", "re:.*1.mlp.down_proj")),
    "compressed-blocks": ("mistral", by_compressed_tensors("FP8_BLOCK")),
}


@pytest.fixture
def quantized(checkpoint, tmp_path):
    """`quantized(form)` gives the checkpoint's folder, and its twin's."""

    def write(form):
        if form.startswith("compressed"):
            pytest.importorskip("compressed_tensors")
        name, writer = FORMS[form]
        writer(checkpoint(name), tmp_path / "model", tmp_path / "twin")
        return tmp_path / "model", tmp_path / "twin"

    return write


@pytest.mark.parametrize("form", FORMS)
def test_parity(form, dtype, device, quantized, serve):
    folder, twin = quantized(form)
    daemon = serve(folder, "--dtype", dtype, *LIMITS, *["--quantization", "fp8"] * form.startswith("at-load"))
    reference = Reference(twin, dtype, device)
    alone = continue_greedily(daemon, [[5]], 60)
    batch = continue_greedily(daemon, random_prompts([3, 65, 200], VOCAB_SIZE), 8, prompt_logprobs=0)
    if device == "cpu":
        reference.check(alone + batch)
        return
    # A GPU rounds the activations to FP8 too, unless there is one row. The device's own suites hold that closer.
    reference.check(alone)
    error = upper_quartile(reference.errors(batch))
    print(f"error in a batch: {error:.3f}")
    assert error < 0.5


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (KEYS + "_scale_inv", None, "k_proj.weight_scale_inv: it is missing"),
        (
            KEYS + "_scale_inv",
            lambda scales: scales.repeat(2, 1),
            "its shape is [4, 1], but config.json implies [2, 1]",
        ),
        (KEYS + "_scale_inv", lambda scales: scales.int(), "dtype I32 is not supported"),
        (KEYS + "_scale_inv", lambda scales: scales * math.inf, "weight_scale_inv holds inf"),
        (KEYS + "_scale_inv", lambda scales: scales * math.nan, "nan, which is not a scale"),
        (KEYS + "_scale_inv", lambda scales: scales * 0 - 2, "weight_scale_inv holds -2"),
        (KEYS + "_scale_inv", "float8_e4m3fn", "weight_scale_inv is in FP8"),
        (KEYS, "float8_e5m2", "dtype F8_E5M2 is not supported"),
        (KEYS, "bfloat16", "k_proj.weight has scales, but is not in FP8"),
        ("lm_head.weight", "float8_e4m3fn", "lm_head.weight is in FP8"),
        ("model.norm.weight", "float8_e4m3fn", "norm.weight is in FP8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors(quantized, last_words, name, change, cause):
    import torch

    def damage(tensors):
        tensor = tensors.pop(name)
        if change:
            tensors[name] = tensor.to(getattr(torch, change)) if isinstance(change, str) else change(tensor)
        return tensors

    folder, _ = quantized("blocks")
    edit_tensors(folder, damage)
    assert cause in last_words(folder)


@pytest.mark.parametrize(
    ("name", "left_out", "cause"),
    [
        ("qwen3", KEYS, " is not in FP8, unlike a matrix that it is fused with"),
        ("mixtral", EXPERT, ": all of a layer's experts must be in FP8, or none"),
    ],
    ids=["keys", "expert"],
)
def test_one_of_several_that_is_left_out(checkpoint, last_words, tmp_path, name, left_out, cause):
    by_quant_method_fp8(blocks=True, left_out=left_out)(checkpoint(name), tmp_path / "model", tmp_path / "twin")
    assert left_out + cause in last_words(tmp_path / "model")


def test_blocks_that_hold_both_gates_and_ups(checkpoint, last_words, tmp_path):
    by_quant_method_fp8(blocks=True)(checkpoint("qwen3-moe-mixed"), tmp_path / "model", tmp_path / "twin")
    assert "gate_up_proj has blocks that hold both gates and ups" in last_words(tmp_path / "model")


def test_settings_and_tensors_that_disagree(quantized, last_words):
    folder, twin = quantized("blocks")
    assert "needs a quantized checkpoint" in last_words(twin, "--quantization", "compressed-tensors")
    edit_json(folder / "config.json", lambda config: config["quantization_config"].pop("weight_block_size"))
    assert "its shape is [4, 1], but config.json implies [512, 1]" in last_words(folder)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    for flags in ([], ["--quantization", "fp8"]):
        assert "q_proj.weight is in FP8, but config.json has no quantization_config" in last_words(folder, *flags)


def test_settings_that_have_outlived_the_fp8_weights(quantized, serve):
    folder, twin = quantized("blocks")
    edit_json(twin / "config.json", lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    assert "warning: no weight is in FP8" in serve(twin, *LIMITS).log
    assert "no weight is in FP8" not in serve(folder, *LIMITS).log


def test_a_weight_that_is_not_a_number_fails_its_requests(quantized, serve):
    import torch

    def plant(tensors):
        tensors[KEYS].view(torch.uint8)[3, 100] = 0xFF
        return tensors

    folder, _ = quantized("blocks")
    edit_tensors(folder, plant)
    with pytest.raises(grpc.RpcError) as failure:
        serve(folder, *LIMITS).generate(prompt_token_ids=[1, 2], max_tokens=1)
    assert failure.value.code() == grpc.StatusCode.INTERNAL


@pytest.mark.parametrize(
    ("name", "logged"),
    [("Qwen3-32B-FP8", "bfloat16 and FP8"), ("Qwen3-30B-A3B", "8 of 128"), ("Mixtral-8x7B-v0.1", "2 of 8")],
)
def test_published_configs_at_a_small_size(shared_data, serve, tmp_path, name, logged):
    config = json.loads((shared_data / "configs" / name / "config.json").read_text())
    small = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 16}
    (tmp_path / "config.json").write_text(
        json.dumps(config | small | {"vocab_size": 256, "eos_token_id": 2, "head_dim": 64})
    )
    daemon = serve(tmp_path, "--load-format", "dummy", *LIMITS)
    assert len(daemon.generate(prompt_token_ids=[1, 2, 3], max_tokens=4, ignore_eos=True).token_ids) == 4
    assert logged in daemon.log
