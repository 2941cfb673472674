"""A folder that an earlier release filled must go on giving hits, and the right ones.

The files in stored/ pin the entry's layout, the page's, and all that goes into a name. Never rewrite them: a new format
gets a new folder beside the old.
"""

import json
import shutil
import struct
from pathlib import Path

import pytest

from support.tiny_model import write_tiny_model

WIDTH, VOCAB_SIZE, PAGE = 32, 16, 4
PROMPT = [3, 1, 4, 1, 5, 9, 2, 6, 5]
MATRICES = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]


def write_model(folder):
    """The same bytes whatever libraries are installed."""
    shapes = {"model.embed_tokens": [VOCAB_SIZE, WIDTH], "lm_head": [VOCAB_SIZE, WIDTH], "model.norm": [WIDTH]}
    for layer in "model.layers.0", "model.layers.1":
        shapes |= {f"{layer}.{name}_proj": [WIDTH, WIDTH] for name in MATRICES}
        shapes |= {f"{layer}.{name}_layernorm": [WIDTH] for name in ("input", "post_attention")}
    header, n_values = {}, 0
    for name, shape in shapes.items():
        start, n_values = n_values, n_values + shape[0] * WIDTH ** (len(shape) - 1)
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [4 * start, 4 * n_values]}
    values = [pow(7, i, 65537) / 65536 - 0.5 for i in range(n_values)]
    text = json.dumps(header).encode()
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": WIDTH, "intermediate_size": WIDTH, "head_dim": WIDTH}
    write_tiny_model(folder, tokenizer=False, num_attention_heads=1, torch_dtype="float32", **sizes)
    (folder / "model.safetensors").write_bytes(struct.pack(f"<Q{len(text)}s{n_values}f", len(text), text, *values))
    return folder


def complete(daemon, salt):
    body = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": 0, "cache_salt": salt}
    reply = daemon.post("/v1/completions", body, {"Authorization": "Bearer key"}).json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["logprobs"]["token_logprobs"]


def test_version_1(serve, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored/1", tmp_path / "kv")
    flags = ("--device", "cpu", "--attention-backend", "auto", "--block-size", PAGE, "--kv-cache-tokens", 64)
    daemon = serve(write_model(tmp_path / "model"), *flags, "--api-key", "key", "--kv-disk-dir", folder)
    n_cached, restored = complete(daemon, "salt")
    assert n_cached == 2 * PAGE
    assert complete(daemon, "another") == (0, pytest.approx(restored, abs=1e-4))
