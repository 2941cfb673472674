"""Clients that leave, stall, dawdle or flood hurt only themselves."""

import contextlib
import json
import random
import select
import time

import grpc
import pytest
from hyperframe import frame as frames

from support.daemon import wait_until
from support.tiny_model import write_tiny_model
from support.wire import ENDLESS, GENERATE, LONG_CONTEXT, PREFACE, Http1, Http2, grpc_frame, wait_for_requests

REQUEST = {"prompt": "a", **ENDLESS}
WORDY = {"prompt": "a", "logprobs": 20, "ignore_eos": True}  # fills buffers in few tokens
POST = b"POST /tokenize HTTP/1.1\r\nHost: test\r\n"
CANCEL = 8


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp("long") / "model", max_position_embeddings=LONG_CONTEXT)
    return [model, "--load-format", "dummy", "--threads", 1, "--max-num-seqs", 2, "--kv-cache-tokens", 2 * LONG_CONTEXT]


@pytest.fixture(scope="module")
def daemon(module_serve, flags):
    return module_serve(*flags, "--max-queued-requests", 20_000)


@pytest.fixture(scope="module")
def impatient(module_serve, flags):
    return module_serve(*flags, "--header-timeout", 0.4, "--stall-timeout", 0.4, "--idle-timeout", 1.5)


@pytest.fixture(scope="module")
def cramped(module_serve, flags):
    limits = {"header-bytes": 2048, "body-bytes": 100_000, "bytes-in-flight": 150_000, "streams": 10}
    return module_serve(*flags, *(f"--max-{name}={value}" for name, value in limits.items()), "--max-queued-requests=1")


def assert_serves(daemon):
    assert len(daemon.generate(prompt="b", max_tokens=20, ignore_eos=True).token_ids) == 20


def wait_until_paused(daemon):
    """Waits for a time in which the engine made only the tokens that we asked for."""

    def paused():
        before = daemon.metrics()["vllm:generation_tokens_total"]
        assert_serves(daemon)
        return daemon.metrics()["vllm:generation_tokens_total"] == before + 20

    wait_until(paused, "the stalled stream to pause")


# Leaving. Of three requests, two run and one waits.


@pytest.mark.parametrize("stream", [False, True])
def test_http1_clients_that_leave_free_their_pages(daemon, stream):
    with contextlib.ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(Http1(daemon)).post("/v1/completions", REQUEST | {"stream": stream})
        wait_for_requests(daemon, 2, 1)
    wait_for_requests(daemon, 0)


def test_http2_streams_are_cancelled_singly_or_with_their_connection(daemon, pb):
    with Http2(daemon) as client:
        running = client.request("POST", "/v1/completions", body=json.dumps(REQUEST).encode())
        client.call(GENERATE, grpc_frame(pb.GenerateRequest(**REQUEST)))
        wait_for_requests(daemon, 2)
        queued = client.call(GENERATE, grpc_frame(pb.GenerateRequest(**REQUEST)))
        wait_for_requests(daemon, 2, 1)
        client.cancel(queued)
        wait_for_requests(daemon, 2)
        client.cancel(running)
        wait_for_requests(daemon, 1)
    wait_for_requests(daemon, 0)


def test_the_server_keeps_a_deadline_that_the_client_forgets(daemon, pb):
    with Http2(daemon) as client:
        start = time.monotonic()
        request = grpc_frame(pb.GenerateRequest(**REQUEST))
        streams = [client.call(GENERATE, request, [("grpc-timeout", timeout)]) for timeout in ("300m", "300m", "50m")]
        assert [client.wait(stream).headers["grpc-status"] for stream in streams] == ["4"] * 3
        assert time.monotonic() - start >= 0.3
        wait_for_requests(daemon, 0)


def test_grpcio_may_cancel_thousands_of_calls_on_one_channel(daemon, pb):
    survivor = daemon.inference.Generate(pb.GenerateRequest(**REQUEST))
    calls = [daemon.inference.Generate(pb.GenerateRequest(**REQUEST)) for _ in range(1500)]
    wait_for_requests(daemon, 2, 1499)
    for call in calls:
        call.cancel()
    wait_for_requests(daemon, 1)
    assert next(survivor).token_ids
    survivor.cancel()
    with pytest.raises(grpc.RpcError) as expiry:
        list(daemon.inference.Generate(pb.GenerateRequest(**REQUEST), timeout=0.1))
    assert expiry.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_for_requests(daemon, 0)


def test_ten_thousand_streams_open_and_cancel_at_once(daemon, pb):
    request, headers = grpc_frame(pb.GenerateRequest(**REQUEST)), [("content-type", "application/grpc")]
    with Http2(daemon, window=0) as client:
        client.send(b"".join(client.encode_request("POST", GENERATE, headers, request, True) for _ in range(10_000)))

        def all_in():
            metrics = daemon.metrics()
            return metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"] == 10_000

        wait_until(all_in, "every stream to reach the engine")
        client.cancel(*range(1, client.last_id + 1, 2))
        assert client.wait(client.request("GET", "/health")).status == 200 and not client.goaways
        wait_for_requests(daemon, 0)


def test_a_client_may_leave_while_a_worker_reads_its_request(daemon, pb):
    request = grpc_frame(pb.GenerateRequest(prompt_token_ids=[1] * 100_000))
    with Http2(daemon) as client:
        for _ in range(20):
            opening = client.encode_request("POST", GENERATE, [("content-type", "application/grpc")], request, True)
            client.send(opening + frames.RstStreamFrame(client.last_id, CANCEL).serialize())
        client.ping()
        wait_for_requests(daemon, 0)


# Stalling.


def test_a_stalled_stream_pauses_beside_others_and_loses_nothing(daemon, pb):
    with Http2(daemon, window=1000) as client:
        stalled = client.call(GENERATE, grpc_frame(pb.GenerateRequest(**WORDY, max_tokens=1500)))
        client.until(lambda: len(client.replies[stalled].body) == 1000)
        wait_until_paused(daemon)
        assert daemon.metrics()["vllm:kv_cache_usage_perc"] > 0
        neighbour = client.call(GENERATE, grpc_frame(pb.GenerateRequest(prompt="b", max_tokens=5)))
        assert client.wait(neighbour).headers["grpc-status"] == "0"
        client.grant(stalled, 1 << 30)
        responses = [pb.GenerateResponse.FromString(message) for message in client.wait(stalled).messages()]
        assert len(responses) == responses[-1].usage.completion_tokens == 1500


def test_a_stalled_socket_pauses_and_loses_nothing(daemon):
    with Http1(daemon, receive_buffer=16384) as client:
        client.post("/v1/completions", WORDY | {"max_tokens": 1500, "stream": True})
        reply = client.read_head()
        wait_until_paused(daemon)
        assert daemon.metrics()["vllm:kv_cache_usage_perc"] > 0
        assert client.read_chunks(reply).body.count(b"data: {") == 1500


def test_stalled_readers_are_dropped(impatient, pb):
    request = grpc_frame(pb.GenerateRequest(**WORDY | ENDLESS))
    with Http2(impatient, window=10) as client:
        assert client.wait(client.call(GENERATE, request)).reset == CANCEL
        wait_for_requests(impatient, 0)
    with Http1(impatient, receive_buffer=4096) as first, Http2(impatient, receive_buffer=4096) as second:
        first.post("/v1/completions", WORDY | ENDLESS | {"stream": True})
        first.read_head()
        stream = second.call(GENERATE, request)
        second.until(lambda: second.replies[stream].body)
        wait_for_requests(impatient, 0)


# Dawdling.


def test_slow_requests_time_out(impatient):
    with Http1(impatient) as head, Http1(impatient) as body, Http2(impatient) as h2_head, Http2(impatient) as h2_body:
        head.send(POST + b"X: ")
        body.send(POST + b"Content-Length: 100000\r\n\r\n")
        h2_head.send(frames.HeadersFrame(1, b"\x82").serialize())
        stream, call = h2_body.request("POST", "/tokenize", end=False), h2_body.call(GENERATE, b"\0", end=False)

        def trickle():
            head.send(b"a")
            body.send(b" ")
            return len(select.select([head.socket, body.socket], [], [], 0)[0]) == 2

        wait_until(trickle, "answers to clients that never stop sending")
        assert head.read().status == body.read().status == 408
        assert (h2_body.wait(stream).status, h2_body.wait(call).headers["grpc-status"]) == (408, "4")
        h2_head.until(lambda: h2_head.closed)
        assert h2_head.goaways[0].error_code == 11


def test_idle_connections_close_but_waiting_ones_do_not(impatient):
    start = time.monotonic()
    with Http1(impatient) as waiting, Http1(impatient) as silent, Http2(impatient) as idle:
        waiting.post("/v1/completions", REQUEST)
        assert silent.rest() == b"" and time.monotonic() - start > 1
        idle.until(lambda: idle.closed)
        assert idle.goaways[0].error_code == 0
        wait_for_requests(impatient, 1)


# Size.


def test_large_headers_are_refused(cramped):
    with Http1(cramped) as client:
        head = b"GET /health HTTP/1.1\r\nX: %s\r\n\r\n"
        client.send(head % (b"a" * (2048 - 29)) + head % (b"a" * (2048 - 28)))
        assert [client.read().status, client.read().status] == [200, 431]
    with Http2(cramped) as client:
        assert client.wait(client.request("GET", "/health", [("x", "a" * 20_000)])).status == 431
        assert client.wait(client.request("GET", "/health")).status == 200


def test_large_bodies_are_refused(cramped):
    assert cramped.post("/tokenize", b'{"prompt": "a"}'.ljust(100_000)).status == 200
    for size in (100_001, 20_000_000):  # this client reads nothing until it has sent all
        reply = cramped.post("/tokenize", b" " * size)
        assert reply.status == 413 and "100000" in reply.json()["error"]["message"]
    with Http1(cramped) as client:
        client.send(POST + b"Transfer-Encoding: chunked\r\n\r\n" + b"1000\r\n%s\r\n" % (b" " * 4096) * 30)
        assert client.read().status == 413
    with Http2(cramped) as client:
        assert client.wait(client.request("POST", "/tokenize", body=b" " * 120_000, end=False)).status == 413
    with pytest.raises(grpc.RpcError) as refusal:
        cramped.generate(prompt="a" * 100_000)
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_bytes_in_flight_are_bounded_and_given_back(cramped):
    body = b'{"prompt": "a"}'.ljust(90_000)
    for _ in range(3):
        with Http2(cramped) as hog:
            stream = hog.request("POST", "/tokenize", body=body, end=False)
            hog.ping()
            refused = cramped.post("/tokenize", body)
            assert (refused.status, refused.headers["retry-after"]) == (429, "1")
            assert cramped.get("/health").status == 200
            hog.cancel(stream)
            hog.ping()
            assert cramped.post("/tokenize", body).status == 200


@pytest.mark.parametrize(
    "path", ["/grpc.health.v1.Health/Check", "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"]
)
def test_probes_and_resting_streams_get_no_bytes_beyond_the_bound(cramped, path):
    unfinished = grpc_frame(b" " * 60_000)[:-1]
    with Http2(cramped) as client:
        streams = [client.call(path, unfinished, end=False) for _ in range(4)]
        client.ping()
        assert client.wait(client.call("/grpc.health.v1.Health/Check", grpc_frame(b""))).headers["grpc-status"] == "0"
        assert [client.replies[stream].headers.get("grpc-status") for stream in streams] == [None, None, "8", "8"]
        client.cancel(*streams[:2])
        client.ping()


def test_streams_that_end_late_get_no_replies_beyond_twice_the_bound(serve, flags):
    daemon = serve(*flags, "--max-bytes-in-flight", 100_000)
    with Http2(daemon, window=0) as client:
        streams = [client.request("GET", "/metrics", end=False) for _ in range(60)]
        client.send(b"".join(frames.DataFrame(stream, flags=["END_STREAM"]).serialize() for stream in streams))
        replies = [client.replies[stream] for stream in streams]
        client.until(lambda: all(reply.headers for reply in replies))
        assert {reply.status for reply in replies} == {200, 429}
        assert sum(int(reply.headers["content-length"]) for reply in replies) < 200_000
        with Http2(daemon) as probe:
            assert probe.wait(probe.request("GET", "/health")).status == 200


def test_a_full_queue_is_resource_exhausted(cramped, pb):
    calls = [cramped.inference.Generate(pb.GenerateRequest(**REQUEST)) for _ in range(3)]
    wait_for_requests(cramped, 2, 1)
    with pytest.raises(grpc.RpcError) as refusal:
        cramped.generate(prompt="a")
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    for call in calls:
        call.cancel()
    wait_for_requests(cramped, 0)


def test_time_in_the_queue_is_limited_but_time_running_is_not(serve, flags, pb):
    daemon = serve(*flags, "--queue-timeout", 0.5)
    running = [daemon.inference.Generate(pb.GenerateRequest(**REQUEST)) for _ in range(2)]
    wait_for_requests(daemon, 2)
    late = daemon.inference.Generate(pb.GenerateRequest(prompt="a"))
    with Http1(daemon) as plain, Http1(daemon) as streamed:
        plain.post("/v1/completions", {"prompt": ["a", "b"]})
        streamed.post("/v1/completions", {"prompt": "a", "stream": True})
        refusal = plain.read()
        assert refusal.status == 429 and refusal.headers["retry-after"] and b"in the queue" in refusal.body
        assert b'"code":429' in streamed.read().body
    assert late.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    wait_for_requests(daemon, 2)
    for call in running:
        call.cancel()
    wait_for_requests(daemon, 0)
    assert_serves(daemon)


def test_connections_beyond_the_limit_get_only_probes(serve, flags):
    daemon = serve(*flags, "--max-connections", 2)

    def status(client):
        return client.wait(client.request("GET", "/v1/models")).status

    with Http2(daemon) as first, Http2(daemon) as second:
        assert status(first) == status(second) == 200
        assert daemon.get("/v1/models").status == 429
        assert daemon.get("/health").status == daemon.get("/metrics").status == 200
        with Http2(daemon) as third:
            assert status(third) == 429
            third.until(lambda: third.goaways)
    wait_until(lambda: daemon.get("/v1/models").status == 200, "room for a connection")


# Floods.


def rapid_resets(client):
    for _ in range(6000):
        yield client.encode_request("GET", "/health", [], b"", False)
        yield frames.RstStreamFrame(client.last_id, CANCEL).serialize()


def provoked_resets(client):
    for _ in range(2000):
        yield client.encode_request("GET", "/health", [("Upper-Case", "is malformed")], b"", True)


def continuations(client):
    yield frames.HeadersFrame(1, b"\x82").serialize()
    yield frames.ContinuationFrame(1).serialize() * 1000


def pings(client):
    yield frames.PingFrame(0, b"12345678").serialize() * 100_000


def too_many_streams(client):
    for _ in range(11):
        yield client.encode_request("POST", "/tokenize", [], b"", False)


@pytest.mark.parametrize("flood", [rapid_resets, provoked_resets, continuations, pings, too_many_streams])
def test_a_flood_loses_its_connection(cramped, flood):
    with Http2(cramped) as client:
        with contextlib.suppress(ConnectionError):
            client.send(b"".join(flood(client)))
        client.socket.settimeout(20)  # below every timeout of the server's
        client.until(lambda: client.closed)
    assert_serves(cramped)


# Noise.


@pytest.mark.parametrize("rounds", [600, pytest.param(10_000, marks=pytest.mark.full)])
def test_damaged_conversations_harm_nothing(daemon, pb, rounds):
    """Most of its force comes from the sanitizers."""
    body = b'{"prompt": "a", "max_tokens": 9, "stream": true}'
    completion = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\n%s\r\n"
    sized = b"Content-Length: %d\r\n" % len(body)
    chat = pb.GenerateRequest(messages=[{"role": "user", "content": "a"}], stop=["b"], logit_bias={1: 2}, max_tokens=9)
    reflect = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
    with Http2(daemon) as recorder:
        is_grpc = [("content-type", "application/grpc"), ("grpc-timeout", "5m")]
        http2 = PREFACE + frames.SettingsFrame().serialize()
        for path, headers, data in [
            (GENERATE, is_grpc, grpc_frame(chat)),
            ("/v1/completions", [("expect", "100-continue")], body),
            (reflect, is_grpc, grpc_frame(pb.ServerReflectionRequest(file_containing_symbol="paged.v1.Usage")) * 2),
            ("/grpc.health.v1.Health/Watch", is_grpc, grpc_frame(b"")),
        ]:
            http2 += recorder.encode_request("POST", path, headers, data, True)
        http2 += frames.RstStreamFrame(1, CANCEL).serialize()
    upgrade = b"Connection: Upgrade\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    conversations = [
        http2,
        completion % (sized + upgrade) + body + http2,
        b"HEAD /health HTTP/1.1\r\n\r\n" + completion % (sized + b"Expect: 100-continue\r\n") + body,
        completion % b"Transfer-Encoding: chunked\r\n" + b"%x\r\n%s\r\n0\r\nA: b\r\n\r\n" % (len(body), body),
    ]
    rng = random.Random(1)
    for _ in range(rounds):
        data = bytearray(rng.choice(conversations))
        for _ in range(rng.randrange(4)):
            at, source = rng.randrange(len(data)), rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 9])] = rng.choice([rng.randbytes(1), data[source : source + 9]])
        cut = rng.randrange(len(data))
        with Http1(daemon) as client, contextlib.suppress(ConnectionError):
            client.send(data[:cut])
            client.send(data[cut:] if rng.random() < 0.9 else b"")
            select.select([client.socket], [], [], 0.002)
    assert_serves(daemon)
    wait_for_requests(daemon, 0)
