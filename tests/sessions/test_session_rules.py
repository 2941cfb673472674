"""Refusals, owners, limits, flow control, and life beside generation."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from support.attention_service import Service, Stream, refusal
from support.daemon import wait_until
from support.wire import Http2, grpc_frame, wait_for_requests

ATTEND = "/paged.v1.Attention/Attend"


def planted(name, value):
    def change(arrays):
        arrays[name][-1, -1, -1] = value

    return change


def reshaped(**shapes):
    return lambda arrays: arrays.update({name: np.zeros(shape) for name, shape in shapes.items()})


BAD_ARRAYS = [
    (planted("k", np.nan), "k holds a value that is not finite"),
    (planted("v", -np.inf), "v holds a value that is not finite"),
    (planted("q", np.nan), "q holds a value that is not finite"),
    (reshaped(q=(20, 2, 64)), "q has the shape [20, 2, 64], and this model needs [tokens, 6, 64]"),
    (reshaped(k=(20, 2, 32)), "k has the shape"),
    (reshaped(v=(20, 128)), "v has 2 axes"),
    (reshaped(v=(19, 2, 64)), "k has 20 tokens, but v has 19"),
    (reshaped(q=(21, 6, 64)), "q has 21 tokens, but k has only 20"),
    (reshaped(q=(0, 6, 64), k=(0, 2, 64), v=(0, 2, 64)), "no tokens"),
    (reshaped(q=(99, 6, 64), k=(0, 2, 64), v=(0, 2, 64)), "q has 99 tokens, but layer 0 has only 10"),
    (lambda arrays: arrays.pop("k"), "k is missing"),
]


def test_a_bad_request_leaves_the_session_as_it_was(service):
    session, tensor = service.open(), service.pb.Tensor
    session.run(10)
    pages = service.metric("pages")
    for change, cause in BAD_ARRAYS:
        change(arrays := session.draw(20))
        for dtype in ("F32", "F16", "BF16"):
            refusal("INVALID_ARGUMENT", cause, service.attend, [session.request(arrays, dtype)])
    for fields, cause in [
        ({"layer": 3}, "there is no layer 3"),
        ({"k": tensor(dtype=1, shape=[1, 2, 64], data=bytes(511))}, "511 bytes of data, and its shape and dtype need"),
        ({"k": tensor(dtype=1, shape=[2**31, 2**31, 4])}, "0 bytes of data"),
        ({"q": tensor(dtype=1, shape=[2**31, 2**31, 0])}, "heads of no size"),
        ({"k": tensor(dtype=1, shape=[1] * 99, data=bytes(4))}, "not valid protobuf"),
        ({"v": service.tensor(np.zeros((1, 2, 64)), "I32")}, "must be DTYPE_F32, DTYPE_F16 or DTYPE_BF16"),
        ({"v": tensor(dtype=99, shape=[1, 2, 64])}, "the dtype of v"),
    ]:
        refusal("INVALID_ARGUMENT", cause, service.attend, [session.request(session.draw(1), **fields)])
    refusal("INVALID_ARGUMENT", "the session has 10", session.truncate, 11)
    assert (session.lengths(), service.metric("pages")) == ([10, 0, 0], pages)
    session.run(3)


def test_a_value_must_be_finite_in_the_pool_s_type(start):
    service = Service(start("--dtype", "float16"))
    session = service.open()
    arrays = session.draw(2)
    planted("v", 65520)(arrays)
    refusal("INVALID_ARGUMENT", "not finite in this server's float16", service.attend, [session.request(arrays)])
    planted("v", 65519)(arrays)
    assert service.attend([session.request(arrays)])[0].length == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scale": float("inf")}, "scale must be finite"),
        ({"scale": float("nan")}, "scale must be above 0"),
        ({"scale": 0}, "scale must be above 0"),
        ({"left_bound": 2**31}, "left_bound must be at most"),
        ({"rolling": True}, "rolling needs a left_bound"),
        ({"bidirectional": True, "left_bound": 4}, "bidirectional"),
    ],
)
def test_options_that_cannot_be_honoured(service, options, cause):
    refusal("INVALID_ARGUMENT", cause, service.open, **options)


@pytest.mark.parametrize(("n_keys", "n_queries"), [(1, 2), (0, 99)], ids=["at once", "in its turn"])
def test_a_failure_ends_the_stream_after_the_earlier_answers(service, n_keys, n_queries):
    first, second = service.open(), service.open()
    good = [first.step(40), second.step(1)]
    later = [first.request(first.draw(n_keys, n_queries)), second.request(second.draw(1))]
    call = service.stub.Attend(iter([step.request for step in good] + later), **service.how)
    for step in good:
        step.check(next(call))
    refusal("INVALID_ARGUMENT", "q has", next, call)
    assert (first.lengths()[0], second.lengths()[0]) == (40, 1)


def test_a_full_pool_refuses_and_recovers(start):
    service = Service(start("--kv-cache-tokens", 128))
    session, other = service.open(), service.open()
    session.run(100)
    refusal("RESOURCE_EXHAUSTED", "the KV pool is full", service.attend, [other.request(other.draw(17))])
    refusal("RESOURCE_EXHAUSTED", "full", service.attend, [session.request(session.draw(29))])
    other.run(16)
    child = session.fork()
    refusal("RESOURCE_EXHAUSTED", "needs 1 more", service.attend, [child.request(child.draw(1))])
    assert service.daemon.metrics()["vllm:kv_cache_usage_perc"] == 1
    other.close()
    service.run([child.step(1), session.step(12)])
    child.close()
    session.close()
    assert service.daemon.metrics()["vllm:kv_cache_usage_perc"] == 0
    assert service.metric("refused_calls_total") == 3


def test_sessions_belong_to_their_key_and_are_bounded(start):
    daemon = start("--api-key", "a", "b", "--max-attention-sessions", 2, "--max-model-len", 32)
    owner, stranger = Service(daemon, "a"), Service(daemon, "b")
    refusal("UNAUTHENTICATED", "", Service, daemon)
    session = owner.open()
    session.run(5)
    session.service = stranger
    for call in (session.fork, session.close, session.lengths, lambda: session.truncate(0)):
        refusal("NOT_FOUND", "no such session", call)
    refusal("NOT_FOUND", "no such session", stranger.attend, [session.request(session.draw(1))])
    session.service = owner
    refusal("RESOURCE_EXHAUSTED", "it can have 32 tokens", owner.attend, [session.request(session.draw(28))])
    child = session.fork()
    assert len(bytes.fromhex(child.id)) == 16 and child.id != session.id
    refusal("RESOURCE_EXHAUSTED", "limit of 2 sessions", stranger.open)
    refusal("RESOURCE_EXHAUSTED", "limit of 2 sessions", session.fork)
    session.close()
    refusal("NOT_FOUND", "no such session", session.close)
    stranger.open()
    child.run(1)


def test_an_idle_session_expires(start):
    service = Service(start("--attention-idle-timeout", 1))
    idle, busy = service.open(), service.open()
    idle.run(20)
    wait_until(lambda: busy.lengths() and service.metric("sessions") == 1, "the idle session to expire")
    assert (service.metric("expired_sessions_total"), service.metric("pages")) == (1, 0)
    refusal("NOT_FOUND", "expired", idle.lengths)


def test_attention_only_refuses_to_generate(service):
    refusal("INVALID_ARGUMENT", "--attention-only", service.daemon.generate, prompt_token_ids=[1])
    for path, body in [
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
    ]:
        reply = service.daemon.post(path, body)
        assert (reply.status, "--attention-only" in reply.json()["error"]["message"]) == (400, True)


def test_attention_only_does_not_start_where_no_session_could_run(paged, geometry_model):
    result = paged(
        "serve", geometry_model, "--port", 0, "--attention-only", "--device=cpu", "--attention-backend=cudnn"
    )
    assert (result.returncode, "cannot run the session" in result.stderr) == (1, True)


def test_the_service_can_be_turned_off(serve, tiny_model):
    daemon = serve(tiny_model, "--load-format", "dummy", "--attention-pool-share", 0, "--kv-cache-tokens", 256)
    refusal("INVALID_ARGUMENT", "without the Attention service", Service, daemon)


def test_sessions_and_generation_share_the_pool(serve, tiny_model, pytestconfig):
    exact = ["--deterministic"] if pytestconfig.getoption("--device") == "cpu" else []
    daemon = serve(tiny_model, "--load-format", "dummy", "--block-size", 16, "--kv-cache-tokens", 512, *exact)
    service = Service(daemon)

    def generate(n_prompt, max_tokens, first=1):
        prompt = [first] + [2] * (n_prompt - 1)
        ids = daemon.generate(prompt_token_ids=prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True).token_ids
        return ids if exact else [0] * len(ids)

    alone = [generate(100, 120, first) for first in range(4)]  # and the pool is now full of cached pages
    session = service.open()
    with ThreadPoolExecutor(4) as pool:
        beside = pool.map(lambda first: generate(100, 120, first), range(4))
        for _ in range(3):
            session.truncate(0)
            service.run([session.step(32, layer) for _ in range(8) for layer in range(2)])
        assert list(beside) == alone
    refusal("RESOURCE_EXHAUSTED", "hold 16 of the 16", service.attend, [session.request(session.draw(1))])

    # What cannot fit beside the sessions fails, whether at its start or later, and holds up nobody.
    refusal("RESOURCE_EXHAUSTED", "attention sessions hold", generate, 300, 1)
    refusal("RESOURCE_EXHAUSTED", "attention sessions hold", generate, 250, 50)
    assert generate(100, 120, 0) == alone[0]
    session.run(0, n_queries=256)
    session.close()
    assert len(generate(300, 200)) == 200
    wait_for_requests(daemon, 0)


def test_a_client_that_does_not_read_is_held_back_and_loses_nothing(start):
    service = Service(start("--max-bytes-in-flight", 32 << 20))
    session = service.open(left_bound=1)
    session.run(64)
    request, n_requests, n_sent = session.request(session.draw(0, 64)), 600, 0  # 56 MiB each way

    def requests():
        nonlocal n_sent
        while n_sent < n_requests:
            n_sent += 1
            yield request

    def has_stalled():
        before = n_sent
        time.sleep(0.3)
        return 0 < before == n_sent

    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(service.daemon.address, options) as channel:
        call = service.pb.stub(channel, "paged.v1.Attention").Attend(requests(), timeout=120)
        wait_until(has_stalled, "flow control")
        assert n_sent < n_requests / 2
        service.open().run(3)
        assert sum(len(response.o.data) == len(request.q.data) for response in call) == n_requests


def test_a_stream_that_breaks_off_leaves_whole_requests(service):
    session = service.open()
    steps = [session.step(20) for _ in range(50)]
    with Http2(service.daemon) as connection:
        connection.cancel(connection.call(ATTEND, b"".join(grpc_frame(step.request) for step in steps), end=False))
        connection.ping()
        length = session.lengths()[0]
        assert length % 20 == 0
        session.truncate(length)
        step = session.step(2)
        reply = connection.wait(connection.call(ATTEND, grpc_frame(step.request) + b"\0\0\0\0\x09cut"))
    assert (reply.headers["grpc-status"], reply.headers["grpc-message"]) == ("3", "the request ends inside a message")
    step.check(service.pb.AttendResponse.FromString(*reply.messages()))
    session.close()


def test_deadlines_and_the_limit_on_messages(start):
    service = Service(start("--max-body-bytes", 20000))
    session = service.open()
    refusal("RESOURCE_EXHAUSTED", "the limit is 20000", service.attend, [session.request(session.draw(9))])
    with Http2(service.daemon) as connection:
        reply = connection.wait(connection.call(ATTEND, b"", [("grpc-timeout", "20m")], end=False))
    assert reply.headers["grpc-status"] == "4"
    service.run([session.step(7) for _ in range(5)])


def test_a_drain_does_not_wait_for_idle_streams_or_sessions(start):
    daemon = start("--shutdown-timeout", 600)
    service = Service(daemon)
    with Stream(service) as stream:
        stream.run(service.open().step(5))
        daemon.process.send_signal(signal.SIGTERM)
        refusal("UNAVAILABLE", "shutting down", next, stream.call)
    assert daemon.process.wait(60) == 0
