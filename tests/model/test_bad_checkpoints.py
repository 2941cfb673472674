"""A checkpoint that is damaged, or beyond us, stops start-up with a message that names the file and the cause."""

import json
import math
import os
import random
import struct

import pytest

from support.checkpoints import edit_json
from support.tiny_model import CONFIG, write_tiny_model

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"
FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor"}
BLOCKS = FP8 | {"strategy": "block", "block_structure": [128, 128]}


def fp8(**settings):
    return {"quantization_config": {"quant_method": "fp8", **settings}}


def compressed(*groups, **settings):
    return fp8(quant_method="compressed-tensors", config_groups=dict(enumerate(groups)), **settings)


def tensor_shapes():
    vocab, hidden, mlp, head = (CONFIG[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "head_dim"))
    layer = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_proj": [2 * head, hidden],
        "self_attn.k_proj": [head, hidden],
        "self_attn.v_proj": [head, hidden],
        "self_attn.o_proj": [hidden, 2 * head],
        "mlp.gate_proj": [mlp, hidden],
        "mlp.up_proj": [mlp, hidden],
        "mlp.down_proj": [hidden, mlp],
    }
    shapes = {f"model.layers.{i}.{name}.weight": shape for i in range(2) for name, shape in layer.items()}
    return shapes | {"model.embed_tokens.weight": [vocab, hidden], "lm_head.weight": [vocab, hidden], NORM: [hidden]}


def write_weights(path, shapes, change_header=lambda header: None):
    """All zeros. The header's length is odd, so no tensor is aligned."""
    header, size = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    change_header(header)
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(size))


@pytest.fixture
def model(tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    write_weights(folder / WEIGHTS, tensor_shapes())
    return folder


@pytest.fixture
def sharded(model):
    (model / WEIGHTS).unlink()
    weight_map = {name: "a.safetensors" if "layers" in name else "b.safetensors" for name in tensor_shapes()}
    for shard in set(weight_map.values()):
        write_weights(model / shard, {name: s for name, s in tensor_shapes().items() if weight_map[name] == shard})
    (model / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return model


@pytest.fixture
def refusal(last_words):
    def check(folder, file, *causes):
        message = last_words(folder)
        for part in (str(folder / file), *causes):
            assert part in message

    return check


def test_the_undamaged_checkpoint_serves(model, serve):
    assert serve(model).generate(prompt="a", max_tokens=2, temperature=0).token_ids == [0, 0]


def test_the_undamaged_shards_serve(sharded, serve):
    assert serve(sharded).generate(prompt="a", max_tokens=2, temperature=0).token_ids == [0, 0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, 'model_type "mamba" is not supported'),
        ({"model_type": None}, "model_type is missing"),
        ({"model_type": 7}, "model_type must be a string"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, 'quantization_config: quant_method "awq"'),
        ({"quantization_config": {"load_in_4bit": True}}, "quant_method is missing"),
        ({"quantization_config": "fp8"}, "quantization_config must be an object"),
        (fp8(fmt="e5m2"), 'fmt "e5m2"'),
        (fp8(activation_scheme="none"), 'activation_scheme "none"'),
        (fp8(weight_block_size=[1, 32]), "weight_block_size must be [128, 128]"),
        (fp8(weight_block_size=128), "weight_block_size must be [128, 128]"),
        (compressed({"weights": {"type": "int", "num_bits": 4}}), "weights of type int with num_bits 4"),
        (compressed({"weights": FP8 | {"symmetric": False}}), "weights must be symmetric"),
        (compressed({"weights": FP8 | {"strategy": "group"}}), 'strategy "group"'),
        (compressed({"weights": BLOCKS | {"block_structure": [64, 64]}}), "block_structure must be"),
        (compressed({"weights": FP8, "input_activations": {"type": "int"}}), "input_activations of type int"),
        (compressed({"weights": FP8}, {"weights": BLOCKS}), "mixes the strategy block with another"),
        (compressed({"input_activations": FP8}), "quantizes no weights"),
        (compressed(), "config_groups is empty"),
        (compressed({"weights": FP8}, format="dense"), 'format "dense"'),
        (compressed({"weights": FP8}, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed({"weights": FP8}, transform_config={"config_groups": {}}), "transform_config"),
        (compressed({"weights": FP8}, kv_cache_scheme=FP8 | {"strategy": "attn_head"}), "kv_cache_scheme"),
        ({"num_local_experts": 8}, "num_local_experts is set, and llama has no experts"),
        ({"model_type": "mixtral", "num_local_experts": 513}, "num_local_experts must be"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok must be a whole number from 1 to 8"),
        ({"model_type": "qwen3_moe", "num_experts_per_tok": 33}, "num_experts_per_tok must be"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "num_experts_per_tok must be"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 0}, "decoder_sparse_step must be"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [-1]}, "mlp_only_layers must"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": 1}, "mlp_only_layers must"),
        ({"model_type": "qwen3_moe", "shared_expert_intermediate_size": 64}, "shared experts"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3", "text_config": {"attn_logit_softcapping": 50.0}}, "attn_logit_softcapping"),
        ({"model_type": "gemma3", "text_config": []}, "text_config must be an object"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "layer_types must list all 2"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 'rope_type "dynamic"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, 'rope_type "longrope"'),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor is missing"),
        ({"rope_theta": 0}, "rope_theta must be"),
        ({"hidden_act": "relu2"}, 'hidden_act "relu2"'),
        ({"torch_dtype": "float8_e4m3fn"}, "float8_e4m3fn"),
        ({"num_attention_heads": 0}, "num_attention_heads must be"),
        ({"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        ({"num_hidden_layers": 2**32 + 2}, "num_hidden_layers must be"),
        ({"hidden_size": -128}, "hidden_size must be"),
        ({"hidden_size": 128.5}, "hidden_size must be"),
        ({"vocab_size": "320"}, "vocab_size must be"),
        ({"vocab_size": 10**30}, "vocab_size must be"),
        ({"head_dim": 63}, "head_dim"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings must be true or false"),
        ({"eos_token_id": ["</s>"]}, "eos_token_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings(model, refusal, change, cause):
    edit_json(model / "config.json", lambda config: config.update(change))
    refusal(model, "config.json", cause)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", b'{"model_type": "llama",\n', "invalid JSON on line 2"),
        ("config.json", b"[]", "not a JSON object"),
        ("generation_config.json", b"", "invalid JSON"),
        ("generation_config.json", b'{"top_p": 7}', "top_p must be"),
        ("tokenizer.json", b"{", ""),
        (WEIGHTS, b"", "truncated"),
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (WEIGHTS, b"\xff" * 64, "claims a header of 18446744073709551615 bytes"),
        (WEIGHTS, struct.pack("<Q", 3) + b"{}", "claims a header of 3 bytes"),
        (WEIGHTS, struct.pack("<Q", 2) + b"{[", "invalid JSON in the header"),
        (WEIGHTS, struct.pack("<Q", 2) + b"[]", "not a JSON object"),
        (WEIGHTS, struct.pack("<Q", 2) + b"{}", "input_layernorm.weight: it is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_of_other_content(model, refusal, file, content, cause):
    (model / file).write_bytes(content)
    refusal(model, file, cause)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (NORM, {"data_offsets": [0, 2**63 - 1]}, "past the file's end"),
        (NORM, {"data_offsets": [-256, 0]}, "invalid data_offsets"),
        (NORM, {"data_offsets": [256, 0]}, "invalid data_offsets"),
        (NORM, {"data_offsets": [0]}, "invalid data_offsets"),
        (NORM, {"data_offsets": [2, 258]}, "overlap"),
        (NORM, {"dtype": "F32"}, "span 256 bytes, but its shape and dtype need 512"),
        (KEYS, {"dtype": "I16"}, "dtype I16 is not supported"),
        (KEYS, {"dtype": None}, "no dtype"),
        (KEYS, {"shape": [128, 64]}, "its shape is [128, 64], but config.json implies [64, 128]"),
        (KEYS, {"shape": [2**32 + 64, 128]}, "its shape is [4294967360, 128]"),
        (KEYS, {"shape": [64, 1, 128]}, "its shape is"),
        (KEYS, {"shape": "64"}, "no shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_header_entries(model, refusal, name, change, cause):
    write_weights(model / WEIGHTS, tensor_shapes(), lambda header: header[name].update(change))
    refusal(model, WEIGHTS, name, cause)


@pytest.mark.parametrize(("n_bytes", "cause"), [(-1, "truncated"), (1, "follow the last tensor")])
def test_a_file_of_the_wrong_length(model, refusal, n_bytes, cause):
    os.truncate(model / WEIGHTS, (model / WEIGHTS).stat().st_size + n_bytes)
    refusal(model, WEIGHTS, cause)


def test_an_untied_head_must_be_there(model, refusal):
    write_weights(model / WEIGHTS, {name: shape for name, shape in tensor_shapes().items() if "lm_head" not in name})
    refusal(model, WEIGHTS, "lm_head.weight: it is missing")


def test_missing_files(model, refusal):
    (model / WEIGHTS).rename(model / "pytorch_model.bin")
    refusal(model, "", WEIGHTS, "pytorch_model.bin")
    os.mkfifo(model / WEIGHTS)
    refusal(model, WEIGHTS, "not a regular file")
    (model / "config.json").unlink()
    refusal(model, "", "config.json")


@pytest.mark.parametrize("shard", ["../b.safetensors", "ABSOLUTE", "..", "", 5])
def test_a_shard_cannot_leave_the_folder(sharded, refusal, shard):
    outside = sharded.parent / "b.safetensors"
    outside.write_bytes((sharded / "b.safetensors").read_bytes())
    shard = str(outside) if shard == "ABSOLUTE" else shard
    edit_json(sharded / INDEX, lambda index: index["weight_map"].update({NORM: shard}))
    refusal(sharded, INDEX, "not the name of a file in that folder")


def test_an_index_that_disagrees_with_its_shards(sharded, refusal):
    edit_json(sharded / INDEX, lambda index: index["weight_map"].update({NORM: "a.safetensors"}))
    refusal(sharded, "a.safetensors", NORM, "missing")
    edit_json(sharded / INDEX, lambda index: index["weight_map"].pop(NORM))
    refusal(sharded, INDEX, NORM, "missing")
    (sharded / "b.safetensors").unlink()
    refusal(sharded, "b.safetensors", "No such file")
    edit_json(sharded / INDEX, dict.clear)
    refusal(sharded, INDEX, "weight_map")


def test_any_changed_digit_of_the_header_is_noticed(model, refusal):
    original = (model / WEIGHTS).read_bytes()
    digits = [i for i in range(8, 8 + struct.unpack_from("<Q", original)[0]) if original[i : i + 1].isdigit()]
    for place in random.Random(0).sample(digits, 25):
        (model / WEIGHTS).write_bytes(original[:place] + bytes([original[place] ^ 1]) + original[place + 1 :])
        refusal(model, WEIGHTS)
