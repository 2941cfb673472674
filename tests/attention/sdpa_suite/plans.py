"""A plan's life, step by step. Whatever plan comes out of a step has to compute rightly."""

import ctypes
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import torch

from support import sdpa

from .cases import Case
from .problem import describe
from .results import assert_same_bits, check_plan, judge, pose

FORWARD = Case(causal=True, stats=True)
BACKWARD = replace(FORWARD, backward=True)


@contextmanager
def fails(status, *words):
    try:
        yield
    except sdpa.Error as error:
        assert error.status == status and error.reason, f"{error}, where {status.name} was due"
        assert all(word in error.reason for word in words), f"{error} does not mention {words}"
    else:
        raise AssertionError(f"success, where {status.name} was due")


@contextmanager
def fresh(target, **config):
    with target.library.open(target.device, **config) as context:
        yield replace(target, context=context)


def finish(target, problem):
    target.library.synchronize(target.context, None)
    judge(problem, problem.results())


def three_calls(target):
    for case in (FORWARD, BACKWARD):
        problem = pose(target, case)
        with fresh(target) as own:
            own.library.run(own.context, problem.desc, problem.args, None)
            finish(own, problem)


def keys(target):
    library, plain = target.library, describe(FORWARD)
    complete = sdpa.Desc()
    library.validate(plain, complete)
    assert (complete.kv_heads, complete.v_dim, complete.scale, complete.q_strides.head) == (4, 64, 0.125, 128 * 64)
    with fresh(target) as other:
        assert library.key(other.context, complete, target.backend) == library.key(
            target.context, plain, target.backend
        )
    changes = [{}, {"batch": 3}, {"kv_len": 129}, {"type": "f16"}, {"layout": "bshd"}, {"scale": 0.5}, {"philox": 0.1}]
    changes += [{"causal": False}, {"left_bound": 4}, {"right_bound": 4}, {"backward": True}, {"stats": False}]
    found = {library.key(target.context, describe(replace(FORWARD, **change)), target.backend) for change in changes}
    assert len(found) == len(changes), "different descriptions share a key"


def refusals(target):
    library = target.library
    for change in [{"batch": -1}, {"kv_heads": 3}, {"left_bound": -1}, {"right_bound": -1}, {"philox": 1.0}]:
        with fails(sdpa.Status.INVALID):
            library.supports(target.context, describe(replace(FORWARD, **change)), target.backend)
    library.supports(target.context, describe(FORWARD), sdpa.Backend.AUTO)
    impossible = FORWARD if target.device == "cpu" else replace(FORWARD, qk_dim=21)
    with fails(sdpa.Status.UNSUPPORTED):
        library.supports(target.context, describe(impossible), sdpa.Backend.CUDNN)
    problem = pose(target, FORWARD)
    problem.args.stats = None
    with target.cached_plan(problem.desc) as plan, fails(sdpa.Status.INVALID, "stats"):
        target.execute(plan, problem)


def engines(target):
    library, problem = target.library, pose(target, FORWARD)
    for heuristics in (sdpa.HEURISTIC_FAST, sdpa.HEURISTIC_ACCURATE, sdpa.HEURISTIC_FAST | sdpa.HEURISTIC_FALLBACK):
        with target.own_plan(problem.desc, heuristics) as plan:
            listed = library.engines(plan)
            assert listed and not any(e.built or e.selected for e in listed)
            assert len({e.name for e in listed}) == len(listed), f"names repeat: {[e.name for e in listed]}"
    with target.own_plan(problem.desc) as plan:
        with fails(sdpa.Status.INVALID):
            target.execute(plan, problem)
        library.build(plan, sdpa.FIRST_THAT_BUILDS)
        assert sum(e.built for e in library.engines(plan)) == 1
        library.build(plan, sdpa.ALL_THAT_BUILD)
        for index, engine in enumerate(library.engines(plan)):
            if engine.built:
                library.select(plan, index)
                assert [i for i, e in enumerate(library.engines(plan)) if e.selected] == [index]
                assert library.workspace_bytes(plan) == engine.workspace_bytes
                check_plan(target, plan, problem, f"{engine.name.decode()}: ")
        with fails(sdpa.Status.INVALID):
            library.select(plan, len(library.engines(plan)))


def filters(target):
    library, desc = target.library, describe(BACKWARD)
    with target.own_plan(desc) as plan:
        listed = library.engines(plan)
    last, least = listed[-1], min(e.workspace_bytes for e in listed)
    for options, passes in [
        ({"name_has": last.name}, lambda e: last.name in e.name),
        ({"name_lacks": last.name}, lambda e: last.name not in e.name),
        ({"name_has": b"no such engine"}, lambda e: False),
        ({"limit_workspace": True, "max_workspace_bytes": least}, lambda e: e.workspace_bytes <= least),
        ({"limit_workspace": True}, lambda e: e.workspace_bytes == 0),
        ({"required_notes": listed[0].notes}, lambda e: e.notes & listed[0].notes == listed[0].notes),
        ({"banned_notes": listed[0].notes}, lambda e: not e.notes & listed[0].notes),
    ]:
        with target.own_plan(desc) as plan:
            if left := [e.name for e in listed if passes(e)]:
                library.filter_engines(plan, sdpa.Filter(**options))
            else:
                with fails(sdpa.Status.UNSUPPORTED):
                    library.filter_engines(plan, sdpa.Filter(**options))
            assert [e.name for e in library.engines(plan)] == (left or [e.name for e in listed]), options


def autotuning(target):
    library, problem = target.library, pose(target, FORWARD)
    with target.own_plan(problem.desc) as plan:
        library.autotune(plan, problem.args, None)
        timed = [e for e in library.engines(plan) if e.built]
        assert all(e.time_us > 0 for e in timed)
        assert [e.time_us for e in timed if e.selected] == [min(e.time_us for e in timed)]
        check_plan(target, plan, problem)


def graphs(target):
    library = target.library
    for case in (replace(FORWARD, padded=True), BACKWARD):
        first, second = pose(target, case), pose(target, replace(case, seed=1))
        with target.cached_plan(first.desc) as plan:
            rooms = target.workspace(plan), target.workspace(plan)
            with library.graph(plan, first.args, rooms[0].pointer) as graph:
                library.synchronize(target.context, None)
                assert all(x.isnan().any() for x in first.results().values()), "capturing ran the plan"
                library.launch(graph, None)
                finish(target, first)
                first.reset()
                library.rebind(graph, second.args, rooms[1].pointer)
                library.launch(graph, None)
                finish(target, second)
                assert all(x.isnan().any() for x in first.results().values()), "the old pointers were written"


def streams(target):
    """On a GPU, PyTorch captures the caller's stream, which any allocation or wait would break."""
    problem = pose(target, BACKWARD)
    with target.cached_plan(problem.desc) as plan:
        check_plan(target, plan, problem)
        if target.device == "cpu":
            return
        room, graph = target.workspace(plan), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            target.library.execute(plan, problem.args, room.pointer, torch.cuda.current_stream().cuda_stream)
        problem.reset()
        graph.replay()
        finish(target, problem)


def saved_plans(target):
    library, rebuilt, rng = target.library, ctypes.c_bool(True), random.Random(0)
    for case in (FORWARD, replace(BACKWARD, deterministic=True)):
        problem = pose(target, case)
        with target.own_plan(problem.desc) as plan:
            library.build(plan, len(library.engines(plan)) - 1 if target.device == "cpu" else sdpa.FIRST_THAT_BUILDS)
            saved, want = library.saved(plan), target.execute(plan, problem)
        with fresh(target) as other, library.loaded_plan(other.context, saved, rebuilt) as plan:
            assert not rebuilt.value
            assert_same_bits(other.execute(plan, problem), want, "after loading")
    damaged = [b"", saved[:7], saved[:-1], saved + b"\0"]
    for at in [0, len(saved) - 1, *rng.sample(range(len(saved)), 30)]:
        damaged.append(saved[:at] + bytes([saved[at] ^ 0x10]) + saved[at + 1 :])
    for data in damaged:
        with fails(sdpa.Status.INVALID), library.loaded_plan(target.context, data):
            pass


def foreign_plans(target):
    """The stranger is a CPU that is held to its portable code."""
    library, rebuilt, problem = target.library, ctypes.c_bool(False), pose(target, FORWARD)
    with (
        library.open_cpu_up_to("portable") as other,
        library.cached_plan(other, problem.desc, sdpa.Backend.AUTO) as plan,
    ):
        saved, identity = library.saved(plan), library.context_identity(other)
    with library.loaded_plan(target.context, saved, rebuilt) as plan:
        assert rebuilt.value == (identity != library.context_identity(target.context))
        check_plan(target, plan, problem)


def cache(target):
    library, problem = target.library, pose(target, FORWARD)
    with tempfile.TemporaryDirectory() as folder:
        with fresh(target, cache_capacity=2, plan_dir=folder.encode()) as own, own.cached_plan(problem.desc) as held:
            with own.cached_plan(problem.desc) as again:
                assert again.value == held.value
            with fails(sdpa.Status.INVALID):
                library.filter_engines(held, sdpa.Filter())
            for batch in (3, 4, 5):
                with own.cached_plan(describe(replace(FORWARD, batch=batch))):
                    pass
            stats = library.get_cache_stats(own.context)
            assert (stats.hits, stats.misses, stats.loads) == (1, 4, 0) and stats.n_plans <= 2
            check_plan(own, held, problem)
        with fresh(target, plan_dir=folder.encode()) as own, own.cached_plan(problem.desc) as plan:
            assert library.get_cache_stats(own.context).loads == (target.backend == sdpa.Backend.CUDNN)
            check_plan(own, plan, problem)


def background_builds(target):
    problem, plan, deadline = pose(target, FORWARD), ctypes.c_void_p(), time.monotonic() + 60
    with fresh(target) as own:
        while not plan:
            try:
                own.library.request_plan(own.context, problem.desc, own.backend, ctypes.byref(plan))
            except sdpa.Error as error:
                if error.status != sdpa.Status.PENDING or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        check_plan(own, plan, problem)
        own.library.release(plan)
        assert own.library.get_cache_stats(own.context).misses == 1


def threads(target):
    problems = [pose(target, replace(FORWARD, batch=1 + i % 2, seed=i)) for i in range(6)]
    with fresh(target) as own:

        def work(problem):
            for _ in range(20):
                own.library.run(own.context, problem.desc, problem.args, None)
            finish(own, problem)

        with ThreadPoolExecutor(len(problems)) as pool:
            list(pool.map(work, problems))
        stats = own.library.get_cache_stats(own.context)
        assert (stats.misses, stats.n_plans) == (2, 2), "a plan was built twice"


STEPS = {
    "Three calls": three_calls,
    "Keys": keys,
    "Refusals": refusals,
    "Listing, building and choosing engines": engines,
    "Filters": filters,
    "Autotuning": autotuning,
    "Capturing and rebinding": graphs,
    "The caller's stream": streams,
    "Saving and loading": saved_plans,
    "Rebuilding a foreign plan": foreign_plans,
    "The cache": cache,
    "Building in the background": background_builds,
    "Threads": threads,
}
