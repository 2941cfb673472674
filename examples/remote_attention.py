"""Runs a transformers model whose attention and KV cache live in a paged daemon, and compares its tokens with those of
the same model on its own.

    paged serve MODEL --attention-only --dtype float32
    python examples/remote_attention.py MODEL "The capital of France is"

It needs torch, transformers, grpcio and grpcio-reflection.
"""

import argparse
import queue
import sys
from typing import Any

import grpc
import torch
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

DTYPES = {torch.float32: "DTYPE_F32", torch.float16: "DTYPE_F16", torch.bfloat16: "DTYPE_BF16"}
CHUNK_TOKENS = 128  # of a prompt, which keeps messages below gRPC's limits


def to_message(tensor: torch.Tensor) -> dict[str, Any]:
    """From transformers' [1, heads, tokens, dim]."""
    rows = tensor[0].transpose(0, 1).contiguous()
    return {"dtype": DTYPES[rows.dtype], "shape": rows.shape, "data": rows.view(torch.uint8).numpy().tobytes()}


class RemoteCache:
    """One sequence's keys and values. Layers with different windows or scales get different sessions."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.service = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel)).FindServiceByName(
            "paged.v1.Attention"
        )
        self.sessions: dict[tuple[int, float], str] = {}
        self.requests: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self.responses = self.call("Attend", iter(self.requests.get, None))

    def call(self, name: str, request: Any) -> Any:
        method = self.service.methods_by_name[name]
        request_type, response_type = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        start = self.channel.stream_stream if name == "Attend" else self.channel.unary_unary
        send = start(
            f"/{self.service.full_name}/{name}",
            lambda fields: request_type(**fields).SerializeToString(),
            response_type.FromString,
        )
        return send(request)

    def attend(self, layer: int, window: int, scale: float, **tensors: torch.Tensor) -> torch.Tensor:
        if (window, scale) not in self.sessions:
            self.sessions[window, scale] = self.call("Open", {"left_bound": window, "scale": scale}).session_id
        fields = {name: to_message(tensor) for name, tensor in tensors.items()}
        self.requests.put({"session_id": self.sessions[window, scale], "layer": layer, **fields})
        o = next(self.responses).o
        return torch.frombuffer(bytearray(o.data), dtype=tensors["q"].dtype).view(1, *o.shape)

    def close(self) -> None:
        self.requests.put(None)
        for session_id in self.sessions.values():
            self.call("Close", {"session_id": session_id})


def remote_attention(
    module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: None, remote: RemoteCache, **options: Any
) -> tuple[torch.Tensor, None]:
    """Takes the place of transformers' attention. It gets only the new tokens, since the model keeps no cache."""
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    return remote.attend(module.layer_idx, options.get("sliding_window") or 0, scale, q=q, k=k, v=v), None


def generate_remotely(model: Any, remote: RemoteCache, prompt: list[int], n_tokens: int) -> list[int]:
    AttentionInterface.register("paged_daemon", remote_attention)
    model.set_attn_implementation("paged_daemon")
    tokens, n_cached = list(prompt), 0
    while len(tokens) < len(prompt) + n_tokens:
        end = min(n_cached + CHUNK_TOKENS, len(tokens))
        inputs = {"input_ids": torch.tensor([tokens[n_cached:end]]), "position_ids": torch.arange(n_cached, end)[None]}
        logits = model(**inputs, use_cache=False, remote=remote).logits
        n_cached = end
        if n_cached == len(tokens):
            tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def generate_locally(model: Any, prompt: list[int], n_tokens: int) -> list[int]:
    model.set_attn_implementation("sdpa")
    tokens: list[int] = []
    cache = None
    while len(tokens) < n_tokens:
        output = model(torch.tensor([tokens[-1:] or prompt]), past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        tokens.append(int(output.logits[0, -1].argmax()))
    return tokens


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--address", default="127.0.0.1:8000")
    parser.add_argument("--max-tokens", type=int, default=32)
    arguments = parser.parse_args(words)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    prompt = tokenizer(arguments.prompt).input_ids
    with torch.inference_mode(), grpc.insecure_channel(arguments.address) as channel:
        remote = RemoteCache(channel)
        try:
            tokens = generate_remotely(model, remote, prompt, arguments.max_tokens)
        finally:
            remote.close()
        are_same = tokens == generate_locally(model, prompt, arguments.max_tokens)
    print(arguments.prompt + tokenizer.decode(tokens))
    print(f"{len(tokens)} tokens, {'the same as' if are_same else 'NOT the same as'} with local attention")
    return 0 if are_same else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
