"""attention/paged_attention.h through ctypes. Names are the header's, without their prefix."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import (
    POINTER,
    Structure,
    byref,
    c_bool,
    c_char,
    c_char_p,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from pathlib import Path
from typing import Any
from unittest import mock

Status = IntEnum("Status", "OK INVALID UNSUPPORTED PENDING NO_MEMORY NO_DEVICE FAILED", start=0)
Backend = IntEnum("Backend", "AUTO CUDNN NATIVE", start=0)

DEVICES = {"cpu": 0, "cuda": 1}
TYPES = {"": 0, "f32": 1, "f16": 2, "bf16": 3, "e4m3": 4, "e5m2": 5}
LAYOUTS = {"bhsd": 0, "bshd": 1, "packed": 2}
DROPOUTS = {"": 0, "philox": 1, "given": 2}
HEURISTIC_FAST, HEURISTIC_ACCURATE, HEURISTIC_FALLBACK = 1, 2, 4
NOTE_NONDETERMINISTIC, NOTE_COMPILES = 1 << 3, 1 << 16
FIRST_THAT_BUILDS, ALL_THAT_BUILD = -1, -2


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Struct(Structure):
    """Refuses a misspelt field, which ctypes would take for a new attribute."""

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(type(self), name)
        super().__setattr__(name, value)


class Config(Struct):
    _fields_ = fields(
        (c_int, "device"), (c_uint32, "threads cache_capacity"), (c_char_p, "plan_dir"), (c_uint64 * 4, "reserved")
    )


class Strides(Struct):
    _fields_ = fields((c_int64, "batch head token dim"))


class Grid(Struct):
    _fields_ = fields((c_int64 * 4, "shape strides"))


class Desc(Struct):
    _fields_ = fields(
        (c_int, "pass_ layout type kv_type out_type bias_type compute_type"),
        (c_int32, "batch q_heads kv_heads q_len kv_len qk_dim v_dim"),
        (c_float, "scale"),
        (c_int, "alignment left_bound right_bound dropout"),
        (c_float, "dropout_probability"),
        (c_int32, "page_tokens n_pages table_stride max_total_q max_total_kv sm_limit"),
        (c_bool, "causal alibi padded ragged_q ragged_kv device_scale stats dump_dropout bias_gradient"),
        (c_bool, "deterministic invariant dynamic_shapes loose_rows"),
        (c_bool * 11, "reserved_flags"),
        (Strides, "q_strides k_strides v_strides o_strides stats_strides dq_strides dk_strides dv_strides do_strides"),
        (Grid, "bias mask dropout_mask"),
        (c_uint64 * 8, "reserved"),
    )


class Fp8Args(Struct):
    _fields_ = fields(
        (c_void_p, "descale_q descale_k descale_v scale_s descale_s scale_o amax_s amax_o"),
        (c_void_p, "descale_o descale_do scale_dp descale_dp scale_dq scale_dk scale_dv"),
        (c_void_p, "amax_dq amax_dk amax_dv amax_dp"),
    )


class Args(Struct):
    _anonymous_ = ("fp8",)
    _fields_ = fields(
        (c_void_p, "q k v o stats d_o d_q d_k d_v d_bias bias mask scale alibi_slopes"),
        (c_void_p, "q_lengths kv_lengths q_offsets kv_offsets k_pages v_pages"),
        (c_void_p, "seed offset dropout_dump dropout_mask dropout_scale dropout_scale_inverse"),
        (Fp8Args, "fp8"),
        (c_void_p * 8, "reserved"),
    )


class QkvSplit(Struct):
    _fields_ = fields(
        (c_int, "type layout batch tokens q_heads kv_heads dim"),
        (c_float, "q_scale"),
        (c_void_p, "qkv bias q k v"),
        (c_uint64 * 4, "reserved"),
    )


class Key(Struct):
    _fields_ = fields((c_uint8 * 16, "bytes"))


class CacheStats(Struct):
    _fields_ = fields((c_uint64, "hits misses loads build_ns"), (c_uint32, "n_plans"))


class Engine(Struct):
    _fields_ = fields(
        (c_char * 96, "name"),
        (c_int, "backend"),
        (c_uint32, "notes"),
        (c_size_t, "workspace_bytes"),
        (c_float, "time_us"),
        (c_bool, "built selected"),
        (c_uint64 * 2, "reserved"),
    )


class Filter(Struct):
    _fields_ = fields(
        (c_char_p, "name_has name_lacks"),
        (c_bool, "limit_workspace"),
        (c_size_t, "max_workspace_bytes"),
        (c_uint32, "required_notes banned_notes"),
        (c_uint64 * 2, "reserved"),
    )


DESC, ARGS, OUT = POINTER(Desc), POINTER(Args), POINTER(c_void_p)
# The result's type, then the parameters'.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "context_new": (Status, POINTER(Config), OUT),
    "context_free": (None, c_void_p),
    "context_identity": (c_char_p, c_void_p),
    "alloc": (Status, c_void_p, c_size_t, OUT),
    "free": (None, c_void_p, c_void_p),
    "copy": (Status, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p),
    "synchronize": (Status, c_void_p, c_void_p),
    "validate": (Status, DESC, DESC),
    "alibi_slope": (c_float, c_int32, c_int32),
    "run": (Status, c_void_p, DESC, ARGS, c_void_p),
    "split_qkv": (Status, c_void_p, POINTER(QkvSplit), c_void_p),
    "backend_name": (c_char_p, c_int),
    "supports": (Status, c_void_p, DESC, c_int),
    "key_of": (Status, c_void_p, DESC, c_int, POINTER(Key)),
    "get_plan": (Status, c_void_p, DESC, c_int, OUT),
    "request_plan": (Status, c_void_p, DESC, c_int, OUT),
    "release": (None, c_void_p),
    "get_cache_stats": (CacheStats, c_void_p),
    "workspace_bytes": (c_size_t, c_void_p),
    "execute": (Status, c_void_p, ARGS, c_void_p, c_void_p),
    "capture": (Status, c_void_p, ARGS, c_void_p, OUT),
    "rebind": (Status, c_void_p, ARGS, c_void_p),
    "launch": (Status, c_void_p, c_void_p),
    "graph_free": (None, c_void_p),
    "plan_new": (Status, c_void_p, DESC, c_int, c_uint32, OUT),
    "plan_desc": (DESC, c_void_p),
    "engine_at": (POINTER(Engine), c_void_p, c_int32),
    "filter_engines": (Status, c_void_p, POINTER(Filter)),
    "build": (Status, c_void_p, c_int32),
    "select": (Status, c_void_p, c_int32),
    "autotune": (Status, c_void_p, ARGS, c_void_p),
    "save": (Status, c_void_p, OUT, POINTER(c_size_t)),
    "load": (Status, c_void_p, c_char_p, c_size_t, OUT, POINTER(c_bool)),
}


class Error(Exception):
    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(f"{status.name}: {reason}")
        self.status, self.reason = status, reason


class Library:
    """`library.execute(...)` is pd_sdpa_execute. A status other than OK is raised as an Error."""

    def __init__(self, build_dir: Path) -> None:
        self._library = ctypes.CDLL(str(build_dir.resolve() / "bin/libpaged_attention.so"))

    def __getattr__(self, name: str) -> Any:
        result, *parameters = PROTOTYPES[name]
        function = getattr(self._library, f"pd_sdpa_{name}")
        function.argtypes = parameters
        function.restype = self._check if result is Status else result
        setattr(self, name, function)
        return function

    def _check(self, status: int) -> None:
        if status != Status.OK:
            raise Error(Status(status), self.last_error().decode())

    @contextmanager
    def _owned(self, make: Any, free: Any, *arguments: Any) -> Iterator[c_void_p]:
        handle = c_void_p()
        make(*arguments, byref(handle))
        try:
            yield handle
        finally:
            free(handle)

    @contextmanager
    def open_cpu_up_to(self, isa: str, **config: Any) -> Iterator[c_void_p]:
        with ExitStack() as stack:
            with mock.patch.dict(os.environ, PAGED_CPU_ISA=isa):
                context = stack.enter_context(self.open("cpu", **config))
            yield context

    def open(self, device: str, **config: Any) -> Any:
        """This and the next four give a handle to a `with` block, and free it afterwards."""
        return self._owned(self.context_new, self.context_free, Config(device=DEVICES[device], **config))

    def cached_plan(self, context: c_void_p, desc: Desc, backend: Backend) -> Any:
        return self._owned(self.get_plan, self.release, context, desc, backend)

    def own_plan(self, context: c_void_p, desc: Desc, backend: Backend, heuristics: int = 0) -> Any:
        return self._owned(self.plan_new, self.release, context, desc, backend, heuristics)

    def loaded_plan(self, context: c_void_p, saved: bytes, rebuilt: c_bool | None = None) -> Any:
        return self._owned(lambda out: self.load(context, saved, len(saved), out, rebuilt), self.release)

    def graph(self, plan: c_void_p, args: Args, workspace: int) -> Any:
        return self._owned(self.capture, self.graph_free, plan, args, workspace)

    def engines(self, plan: c_void_p) -> list[Engine]:
        found: list[Engine] = []
        while engine := self.engine_at(plan, len(found)):
            found.append(Engine.from_buffer_copy(engine.contents))
        return found

    def key(self, context: c_void_p, desc: Desc, backend: Backend) -> bytes:
        key = Key()
        self.key_of(context, desc, backend, key)
        return bytes(key)

    def saved(self, plan: c_void_p) -> bytes:
        data, size = c_void_p(), c_size_t()
        self.save(plan, byref(data), byref(size))
        copy = ctypes.string_at(data, size.value)
        ctypes.CDLL(None).free(data)
        return copy
