"""The sizes that follow from a config.json of the Llama kind, and a checkpoint of those sizes."""

import json
import math
import random
import struct
from pathlib import Path
from typing import Any

ELEMENT_BYTES = 2
EMBEDDING = "model.embed_tokens.weight"
BLOCK_ELEMENTS = 1_000_003  # prime, so that a matrix's rows differ


def head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def tensor_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[heads] * head_size(config) for heads in ("num_attention_heads", "num_key_value_heads"))
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (vocab, hidden), "model.norm.weight": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    return shapes if config.get("tie_word_embeddings") else shapes | {"lm_head.weight": (vocab, hidden)}


def kv_bytes(config: dict[str, Any], tokens: int) -> int:
    per_layer = 2 * config["num_key_value_heads"] * head_size(config) * ELEMENT_BYTES
    return int(tokens * config["num_hidden_layers"] * per_layer)


def step_bytes(config: dict[str, Any], streams: int, context: int) -> int:
    """What a decode step must read. Of the embedding that is next to nothing, unless it is also the output head."""
    shapes = tensor_shapes(config)
    if "lm_head.weight" in shapes:
        del shapes[EMBEDDING]
    return sum(map(math.prod, shapes.values())) * ELEMENT_BYTES + kv_bytes(config, streams * context)


def bfloat16(values: list[float]) -> bytes:
    return memoryview(struct.pack(f"<{len(values)}f", *values)).cast("H")[1::2].tobytes()


def write_checkpoint(config: dict[str, Any], path: Path) -> int:
    """Matrices repeat one block of random values, and norms are ones. Returns the file's size."""
    rng = random.Random(0)
    noise = memoryview(bfloat16([(rng.random() - 0.5) * 0.07 for _ in range(BLOCK_ELEMENTS)]) * 16)
    shapes = tensor_shapes(config)
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * ELEMENT_BYTES
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in shapes.values():
            source = memoryview(bfloat16([1.0] * shape[0])) if len(shape) == 1 else noise
            for left in range(math.prod(shape) * ELEMENT_BYTES, 0, -len(source)):
                file.write(source[:left])
    return path.stat().st_size
