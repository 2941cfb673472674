"""Runs a case on a back end, and judges what comes out."""

import math
from dataclasses import dataclass, replace

import torch

from support import sdpa

from .cases import FP8
from .memory import DTYPES, Placed, workspace
from .problem import OFFSET, SEED, Problem
from .reference import Values, rounded

# What one rounding costs, relatively. That of f32 stands for its sums too.
ROUNDING = {"f32": 3e-6, "f16": 2**-11, "bf16": 2**-8, "e4m3": 2**-4, "e5m2": 2**-3}
AMAX_OF = {"amax_s": "s", "amax_o": "o", "amax_dq": "d_q", "amax_dk": "d_k", "amax_dv": "d_v", "amax_dp": "d_p"}


@dataclass
class Target:
    library: sdpa.Library
    context: object
    device: str
    backend: sdpa.Backend
    narrower: tuple = ()  # contexts on the CPU's other instruction sets

    def cached_plan(self, desc):
        return self.library.cached_plan(self.context, desc, self.backend)

    def own_plan(self, desc, heuristics=0):
        return self.library.own_plan(self.context, desc, self.backend, heuristics)

    def workspace(self, plan):
        return workspace(self.library.workspace_bytes(plan), self.device)

    def execute(self, plan, problem):
        problem.reset()
        room = self.workspace(plan)
        self.library.execute(plan, problem.args, room.pointer, None)
        self.library.synchronize(self.context, None)
        assert not len(room.buffer.fetch()), "bytes written around the workspace"
        return problem.results()


def root_mean_square(values):
    return values.square().mean().sqrt()


def difference(got, want, rounding, cancelled=None):
    """Both the worst element and the whole are bounded. Returns the complaint, if any."""
    if (bad := ~got.isfinite()).any():
        return f"{int(bad.sum())} of {bad.numel()} not finite, first at {bad.nonzero()[0].tolist()}"
    error = (got - want).abs()
    sizes = [want] if cancelled is None else [want, cancelled]
    worst = error.max() / max(0.5, *(size.abs().max() for size in sizes)) / rounding
    overall = root_mean_square(error) / max(0.05, *map(root_mean_square, sizes)) / rounding
    if worst <= 4 and overall <= (1.25 if rounding >= ROUNDING["e4m3"] else 2.5):
        return None
    at = tuple((error == error.max()).nonzero()[0].tolist())
    return f"{got[at]:.5g} for {want[at]:.5g} at {list(at)}; {worst:.3g} roundings at worst, {overall:.3g} overall"


def stats_difference(got, want, case):
    blind = want.isneginf()
    if not got[blind].isneginf().all():
        return f"{got[blind].max():.5g} for a query without keys"
    return difference(got.masked_fill(blind, 0), want.masked_fill(blind, 0), 3e-6 if case.type == "f32" else 3e-4)


def complaints(problem, got, want):
    c, types = problem.case, problem.values.types
    for name, result in got.items():
        rounding = max(ROUNDING[type] for type in (c.type, types["o"], types.get(name, "f32")))
        if name == "stats" and name in want:
            yield name, stats_difference(result, want[name], c)
        elif name in want:
            yield name, difference(result, want[name], rounding, problem.values.cancelled.get(name))
        elif AMAX_OF.get(name) in want and not (name == "amax_s" and problem.values.kept is not None):
            largest = want[AMAX_OF[name]].abs().max().item()
            cancelled = problem.values.cancelled.get(AMAX_OF[name], torch.zeros(1)).abs().max().item()
            close = math.isclose(result.item(), largest, rel_tol=2 * rounding, abs_tol=2 * rounding * cancelled + 1e-6)
            yield name, None if close else f"{result.item():.5g} for {largest:.5g}"
    visible = problem.values.geometry()[0]
    for name in {"o", "d_q"} & got.keys():
        yield name, "not zero for a query without keys" if got[name][~visible.any(-1)].any() else None
    if "dropout_dump" in got and not torch.equal(got["dropout_dump"][visible], problem.values.kept[visible].double()):
        yield "dropout_dump", "not the mask that the same seed gave before"


def judge(problem, got, label=""):
    for source, want in (("float64", problem.want), ("PyTorch", problem.peer)):
        found = [f"{name}: {text}" for name, text in complaints(problem, got, want or {}) if text]
        assert not found, f"{label}against {source}: " + " | ".join(found)


def assert_same_bits(first, second, what):
    for name in first.keys() - {"dropout_dump"}:
        assert torch.equal(first[name], second[name]), f"{name} differs {what}"


def assert_rate(events, chance, what):
    count = events.numel()
    assert abs(events.sum() - count * chance) <= 5 * math.sqrt(count * chance * (1 - chance)) + 2 + count / 250, (
        f"{what} {int(events.sum())} of {count} times, where the chance is {chance:.3g}"
    )


def philox_mask(target, case):
    """From the forward pass's dump, which must look random and follow the seed and the offset."""
    forward = replace(case, backward=False, dump=True, bias_gradient=False, deterministic=False)
    values = Values(forward)
    problem, visible = Problem(values, values.by_definition(), target.device), values.geometry()[0]
    agreement = case.philox**2 + (1 - case.philox) ** 2
    with target.cached_plan(problem.desc) as plan:
        dump = target.execute(plan, problem)["dropout_dump"]
        assert ((dump == 0) | (dump == 1))[visible].all(), "the dump holds more than 0 and 1"
        assert_rate(dump[visible] == 0, case.philox, "dropped")
        for axis, name in enumerate(("sequences", "heads", "queries", "keys")):
            both = (visible & visible.roll(1, axis)).narrow(axis, 1, dump.shape[axis] - 1)
            same = (dump == dump.roll(1, axis)).narrow(axis, 1, dump.shape[axis] - 1)
            assert_rate(same[both], agreement, f"neighbouring {name} agree")
        for name, value in (("offset", OFFSET + (1 << 32)), ("seed", SEED + (1 << 40))):
            problem.placed[name].write(torch.tensor([value]))
            other = target.execute(plan, problem)["dropout_dump"]
            assert_rate((other == dump)[visible], agreement, f"masks of another {name} agree")
    return dump == 1


def pose(target, case):
    values = Values(case)
    if case.philox:
        values.kept = philox_mask(target, case)
    problem = Problem(values, values.by_definition(), target.device)
    problem.peer = values.by_pytorch()
    return problem


def check_plan(target, plan, problem, label=""):
    got = target.execute(plan, problem)
    judge(problem, got, label)
    if problem.case.deterministic or not problem.case.backward:
        assert_same_bits(got, target.execute(plan, problem), f"{label}from run to run")


def check_invariance(target, problem):
    """Runs of one sequence's queries, computed alone as a decode or a chunk would be, must keep their bits."""
    c, whole = problem.case, problem.values
    with target.cached_plan(problem.desc) as plan:
        want = target.execute(plan, problem)["o"][-1]
    n_queries, n_keys = whole.q_lengths[-1], whole.kv_lengths[-1]
    for first, end in {(n_queries - 1, n_queries), (n_queries // 3, n_queries // 2 + 1), (0, 1)}:
        kv_len = n_keys - n_queries + end
        if kv_len < 1:
            continue
        part = Values(replace(c, batch=1, q_len=end - first, kv_len=kv_len, layout="bshd", strides=""))
        part.inputs["q"] = whole.inputs["q"][-1:, :, first:end]
        part.inputs |= {name: whole.inputs[name][-1:, :, :kv_len] for name in "kv"}
        part.scales, part.slopes = whole.scales, whole.slopes
        alone = Problem(part, part.by_definition(), target.device)
        with target.cached_plan(alone.desc) as plan:
            got = target.execute(plan, alone)["o"][0]
        assert torch.equal(got, want[:, first:end]), f"queries {first} to {end} differ when computed alone"


def can_be_chunked(c):
    by_place = c.bias or c.mask or c.philox or c.dropout_mask or c.empty
    return c.causal and c.bottom_right and not (by_place or c.right_bound or c.type in FP8)


def check_engines(target, problem, label):
    """The CPU's cost nothing to build, so all of them run. The smaller cases run on every instruction set."""
    small = math.prod(problem.values.grid_shape("bhqk")) <= 125_000
    for context in (target.context, *(target.narrower if small else ())):
        own = replace(target, context=context)
        with own.own_plan(problem.desc) as plan:
            for index, engine in enumerate(own.library.engines(plan)):
                own.library.select(plan, index)
                check_plan(own, plan, problem, f"{label}{engine.name.decode()}: ")


def check_case(target, case):
    for shape in case.series():
        problem = pose(target, shape)
        label = f"{shape.batch} x {shape.q_len} x {shape.kv_len}: " if case.dynamic_shapes else ""
        if target.device == "cpu":
            check_engines(target, problem, label)
        else:
            with target.cached_plan(problem.desc) as plan:
                check_plan(target, plan, problem, label)
        if case.invariant and can_be_chunked(case):
            for context in (target.context, *target.narrower):
                check_invariance(replace(target, context=context), problem)


def check_split_qkv(target):
    generator = torch.Generator().manual_seed(1)
    batch, tokens, q_heads, kv_heads = 2, 37, 6, 2
    for type, layout, dim, q_scale, biased in [
        ("f32", "bhsd", 21, 0, True),
        ("f16", "bshd", 64, 0.3, True),
        ("bf16", "bhsd", 64, 0, True),
        ("bf16", "bshd", 300, 1, False),
    ]:
        shape = (batch, tokens, q_heads + 2 * kv_heads, dim)
        qkv, bias = (rounded(torch.randn(size, generator=generator), type) for size in (shape, shape[2:]))
        q, k, v = (qkv + bias * biased).split([q_heads, kv_heads, kv_heads], 2)
        want = {"q": q * (q_scale or dim**-0.5), "k": k, "v": v}
        want = {name: x.transpose(1, 2) if layout == "bhsd" else x for name, x in want.items()}
        contents = want | {"qkv": qkv} | ({"bias": bias} if biased else {})
        placed = {name: Placed.alone(target.device, DTYPES[type], x.shape) for name, x in contents.items()}
        for name, tensor in placed.items():
            tensor.allow_writes() if name in want else tensor.write(contents[name])
            tensor.buffer.reset()
        split = sdpa.QkvSplit(sdpa.TYPES[type], sdpa.LAYOUTS[layout], batch, tokens, q_heads, kv_heads, dim, q_scale)
        for name, tensor in placed.items():
            setattr(split, name, tensor.pointer)
        target.library.split_qkv(target.context, split, None)
        target.library.synchronize(target.context, None)
        for name, right in want.items():
            assert not len(placed[name].buffer.fetch()), f"stray bytes written around {name}"
            complaint = difference(placed[name].read(), right, ROUNDING[type] / 2)
            assert not complaint, f"{type} {layout} {name}: {complaint}"
