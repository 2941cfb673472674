"""Every reply is the right one, however many requests there are and however others end."""

import asyncio
import dataclasses
import random
from contextlib import ExitStack

import pytest

from bench.process import allow_many_sockets
from bench.soak.cases import Case, Choice, WrongReply, check, judge_variety, make_cases
from bench.soak.clients import absorb
from bench.soak.run import Soak
from support.tiny_model import write_tiny_model
from support.wire import ENDLESS, GENERATE, LONG_CONTEXT, Http1, Http2, grpc_frame, wait_for_requests

FLAGS = ["--load-format=dummy", "--device=cpu", "--dtype=float32", "--threads=1", "--block-size=16"]
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": LONG_CONTEXT}
    return write_tiny_model(tmp_path_factory.mktemp("model"), **sizes)


@pytest.mark.parametrize(
    "change",
    [
        {"token_ids": [1, 7]},
        {"token_ids": [1, 3]},
        {"token_ids": [1]},
        {"token_ids": [1, 2, 2]},
        {"logprobs": [-1, float("nan")]},
        {"text": "a"},
        {"finish_reason": ""},
    ],
    ids=str,
)
def test_the_judge_notices(change):
    right = Choice([1, 2], [-1, -1], "ab", "length")
    case = Case({}, right, [{1: -1}, {2: -1, 3: -1.01}])
    assert check(case, right, True, TOLERANCE)
    with pytest.raises(WrongReply):
        check(case, dataclasses.replace(right, **change), True, TOLERANCE)


@pytest.mark.parametrize("count", [1000, pytest.param(20_000, marks=pytest.mark.full)])
def test_mixed_requests_with_cancels_and_deadlines(serve, model, count):
    soak = Soak(serve(model, *FLAGS, "--kv-cache-tokens=512"), 0, TOLERANCE)
    asyncio.run(soak.run(count, 600, 32))
    assert not soak.faults and judge_variety(soak.cases)[1]
    assert soak.outcomes.total() == count and soak.outcomes["completed"] > count / 2 and soak.outcomes["cancelled"]


@pytest.mark.full
def test_ten_thousand_open_streams_each_get_their_own_reply(serve, model, pb):
    allow_many_sockets()
    daemon, rng = serve(model, *FLAGS, "--max-num-seqs=128"), random.Random(0)
    cases = [case for case in make_cases(daemon, rng, 400) if "prompt" in case.fields]
    # It takes every slot, and outranks the others, until all are open.
    blocker = daemon.inference.Generate(pb.GenerateRequest(prompt="a", n=128, priority=-1, **ENDLESS))
    wait_for_requests(daemon, 128)
    with Http2(daemon) as shared, ExitStack() as clients:
        calls = [
            (c, shared.call(GENERATE, grpc_frame(pb.GenerateRequest(**c.fields)))) for c in rng.choices(cases, k=5000)
        ]
        posts = [(case, clients.enter_context(Http1(daemon))) for case in rng.choices(cases, k=5000)]
        for case, client in posts:
            client.post("/v1/completions", case.fields | {"stream": True, "return_token_ids": True})
        wait_for_requests(daemon, 128, 10_000)
        blocker.cancel()
        for case, stream in calls:
            parts = [pb.GenerateResponse.FromString(message) for message in shared.wait(stream).messages()]
            ids = [token for part in parts for token in part.token_ids]
            check(case, Choice(ids, [], "".join(part.text for part in parts), parts[-1].finish_reason), True, TOLERANCE)
        for case, client in posts:
            choice = Choice()
            for event in bytes(client.read().body).removesuffix(b"\n\ndata: [DONE]\n\n").split(b"\n\n"):
                absorb(event.removeprefix(b"data: "), [choice])
            check(case, choice, True, TOLERANCE)
    wait_for_requests(daemon, 0)
