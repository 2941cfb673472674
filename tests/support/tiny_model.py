"""Model folders for `--load-format dummy`, written without torch or the network."""

import json
from pathlib import Path
from typing import Any

from bench.synthetic_tokenizer import byte_level_bpe

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TURN = 258

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "eos_token_id": END_OF_TURN,
}

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer() -> dict[str, Any]:
    """Token i is byte i; the special tokens follow."""
    return byte_level_bpe([], SPECIAL_TOKENS)


def write_tiny_model(folder: Path, tokenizer: bool = True, **config: Any) -> Path:
    """A two-layer Llama. `config` overrides keys of its config.json."""
    files: dict[str, Any] = {"config.json": CONFIG | config}
    if tokenizer:
        files["tokenizer.json"] = byte_tokenizer()
        files["tokenizer_config.json"] = {"eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE}
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
