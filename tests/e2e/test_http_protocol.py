"""HTTP/1.1 and HTTP/2 themselves, whatever the route."""

import json
import re
import socket
import subprocess

import h2.connection
import h2.events
import pytest

from support.wire import PREFACE, Http1, Http2

COMPLETION = {"prompt": "a", "max_tokens": 3, "logit_bias": {"66": 100}}
HEALTH = b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n"
POST = b"POST /tokenize HTTP/1.1\r\nHost: test\r\n"


def curl(*arguments, data=None):
    command = ["curl", "-sS", "--noproxy", "*", "--max-time", "60", "-w", "\n%{http_version} %{http_code}"]
    if data is not None:
        command += ["--data-binary", "@-"]
    result = subprocess.run([*command, *arguments], input=data, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    body, _, summary = result.stdout.rpartition("\n")
    return body, summary


@pytest.mark.parametrize(
    ("flag", "version"),
    [("--http1.0", "1.1"), ("--http1.1", "1.1"), ("--http2", "2"), ("--http2-prior-knowledge", "2")],
)
def test_curl_speaks_every_version(tiny_daemon, flag, version):
    url, ok = tiny_daemon.url, f"{version} 200"
    assert curl(flag, f"{url}/health") == ("", ok)
    assert curl(flag, "--head", f"{url}/v1/models")[1] == ok
    body, summary = curl(flag, f"{url}/v1/completions", data=json.dumps(COMPLETION))
    assert (json.loads(body)["choices"][0]["text"], summary) == ("BBB", ok)
    body, summary = curl(flag, f"{url}/v1/completions", data=json.dumps(COMPLETION | {"stream": True}))
    assert body.endswith("data: [DONE]\n\n") and summary == ok
    body, summary = curl(flag, f"{url}/tokenize", data=json.dumps({"prompt": "a" * 50_000, "padding": " " * 1_500_000}))
    assert (len(json.loads(body)["tokens"]), summary) == (50_000, ok)


def test_the_h2_library_finds_nothing_wrong(tiny_daemon):
    client = h2.connection.H2Connection()
    client.initiate_connection()
    request = [(":method", "POST"), (":scheme", "http"), (":authority", "test"), (":path", "/v1/completions")]
    bodies = {1: b"", 3: b""}
    for stream in bodies:
        client.send_headers(stream, request)
        fields = {"max_tokens": 1000, "logprobs": 5, "stream": stream == 1}  # each passes the first window
        client.send_data(stream, json.dumps(COMPLETION | fields).encode(), end_stream=True)
    with socket.create_connection((tiny_daemon.host, tiny_daemon.port), timeout=60) as link:
        while client.open_outbound_streams:
            link.sendall(client.data_to_send())
            data = link.recv(65536)
            assert data
            for event in client.receive_data(data):
                if isinstance(event, h2.events.DataReceived):
                    bodies[event.stream_id] += event.data
                    client.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
    events = [json.loads(line[6:]) for line in bodies[1].split(b"\n\n")[:-2]]
    assert "".join(event["choices"][0]["text"] for event in events) == "B" * 1000
    assert json.loads(bodies[3])["choices"][0]["text"] == "B" * 1000


def test_pipelined_requests_are_answered_in_order(tiny_daemon):
    with Http1(tiny_daemon) as client:
        client.post("/v1/completions", COMPLETION | {"max_tokens": 50, "stream": True})
        client.send(b"HEAD /v1/models HTTP/1.1\r\nHost: test\r\n\r\n\r\n" + HEALTH * 300)
        client.post("/nowhere", {})
        client.post("/v1/completions", COMPLETION, "Connection: close")
        client.send(HEALTH)
        assert client.read().body.endswith(b"[DONE]\n\n")
        assert int(client.read_head().headers["content-length"]) == len(tiny_daemon.get("/v1/models").body)
        assert [client.read().status for _ in range(301)] == [200] * 300 + [404]
        assert client.read().json()["choices"][0]["text"] == "BBB"
        assert client.rest() == b""


def test_a_chunked_request_may_come_byte_by_byte(tiny_daemon):
    request = POST + b'Transfer-Encoding: Chunked\r\n\r\n5;x=y\r\n{"pro\r\nA\r\nmpt":"hi"}\r\n0\r\nTrailer: 1\r\n\r\n'
    with Http1(tiny_daemon) as client:
        for byte in request + HEALTH:
            client.send(bytes([byte]))
        assert client.read().json()["tokens"] == list(b"hi")
        assert client.read().status == 200


def test_the_http2_preface_may_come_in_pieces(tiny_daemon):
    with Http1(tiny_daemon) as client:
        client.send(PREFACE[:1])
        assert tiny_daemon.get("/health").status == 200
        client.send(PREFACE[1:])
        assert client.input.read(9)[3] == 4  # SETTINGS


def test_expect_continue(tiny_daemon):
    with Http1(tiny_daemon) as client:
        client.send(POST + b"Expect: 100-Continue\r\nContent-Length: 15\r\n\r\n")
        assert client.read_head().status == 100
        client.send(b'{"prompt":"hi"}')
        assert client.read().status == 200
        client.send(POST + b"Expect: 100-continue\r\nContent-Length: 99999999999\r\n\r\n")
        assert client.read().status == 413
        assert client.rest() == b""


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET http://test/health?x=1 HTTP/1.1\r\nHost: test\r\nEmpty:\r\n\r\n", 200),
        (b"GET /health HTTP/1.0\r\nConnection: keep-alive\r\n\r\n", 200),
        (b"GET /health HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n", 200),
        (b"GET /health HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nHTTP2-Settings: AAAA\r\n\r\n", 200),
        (b"DELETE /health HTTP/1.1\r\n\r\n", 405),
        (POST + b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\nxx", 415),
        (POST + b"Expect: magic\r\n\r\n", 417),
    ],
)
def test_unusual_requests(tiny_daemon, request_bytes, status):
    with Http1(tiny_daemon) as client:
        client.send(request_bytes + HEALTH)
        reply = client.read()
        assert reply.status == status
        assert reply.headers.get("connection") == "close" or client.read().status == 200


@pytest.mark.parametrize(
    "request_bytes",
    [
        POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
        POST + b"Content-Length: 0\r\nContent-Length: 5\r\n\r\n",
        POST + b"Content-Length: +5\r\n\r\n",
        POST + b"Content-Length : 5\r\n\r\n",
        POST + b"Content-Length: 99999999999999999999999\r\n\r\n",
        POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding:\r\n\r\n",
        POST + b"Transfer-Encoding:\r\n chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\nxx\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\n\r\n1\nx\r\n0\r\n\r\n",
        POST + b"A: b\r\n c\r\n\r\n",
        POST + b"A: b\nContent-Length: 0\r\n\r\n",
        POST + b"A: b\0c\r\n\r\n",
        POST + b"Host: other\r\n\r\n",
        b"POST /tokenize HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"GET /health HTTP/1.1\n\n",
        b"GET /health\r\n\r\n",
        b"GET /health HTTP/2.0\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01",
    ],
)
def test_doubtful_framing_is_refused_and_nothing_after_it_is_read(tiny_daemon, request_bytes):
    with Http1(tiny_daemon) as client:
        client.send(request_bytes + HEALTH)
        reply = client.read()
        assert reply.status == 400 and "malformed HTTP" in reply.json()["error"]["message"]
        assert client.rest() == b""


def test_a_client_that_shuts_down_its_side_gets_what_is_ready(tiny_daemon):
    with Http1(tiny_daemon) as client:
        client.send(HEALTH * 2)
        client.socket.shutdown(socket.SHUT_WR)
        assert client.rest().count(b"200 OK") == 2


def test_request_ids_are_echoed_only_if_safe(tiny_daemon):
    def reply_id(given):
        return tiny_daemon.get("/health", {"X-Request-Id": given}).headers["x-request-id"]

    assert reply_id("trace-1:a/b ") == "trace-1:a/b"
    made = [reply_id(given) for given in ("", 'a"b', "a b", "é", "a" * 129)]
    assert len(set(made)) == 5 and all(re.fullmatch("[0-9a-f]{32}", value) for value in made)


def test_cors_is_off_by_default(tiny_daemon):
    assert "access-control-allow-origin" not in tiny_daemon.get("/v1/models", {"Origin": "https://a.example"}).headers


def test_cors_admits_the_listed_origins_without_waiving_the_key(serve, tiny_model):
    daemon = serve(tiny_model, "--load-format", "dummy", "--api-key", "k", "--allowed-origins", '["https://a.example"]')
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-other"}
    preflight = daemon.request("OPTIONS", "/v1/completions", None, {"Origin": "https://a.example", **asks})
    assert preflight.status == 204
    assert preflight.headers["access-control-allow-origin"] == "https://a.example"
    assert preflight.headers["access-control-allow-headers"] == "authorization, x-other"
    stranger = daemon.request("OPTIONS", "/v1/completions", None, {"Origin": "https://a.example.org", **asks})
    assert stranger.status == 400 and "access-control-allow-origin" not in stranger.headers
    refused = daemon.get("/v1/models", {"Origin": "https://a.example", **asks})
    assert (refused.status, refused.headers["access-control-allow-origin"]) == (401, "https://a.example")
    with Http2(daemon) as client:
        headers = [("origin", "https://a.example"), ("authorization", "Bearer k")]
        assert client.wait(client.request("GET", "/v1/models", headers)).headers["vary"] == "origin"
