"""The asynchronous core, against grpcio, hand-made HTTP replies and the daemon."""

import json
import socketserver
import subprocess
import threading

import grpc
import pytest

OK, CANCELLED, INVALID, DEADLINE, EXHAUSTED, UNAVAILABLE = 0, 1, 3, 4, 8, 14


@pytest.fixture
def calls(build_dir):
    def run(url, what, *options, lanes=1, rounds=1):
        command = [build_dir / "tests/client_channel_driver", url, what, str(lanes), str(rounds), *options]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout
        return [(line["code"], line["message"] or line["text"]) for line in map(json.loads, output.splitlines())]

    return run


class RawHandler(socketserver.StreamRequestHandler):
    """Answers a connection's requests with `server.replies` in turn, and then closes it."""

    def handle(self):
        self.server.n_connections += 1
        for reply in self.server.replies:
            head = b""
            while (line := self.rfile.readline()) not in (b"\r\n", b""):
                head += line
            self.server.heads.append(head.decode())
            self.wfile.write(reply)


@pytest.fixture
def raw():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), RawHandler) as server:
        server.n_connections, server.heads = 0, []
        server.handle_error = lambda *_: None  # clients hang up on purpose
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


HELLO = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def test_grpc_calls_share_connections(calls, scripted):
    assert calls(scripted.url, "hi", "key=secret", lanes=250, rounds=2) == [(OK, "re: hi")] * 500
    assert len(scripted.peers) == 3
    assert scripted.metadata["authorization"] == "Bearer secret"


def test_grpc_messages_may_exceed_the_windows(calls, scripted):
    scripted.script = lambda request, _: iter([{"text": request.prompt * 50}])
    assert calls(scripted.url, "x" * 100_000) == [(OK, "x" * 5_000_000)]


def test_grpc_status_and_message_arrive(calls, scripted):
    scripted.script = lambda _, context: context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "100% voll: später")
    assert calls(scripted.url, "hi") == [(EXHAUSTED, "100% voll: später")]


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_leaving_from_inside_a_handler_reaches_the_server(calls, scripted, how):
    scripted.script = scripted.stall
    assert calls(scripted.url, "hi", how, lanes=4) == [(CANCELLED, "cancelled")] * 4
    assert scripted.abandoned.wait(30)


def test_the_deadline_is_kept_and_told_to_the_server(calls, scripted):
    scripted.script = lambda _, context: iter([{"text": str(context.time_remaining())}])
    assert 30 < float(calls(scripted.url, "hi", "timeout=60000")[0][1]) < 61
    scripted.script = scripted.stall
    assert calls(scripted.url, "hi", "timeout=100")[0][0] == DEADLINE


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_a_refused_connection_ends_every_call(calls, refusing_address, scheme):
    expected = (UNAVAILABLE, f"cannot connect to {refusing_address}: Connection refused")
    assert calls(f"{scheme}://{refusing_address}", "/", "detour", lanes=3, rounds=2) == [expected] * 6


def test_the_next_address_is_tried(calls, scripted):
    assert calls(scripted.url, "hi", "detour") == [(OK, "re: hi")]


def test_grpc_to_a_server_without_it_fails(calls, raw):
    raw.replies = [HELLO]
    assert calls(raw.url.replace("http", "grpc"), "hi")[0][0] == UNAVAILABLE


def test_http_keeps_its_connection(calls, raw):
    raw.replies = [HELLO] * 3
    assert calls(f"{raw.url}/team/v1", "/health", "key=secret", rounds=3) == [(OK, "hello")] * 3
    assert raw.n_connections == 1
    assert raw.heads[0].startswith("GET /team/health HTTP/1.1\r\n")
    assert "Authorization: Bearer secret\r\n" in raw.heads[0]


def test_http_retries_when_a_kept_connection_was_closed(calls, raw):
    raw.replies = [HELLO, b""]
    assert calls(raw.url, "/", rounds=3) == [(OK, "hello")] * 3
    assert raw.n_connections == 3


@pytest.mark.parametrize(
    ("reply", "code", "text"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nuntil the end", OK, "until the end"),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + HELLO, OK, "hello"),
        (b'HTTP/1.1 400 No\r\n\r\n{"error": {"message": "too long"}}', INVALID, "HTTP 400: too long"),
        (b"HTTP/1.1 429 No\r\nContent-Length: 0\r\n\r\n", EXHAUSTED, "HTTP 429"),
        (CHUNKED + b"2\r\nhe\r\n", UNAVAILABLE, "closed the connection"),
        (HELLO[:-1], UNAVAILABLE, "closed the connection"),
        (b"", UNAVAILABLE, "closed the connection"),
        (b"220 mail ready\r\n", UNAVAILABLE, "the reply is not HTTP/1.1"),
    ],
)
def test_http_replies(calls, raw, reply, code, text):
    raw.replies = [reply]
    [(got_code, got_text)] = calls(raw.url, "/")
    assert got_code == code
    assert text in got_text


@pytest.mark.parametrize(("option", "code"), [("cancel", CANCELLED), ("close", CANCELLED), ("timeout=50", DEADLINE)])
def test_an_http_stream_can_be_left(calls, raw, option, code):
    raw.replies = [CHUNKED + b"12\r\ndata: 1\n\ndata: 2\n\n\r\n", b""]
    assert [result[0] for result in calls(raw.url, "/", "events", option, lanes=2)] == [code] * 2


def test_many_streams_from_the_daemon(calls, tiny_daemon):
    text = tiny_daemon.generate(prompt="hi", max_tokens=4, temperature=0).text
    assert calls(tiny_daemon.address, "hi", lanes=250, rounds=2) == [(OK, text)] * 500

    body = json.dumps({"prompt": "hi", "max_tokens": 4, "temperature": 0, "stream": True})
    results = calls(tiny_daemon.url, "/v1/completions", f"body={body}", "events", lanes=200, rounds=2)
    assert len(results) == 400
    for code, events in results:
        *chunks, done, _ = events.split("\n")
        assert (code, done) == (OK, "[DONE]")
        assert "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks) == text
