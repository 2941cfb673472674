"""A checkpoint that recites scripts, for testing what the server makes of a given reply.

Its layers add nothing, so each token alone decides the next. A script is cut into tokens of its own at seeded places,
also inside markers and characters, and begins when a prompt ends with its cue, a single byte.
"""

import json
import random
import re
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bench.synthetic_tokenizer import byte_alphabet
from support.tiny_model import CONFIG, END_OF_TURN, SPECIAL_TOKENS, byte_tokenizer, write_tiny_model

WIDTH = 512  # both the vocabulary and the hidden size, so that embeddings are one-hot
SPECIAL_MARKERS = ["<think>", "</think>"]
POISON = "~"  # its embedding is not finite, so a prompt that holds it fails in the engine


def cut(text: bytes, taken: set[bytes], rng: random.Random) -> list[bytes]:
    pieces = []
    while text:
        size = rng.randint(2, 7)
        while size < len(text) and (text[:size] in taken or len(text) - size < 2 or text[size:] in taken):
            size += 1
        assert text[:size] not in taken, "every piece must be a new token"
        taken.add(text[:size])
        pieces.append(text[:size])
        text = text[size:]
    return pieces


def write_safetensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    header, offset = {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(tensor.tobytes() for tensor in tensors.values()))


def bigram_weights(successors: Mapping[int, int]) -> dict[str, np.ndarray]:
    head = np.zeros((WIDTH, WIDTH), np.float32)
    for token in range(WIDTH):
        head[successors.get(token, END_OF_TURN), token] = 2
    embeddings = np.eye(WIDTH, dtype=np.float32)
    embeddings[ord(POISON)] = np.nan
    query, key, inner = 2 * CONFIG["head_dim"], CONFIG["head_dim"], CONFIG["intermediate_size"]
    zeros = {
        "self_attn.q_proj": (query, WIDTH),
        "self_attn.k_proj": (key, WIDTH),
        "self_attn.v_proj": (key, WIDTH),
        "self_attn.o_proj": (WIDTH, query),
        "mlp.gate_proj": (inner, WIDTH),
        "mlp.up_proj": (inner, WIDTH),
        "mlp.down_proj": (WIDTH, inner),
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
    }
    return {f"model.layers.0.{name}.weight": np.zeros(shape, np.float32) for name, shape in zeros.items()} | {
        "model.embed_tokens.weight": embeddings,
        "model.norm.weight": np.ones(WIDTH, np.float32),
        "lm_head.weight": head,
    }


def write_scripted_model(folder: Path, scripts: Mapping[str, str], chat_template: str) -> Path:
    """`scripts` maps cues to replies. Each of SPECIAL_MARKERS is a special token, and may stand in one script."""
    tokenizer, alphabet, rng = byte_tokenizer(), byte_alphabet(), random.Random(0)
    vocabulary = tokenizer["model"]["vocab"]
    for text in SPECIAL_TOKENS + SPECIAL_MARKERS:
        vocabulary[text] = len(vocabulary)
    for text in SPECIAL_MARKERS:
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": vocabulary[text], "content": text})

    successors: dict[int, int] = {}
    taken = {bytes([byte]) for byte in range(256)}
    for cue, script in scripts.items():
        token = ord(cue)
        for part in re.split(f"({'|'.join(SPECIAL_MARKERS)})", script):
            for piece in [part.encode()] if part in SPECIAL_MARKERS else cut(part.encode(), taken, rng):
                assert token not in successors
                successors[token] = vocabulary.setdefault("".join(alphabet[byte] for byte in piece), len(vocabulary))
                token = successors[token]
    assert len(vocabulary) <= WIDTH

    write_tiny_model(folder, vocab_size=WIDTH, hidden_size=WIDTH, num_hidden_layers=1, torch_dtype="float32")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(chat_template)
    write_safetensors(folder / "model.safetensors", bigram_weights(successors))
    return folder
