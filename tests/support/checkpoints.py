"""Small checkpoints of every family, written by transformers, with weights on which a wrong detail shows.

transformers' own initial weights are so small that attention is uniform, norms do nothing and biases are zero.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

VOCAB_SIZE = 509  # a prime, so that no kernel's tile divides it
CONTEXT = 2048

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": CONTEXT,
}
GPT2_SIZES = {"vocab_size": VOCAB_SIZE, "n_embd": 128, "n_layer": 2, "n_head": 2, "n_positions": CONTEXT}
VISION_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


@dataclass(frozen=True)
class Spec:
    model_type: str
    config: dict[str, Any] = field(default_factory=dict)
    stored: str = "bfloat16"
    sharded: bool = False
    fused_experts: bool = False  # as transformers 5 holds them, in place of the published form
    outliers: bool = False
    edit: Callable[[Path], None] | None = None  # turns the saved folder into another form that is in use


def edit_json(path: Path, change: Callable[[Any], object]) -> None:
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(folder: Path, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    from safetensors.torch import load, save_file

    path = folder / "model.safetensors"
    save_file(change(load(path.read_bytes())), path, metadata={"format": "pt"})


def as_transformers_4(folder: Path) -> None:
    """No rope_parameters, layer_types or dtype."""

    def convert(root: dict[str, Any]) -> None:
        root["torch_dtype"] = root.pop("dtype")
        config = root.get("text_config", root)
        config.pop("layer_types", None)
        rope = config.pop("rope_parameters")
        if "full_attention" in rope:
            config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
            config["sliding_window_pattern"] = config.pop("_sliding_window_pattern")
            rope = rope["full_attention"]
        config["rope_theta"] = rope.pop("rope_theta")
        kind = rope.pop("rope_type")
        kind_key = "type" if config["model_type"] == "qwen2" else "rope_type"  # as each family's model cards spell it
        config["rope_scaling"] = None if kind == "default" else {kind_key: kind, **rope}

    edit_json(folder / "config.json", convert)


def as_published_gemma(folder: Path) -> None:
    """The text_config of Google's checkpoints holds only what differs from the defaults."""
    as_transformers_4(folder)
    kept = {*SIZES, "model_type", "rope_scaling", "sliding_window"} - {"head_dim", "max_position_embeddings"}

    def trim(root: dict[str, Any]) -> None:
        root["text_config"] = {key: value for key, value in root["text_config"].items() if key in kept}
        del root["tie_word_embeddings"]

    edit_json(folder / "config.json", trim)
    rename_language_model(folder, "language_model.model.")


def rename_language_model(folder: Path, prefix: str) -> None:
    def rename(name: str) -> str:
        _, found, rest = name.partition("language_model.")
        return prefix + rest.removeprefix("model.") if found else name

    edit_tensors(folder, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})


def with_newer_prefix(folder: Path) -> None:
    rename_language_model(folder, "model.language_model.")


def with_head_copy(folder: Path) -> None:
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})


def with_head_only(folder: Path) -> None:
    def move(tensors: dict[str, Any]) -> dict[str, Any]:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
        return tensors

    edit_tensors(folder, move)


def claiming_tied(folder: Path) -> None:
    edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=True))


def rope(kind: str, theta: float = 1e4, **parameters: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **parameters}}


LLAMA3_ROPE = rope(
    "llama3", 5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=128
)
YARN_ROPE = rope("yarn", 1e5, factor=4.0, original_max_position_embeddings=512)
TUNED_YARN_ROPE = rope(
    "yarn", factor=8.0, original_max_position_embeddings=256, beta_fast=16.0, beta_slow=2.0, mscale=1.0,
    mscale_all_dim=0.5, truncate=False,
)  # fmt: skip
TIED = {"tie_word_embeddings": True}
LATE_WINDOW = {"num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
GEMMA = {
    "num_hidden_layers": 7,
    "sliding_window": 48,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
SMALL_GEMMA = GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 2, "query_pre_attn_scalar": 96}
WIDE_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256}
MIXTRAL = {"num_local_experts": 4, "intermediate_size": 176, "sliding_window": 100}
MIXTRAL_WITH_A_STRAY_KEY = {"num_local_experts": 4, "intermediate_size": 256, "norm_topk_prob": False}
QWEN3_MOE = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "norm_topk_prob": True}
SOME_DENSE_LAYERS = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False}
EVERY_WINDOW = {"use_sliding_window": True, "sliding_window": 70}
WIDTHS_OF_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}

SPECS = {
    "llama2": Spec("llama", {"num_key_value_heads": 4, "rms_norm_eps": 0.05}, "float16", edit=as_transformers_4),
    "llama3": Spec("llama", LLAMA3_ROPE | {"head_dim": 128}, sharded=True),
    "llama3-v4-tied": Spec("llama", LLAMA3_ROPE | TIED, edit=as_transformers_4),
    "llama-biases": Spec("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}, "float32"),
    "llama-linear": Spec("llama", rope("linear", factor=4.0) | TIED, edit=with_head_only),
    "llama-yarn": Spec("llama", TUNED_YARN_ROPE, edit=claiming_tied),
    "mistral": Spec("mistral", {"sliding_window": 100, "head_dim": 128, "num_key_value_heads": 1}),
    "mixtral": Spec("mixtral", MIXTRAL, edit=as_transformers_4),
    "mixtral-fused": Spec("mixtral", MIXTRAL_WITH_A_STRAY_KEY, "float32", fused_experts=True),
    "qwen2": Spec("qwen2", YARN_ROPE | LATE_WINDOW | {"num_attention_heads": 14}, edit=as_transformers_4),
    "qwen3": Spec("qwen3", rope("default", 1e6) | TIED | {"head_dim": 128}, edit=with_head_copy),
    "qwen3-window": Spec("qwen3", LATE_WINDOW | {"attention_bias": True}),
    "qwen3-moe": Spec("qwen3_moe", QWEN3_MOE, sharded=True),
    "qwen3-moe-mixed": Spec("qwen3_moe", QWEN3_MOE | SOME_DENSE_LAYERS | EVERY_WINDOW, fused_experts=True),
    "gemma3": Spec("gemma3_text", GEMMA | WIDE_HEADS),
    "gemma3-v4": Spec("gemma3_text", SMALL_GEMMA, edit=as_transformers_4),
    "gemma3-multimodal": Spec("gemma3", SMALL_GEMMA, edit=with_newer_prefix),
    "gemma3-published": Spec("gemma3", GEMMA | WIDE_HEADS, edit=as_published_gemma),
    "gpt2": Spec("gpt2", stored="float32"),
    "gpt2-relu": Spec("gpt2", {"n_inner": 192, "activation_function": "relu", "tie_word_embeddings": False}, "float16"),
    "llama-8b-widths": Spec("llama", LLAMA3_ROPE | WIDTHS_OF_8B, outliers=True),
}  # fmt: skip


def make_config(spec: Spec) -> Any:
    from transformers import AutoConfig

    sizes = GPT2_SIZES if spec.model_type == "gpt2" else SIZES
    values = json.loads(json.dumps(sizes | {"bos_token_id": 1, "eos_token_id": 2} | spec.config))  # a deep copy
    if spec.model_type == "gemma3":
        values = {"text_config": values, "vision_config": VISION_SIZES}
    return AutoConfig.for_model(spec.model_type, **values)


def randomize(model: Any, spec: Spec) -> None:
    """Keeps activations near 1, with attention that picks out a few keys and logits that spread over a few units."""
    hidden_size = model.config.get_text_config().hidden_size
    for name, tensor in model.named_parameters():
        if name.endswith("bias"):
            tensor.normal_(0, 0.3)
        elif tensor.ndim == 1:
            tensor.normal_(0 if spec.model_type.startswith("gemma") else 1, 0.25)
        elif any(table in name for table in ("embed_tokens", "lm_head", "wte", "wpe")):
            tensor.normal_(0, (1 if spec.model_type.startswith("gemma") else 2) / math.sqrt(hidden_size))
        else:
            n_inputs = tensor.shape[0 if spec.model_type == "gpt2" else -1]
            tensor.normal_(0, (2 if "q_proj" in name else 1) / math.sqrt(n_inputs))


def plant_outliers(model: Any) -> None:
    """As in trained models: a few channels of the residual and of the keys are far larger than the rest."""
    first = model.model.layers[0]
    first.mlp.down_proj.weight[[7, 1415, 2533]] *= 60
    first.self_attn.k_proj.weight[[60, 127, 700]] *= 8
    model.model.embed_tokens.weight[:, [7, 788]] *= 20


def write_checkpoint(spec: Spec, folder: Path, device: str = "cpu") -> Path:
    """It has no tokenizer. `device` is where the weights are drawn."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        model = AutoModelForCausalLM.from_config(make_config(spec))
        randomize(model, spec)
        if spec.outliers:
            plant_outliers(model)
    model.to(getattr(torch, spec.stored)).save_pretrained(
        folder, max_shard_size="300KB" if spec.sharded else "50GB", save_original_format=not spec.fused_experts
    )
    if spec.edit:
        spec.edit(folder)
    return folder
