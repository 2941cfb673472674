"""The daemon's CPU time and memory at a usual size and at ten times that size.

    PYTHONPATH=tests python -m bench.growth

The model is as small as can be and attends within a window, so that attention is linear too. Each size gets a daemon of
its own. Fails if ten times the size takes more than twenty times the time or the memory.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.arguments import new_parser
from bench.process import allow_many_sockets, cpu_seconds, memory_mb, report
from support.daemon import Daemon
from support.tiny_model import CHAT_TEMPLATE, write_tiny_model
from support.wire import GENERATE, Http1, Http2, grpc_frame

MODEL: dict[str, Any] = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "sliding_window": 32,
    "max_position_embeddings": 1 << 19,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 16,
}
FLAGS = ["--load-format=dummy", "--device=cpu", "--threads=1"]
TOOLS_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}"
    "{% for name, value in tool.function.parameters.properties.items() %}{{ name }}: {{ value.type }}{% endfor %}"
    "{% endfor %}"
)
TEMPLATE_LINE = "{% set v# = messages[0].content ~ '#' %}{% if v# is string %}{{ v# | trim }}{% endif %}\n"
HELLO = [{"role": "user", "content": "Hello"}]
STREAM = {"prompt": "Hello", "max_tokens": 16, "ignore_eos": True}
REPEATS, MAX_RATIO = 3, 20
NOISE_MB = 0.5  # memory comes in chunks, so less than this says nothing


def post(daemon: Daemon, path: str, body: dict[str, Any]) -> None:
    response = daemon.post(path, body)
    assert response.status == 200, response.body


def long_prompt(daemon: Daemon, size: int) -> None:
    uncached = {"cache_salt": str(time.monotonic())}
    post(daemon, "/v1/completions", {"prompt": "lorem ip" * (size // 8), "max_tokens": 1} | uncached)


def event_streams(daemon: Daemon, size: int) -> None:
    with ExitStack() as stack:
        clients = [stack.enter_context(Http1(daemon)) for _ in range(size)]
        for client in clients:
            client.post("/v1/completions", STREAM | {"stream": True})
        assert all(client.read().body.endswith(b"[DONE]\n\n") for client in clients)


def grpc_streams(daemon: Daemon, size: int) -> None:
    with Http2(daemon) as client:
        request = grpc_frame(daemon.pb.GenerateRequest(**STREAM))
        streams = [client.call(GENERATE, request) for _ in range(size)]
        assert all(client.wait(stream).headers["grpc-status"] == "0" for stream in streams)


def many_messages(daemon: Daemon, size: int) -> None:
    post(daemon, "/tokenize", {"messages": HELLO * size})


def large_schema(daemon: Daemon, size: int) -> None:
    properties = {f"field_{i}": {"type": "string", "description": "What it is for."} for i in range(size)}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": properties}}}
    post(daemon, "/tokenize", {"messages": HELLO, "tools": [tool]})


def constrain(daemon: Daemon, schema: dict[str, Any]) -> None:
    uncached = {"title": str(time.monotonic())}
    post(daemon, "/v1/completions", {"prompt": "Hello", "max_tokens": 1, "guided_json": schema | uncached})


def optional_properties(daemon: Daemon, size: int) -> None:
    kinds = [{"type": "string", "maxLength": 80}, {"type": "integer", "minimum": 0}, {"type": ["number", "null"]}]
    properties = {f"field_{i}": kinds[i % len(kinds)] for i in range(size)}
    constrain(daemon, {"type": "object", "properties": properties, "additionalProperties": True})


def many_definitions(daemon: Daemon, size: int) -> None:
    def definition(i: int) -> dict[str, Any]:
        properties = {"kind": {"const": f"kind {i}"}, "next": {"$ref": f"#/$defs/{(i + 1) % size}"}}
        return {"type": "object", "properties": properties, "required": ["kind"]}

    references = [{"$ref": f"#/$defs/{i}"} for i in range(size)]
    constrain(daemon, {"oneOf": references, "$defs": {str(i): definition(i) for i in range(size)}})


def large_enum(daemon: Daemon, size: int) -> None:
    constrain(daemon, {"enum": [f"value {i * 7919}" for i in range(size)]})


def one_message(daemon: Daemon, _: int) -> None:
    many_messages(daemon, 1)


def long_template(size: int) -> str:
    return "".join(TEMPLATE_LINE.replace("#", str(i)) for i in range(size))


@dataclass
class Dimension:
    name: str
    usual: int
    exercise: Callable[[Daemon, int], None]
    template: Callable[[int], str] = lambda _: TOOLS_TEMPLATE + CHAT_TEMPLATE


DIMENSIONS = [
    Dimension("prompt tokens", 12_800, long_prompt),
    Dimension("event streams", 1000, event_streams),
    Dimension("gRPC streams", 1000, grpc_streams),
    Dimension("messages", 1000, many_messages),
    Dimension("properties of a schema", 500, large_schema),
    Dimension("enforced properties", 500, optional_properties),
    Dimension("branches of a union", 100, many_definitions),
    Dimension("values of an enum", 2000, large_enum),
    Dimension("template lines", 300, one_message, long_template),
]


def measure(build_dir: Path, folder: Path, dimension: Dimension, size: int) -> tuple[float, float]:
    """The least milliseconds of a few tries, and the peak megabytes."""
    model = write_tiny_model(folder / "model", **MODEL)
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": dimension.template(size)}))
    with Daemon(build_dir, [model, *FLAGS], folder / "log") as daemon:
        times = []
        for _ in range(REPEATS):
            start = cpu_seconds(daemon)
            dimension.exercise(daemon, size)
            times.append((cpu_seconds(daemon) - start) * 1e3)
        return min(times), memory_mb(daemon, "VmHWM")


def compare(build_dir: Path, folder: Path, dimension: Dimension) -> tuple[str, bool]:
    sizes = (8, dimension.usual, 10 * dimension.usual)
    (_, base_mb), (usual_ms, usual_mb), (large_ms, large_mb) = (measure(build_dir, folder, dimension, n) for n in sizes)
    usual_mb, large_mb = usual_mb - base_mb, large_mb - base_mb
    times = f"{usual_ms:.1f} to {large_ms:.1f} ms ({large_ms / usual_ms:.1f} times)"
    holds = large_ms <= MAX_RATIO * usual_ms and large_mb <= MAX_RATIO * max(usual_mb, NOISE_MB)
    return f"{sizes[1]} to {sizes[2]} {dimension.name}: {times}, {usual_mb:.1f} to {large_mb:.1f} MB more", holds


def main() -> int:
    build_dir = new_parser(__doc__).parse_args().build_dir
    allow_many_sockets()
    with tempfile.TemporaryDirectory() as folder:
        return report([compare(build_dir, Path(folder), dimension) for dimension in DIMENSIONS])


if __name__ == "__main__":
    sys.exit(main())
