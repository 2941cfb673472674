"""FP8 versions of the small checkpoints, each with a twin in float32 that holds what its weights stand for.

A writer takes a checkpoint's folder, and fills two new ones: the quantized checkpoint and its twin.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support.checkpoints import edit_json, edit_tensors

BLOCK = 128
FP8_MAX = 448


def is_product(name: str, tensor: Any) -> bool:
    return tensor.ndim > 1 and not any(table in name for table in ("embed_tokens", "lm_head", "wte", "wpe", ".gate."))


def round_to_fp8(weights: Any, height: int, width: int) -> tuple[Any, Any, Any]:
    """The FP8 numbers, the scale of each block of the last two dimensions, and their products."""
    import torch

    weights = weights.float()
    largest = torch.nn.functional.max_pool2d(weights.abs()[None], (height, width), ceil_mode=True)[0]
    scales = largest / FP8_MAX
    spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)
    spread = spread[..., : weights.shape[-2], : weights.shape[-1]]
    numbers = (weights / spread).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return numbers, scales, numbers.float() * spread


def rounded_at_load(source: Path, folder: Path, twin: Path) -> None:
    """For --quantization fp8, which gives each output a scale."""

    def rounded(name: str, tensor: Any) -> Any:
        height, width = (tensor.shape[0], 1) if name.startswith("transformer.") else (1, tensor.shape[-1])
        return round_to_fp8(tensor, height, width)[2]

    shutil.copytree(source, folder)
    shutil.copytree(source, twin)
    edit_tensors(twin, lambda tensors: {n: rounded(n, t) if is_product(n, t) else t for n, t in tensors.items()})


def by_quant_method_fp8(blocks: bool, left_out: str = "lm_head") -> Callable[[Path, Path, Path], None]:
    """With `blocks`, as Qwen's are published. Otherwise with one scale for a matrix, and one for its inputs."""

    def write(source: Path, folder: Path, twin: Path) -> None:
        import torch

        meant = {}

        def quantize(tensors: dict[str, Any]) -> dict[str, Any]:
            for name, tensor in list(tensors.items()):
                if not is_product(name, tensor) or left_out in name:
                    continue
                tensors[name], scales, meant[name] = round_to_fp8(
                    tensor, *(BLOCK, BLOCK) if blocks else tensor.shape[-2:]
                )
                if blocks:
                    tensors[name + "_scale_inv"] = scales
                else:
                    tensors[name + "_scale"] = scales if tensor.ndim > 2 else scales.squeeze()
                    tensors[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.01)
            return tensors

        settings = {"quant_method": "fp8", "activation_scheme": "dynamic" if blocks else "static"}
        layout = {"fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]} if blocks else {}
        edit_tensors(shutil.copytree(source, folder), quantize)
        edit_json(folder / "config.json", lambda config: config.update(quantization_config=settings | layout))
        edit_tensors(shutil.copytree(source, twin), lambda tensors: tensors | meant)

    return write


def by_compressed_tensors(scheme: str, *ignored: str) -> Callable[[Path, Path, Path], None]:
    """The package writes the checkpoint, and reads the twin back. Calibrating is left to its users."""

    def write(source: Path, folder: Path, twin: Path) -> None:
        import torch
        from compressed_tensors.compressors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
        from compressed_tensors.quantization.lifecycle.forward import dequantize
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(source)
        apply_quantization_config(
            model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head", *ignored])
        )
        modules = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
        for module in modules.values():
            weights = module.quantization_scheme.weights
            n_outputs, n_inputs = module.weight.shape
            block = {"tensor": (n_outputs, n_inputs), "channel": (1, n_inputs), "block": (BLOCK, BLOCK)}[
                weights.strategy
            ]
            module.weight_scale.data.copy_(round_to_fp8(module.weight.data, *block)[1].view_as(module.weight_scale))
            if hasattr(module, "input_scale"):
                module.input_scale.data.fill_(0.01)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(str(folder))

        assert {module.weight.dtype for module in modules.values()} == {torch.float8_e4m3fn}
        meant = {
            f"{name}.weight": dequantize(
                module.weight.data, module.weight_scale.data.float(), args=module.quantization_scheme.weights
            ).contiguous()
            for name, module in modules.items()
        }
        edit_tensors(shutil.copytree(source, twin), lambda tensors: tensors | meant)

    return write
