"""The Attention service through grpcio, and what it should compute, in float64."""

import math
import queue
from collections.abc import Iterable
from typing import Any

import grpc
import numpy as np
import pytest

from support.daemon import Daemon

TIMEOUT = 120
PLAIN = {"F32": "<f4", "F16": "<f2", "BOOL": "?", "I32": "<i4"}
# Of an output near 1, once the queries, the probabilities or the result have been rounded to the type.
TOLERANCES = {"F32": 2e-5, "F16": 4e-3, "BF16": 3e-2}


def encode(array: Any, dtype: str) -> bytes:
    if dtype in PLAIN:
        return np.asarray(array).astype(PLAIN[dtype]).tobytes()
    bits = np.asarray(array, "<f4").view("<u4")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").tobytes()


def decode(data: bytes, dtype: str) -> Any:
    if dtype in PLAIN:
        return np.frombuffer(data, PLAIN[dtype]).astype(np.float64)
    return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4").astype(np.float64)


def noise(rng: np.random.Generator, *shape: int) -> Any:
    """Values that every floating-point type but FP8 holds exactly."""
    return np.round(rng.normal(size=shape).clip(-3.9, 3.9) * 32) / 32


def slopes(n_heads: int) -> Any:
    power = 2 ** int(math.log2(n_heads))
    steps = [*range(1, power + 1), *(i + 0.5 for i in range(n_heads - power))]
    return 2 ** (-8 * np.array(steps) / power)


def reference(q: Any, k: Any, v: Any, **options: Any) -> tuple[Any, Any]:
    """The output and the statistics, for queries that are the last of the keys. Takes OpenRequest's fields."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1).transpose(1, 0, 2) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(0, 2, 1) * options.get("scale", q.shape[2] ** -0.5)
    distance = np.arange(k.shape[1] - len(q), k.shape[1])[:, None] - np.arange(k.shape[1])
    if options.get("alibi"):
        scores -= slopes(q.shape[1])[:, None, None] * distance
    if not options.get("bidirectional"):
        scores[:, (distance < 0) | (distance >= (options.get("left_bound") or math.inf))] = -math.inf
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    return (weights / total @ v).transpose(1, 0, 2), (top + np.log(total))[..., 0].T


def refusal(code: str, cause: str, call: Any, *arguments: Any, **keywords: Any) -> None:
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **keywords)
    error: Any = caught.value
    assert (error.code().name, cause in error.details()) == (code, True), error.details()


class Service:
    def __init__(self, daemon: Daemon, key: str | None = None) -> None:
        self.daemon, self.pb, self.stub = daemon, daemon.pb, daemon.stub("paged.v1.Attention")
        self.how = {"timeout": TIMEOUT, "metadata": [("authorization", f"Bearer {key}")] if key else []}
        self.geometry = self.stub.Geometry(self.pb.GeometryRequest(), **self.how)
        self.on_gpu = "device: CPU" not in daemon.log
        self.rng = np.random.default_rng(0)

    def type_name(self, dtype: int) -> str:
        return str(self.pb.pool.FindEnumTypeByName("paged.v1.DType").values_by_number[dtype].name[len("DTYPE_") :])

    def tensor(self, array: Any, dtype: str = "F32") -> Any:
        return self.pb.Tensor(dtype=f"DTYPE_{dtype}", shape=np.shape(array), data=encode(array, dtype))

    def array(self, tensor: Any) -> Any:
        return decode(tensor.data, self.type_name(tensor.dtype)).reshape(tuple(tensor.shape))

    def tolerance(self, dtype: str) -> float:
        """The CPU computes in float32, and a GPU in the pool's type."""
        inner = TOLERANCES.get(self.type_name(self.geometry.kv_dtype), TOLERANCES["BF16"])
        return max(TOLERANCES[dtype], inner if self.on_gpu else 0)

    def open(self, **options: Any) -> "Session":
        return Session(self, self.stub.Open(self.pb.OpenRequest(**options), **self.how).session_id, options)

    def attend(self, requests: Iterable[Any]) -> list[Any]:
        return list(self.stub.Attend(iter(requests), **self.how))

    def run(self, steps: list["Step"]) -> None:
        """Sends them on one stream, and checks each answer."""
        for step, response in zip(steps, self.attend(step.request for step in steps), strict=True):
            step.check(response)

    def metric(self, name: str) -> float:
        return self.daemon.metrics()[f"paged:attention_{name}"]


class Step:
    def __init__(self, session: "Session", request: Any, q: Any, dtype: str) -> None:
        self.session, self.request, self.q, self.dtype = session, request, q, dtype
        self.k, self.v = session.cache[request.layer]

    def check(self, response: Any) -> None:
        service = self.session.service
        assert (response.length, response.o.dtype) == (len(self.k), self.request.q.dtype)
        assert tuple(response.o.shape) == self.q.shape
        o, stats = reference(self.q, self.k, self.v, **self.session.options)
        np.testing.assert_allclose(service.array(response.o), o, atol=service.tolerance(self.dtype), equal_nan=False)
        assert response.HasField("stats") == self.request.return_stats
        if self.request.return_stats:
            assert response.stats.dtype == service.pb.DTYPE_F32
            np.testing.assert_allclose(service.array(response.stats), stats, atol=1e-3, equal_nan=False)


class Session:
    """Keeps its own copy of what the daemon should hold."""

    def __init__(self, service: Service, session_id: str, options: dict[str, Any]) -> None:
        self.service, self.id, self.options = service, session_id, options
        self.handle = service.pb.Session(session_id=session_id)
        empty = np.zeros((0, service.geometry.kv_heads, service.geometry.head_dim))
        self.cache = [(empty, empty)] * service.geometry.layers

    def draw(self, n_keys: int, n_queries: int | None = None) -> dict[str, Any]:
        g, rng = self.service.geometry, self.service.rng
        q = noise(rng, n_keys if n_queries is None else n_queries, g.q_heads, g.head_dim)
        return {
            "q": q,
            "k": noise(rng, n_keys, g.kv_heads, g.head_dim),
            "v": noise(rng, n_keys, g.kv_heads, g.head_dim),
        }

    def request(self, arrays: dict[str, Any], dtype: str = "F32", **fields: Any) -> Any:
        tensors = {name: self.service.tensor(array, dtype) for name, array in arrays.items()}
        return self.service.pb.AttendRequest(**{"session_id": self.id, **tensors, **fields})

    def step(
        self, n_keys: int, layer: int = 0, n_queries: int | None = None, dtype: str = "F32", stats: bool = True
    ) -> Step:
        """A request, which counts as sent."""
        arrays = self.draw(n_keys, n_queries)
        k, v = self.cache[layer]
        self.cache[layer] = (np.concatenate([k, arrays["k"]]), np.concatenate([v, arrays["v"]]))
        return Step(self, self.request(arrays, dtype, layer=layer, return_stats=stats), arrays["q"], dtype)

    def run(self, *arguments: Any, **keywords: Any) -> None:
        self.service.run([self.step(*arguments, **keywords)])

    def fork(self) -> "Session":
        child = Session(self.service, self.service.stub.Fork(self.handle, **self.service.how).session_id, self.options)
        child.cache = list(self.cache)
        return child

    def truncate(self, length: int) -> None:
        request = self.service.pb.TruncateRequest(session_id=self.id, length=length)
        self.service.stub.Truncate(request, **self.service.how)
        self.cache = [(k[:length], v[:length]) for k, v in self.cache]

    def lengths(self) -> list[int]:
        return list(self.service.stub.Describe(self.handle, **self.service.how).lengths)

    def close(self) -> None:
        self.service.stub.Close(self.handle, **self.service.how)


class Stream:
    """An Attend stream that stays open between requests."""

    def __init__(self, service: Service, **how: Any) -> None:
        self.requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.call = service.stub.Attend(iter(self.requests.get, None), **(service.how | how))

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.requests.put(None)
        self.call.cancel()

    def run(self, step: Step) -> None:
        self.requests.put(step.request)
        step.check(next(self.call))
