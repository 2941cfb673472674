"""Clients that control every byte, for what ordinary HTTP and gRPC libraries will not do."""

import json
import socket
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import hpack
from hyperframe import frame as frames

from support.daemon import Daemon, wait_until

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
GENERATE = "/paged.v1.Inference/Generate"
FRAME_BYTES = 16384
MAX_WINDOW = 2**31 - 1
# With a context this long, a request runs for minutes unless something cancels it.
LONG_CONTEXT = 1 << 17
ENDLESS = {"max_tokens": LONG_CONTEXT - 100, "ignore_eos": True}

Headers = Iterable[tuple[str, str]]


def wait_for_requests(daemon: Daemon, running: int, waiting: int = 0) -> None:
    def reached() -> bool:
        metrics = daemon.metrics()
        counts = metrics["vllm:num_requests_running"], metrics["vllm:num_requests_waiting"]
        return counts == (running, waiting) and (running > 0 or metrics["vllm:kv_cache_usage_perc"] == 0)

    wait_until(reached, f"{running} running and {waiting} waiting requests, and no pages held without them")


def grpc_frame(message: Any) -> bytes:
    data = message if isinstance(message, bytes) else message.SerializeToString()
    return struct.pack(">BI", 0, len(data)) + data


@dataclass
class Reply:
    headers: dict[str, str] = field(default_factory=dict)  # trailers too
    body: bytearray = field(default_factory=bytearray)
    ended: bool = False
    reset: int | None = None

    @property
    def status(self) -> int:
        return int(self.headers[":status"])

    def json(self) -> Any:
        return json.loads(self.body)

    def messages(self) -> Iterator[bytes]:
        at = 0
        while at < len(self.body):
            size = int.from_bytes(self.body[at + 1 : at + 5], "big")
            yield bytes(self.body[at + 5 : at + 5 + size])
            at += 5 + size


class Connection:
    def __init__(self, daemon: Daemon, receive_buffer: int | None = None) -> None:
        self.socket = socket.socket()
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.settimeout(60)
        self.socket.connect((daemon.host, daemon.port))
        if daemon.tls:
            self.socket = daemon.tls.wrap_socket(self.socket, server_hostname=daemon.host, suppress_ragged_eofs=False)
        self.input = self.socket.makefile("rb")

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.input.close()
        self.socket.close()

    def send(self, data: bytes) -> None:
        self.socket.sendall(data)

    def rest(self) -> bytes:
        """All that comes until the server closes."""
        return self.input.read()


class Http1(Connection):
    def post(self, path: str, body: object, *lines: str) -> None:
        data = json.dumps(body).encode()
        head = [f"POST {path} HTTP/1.1", "Host: test", f"Content-Length: {len(data)}", *lines, "", ""]
        self.send("\r\n".join(head).encode() + data)

    def read_head(self) -> Reply:
        version, status = self.input.readline().decode().split()[:2]
        assert version == "HTTP/1.1"
        reply = Reply({":status": status})
        while line := self.input.readline().decode().rstrip("\r\n"):
            name, value = line.split(": ", 1)
            reply.headers[name.lower()] = value
        return reply

    def read_chunks(self, reply: Reply) -> Reply:
        while not reply.ended and (line := self.input.readline()):
            size = int(line, 16)
            reply.body += self.input.read(size + 2)[:size]
            reply.ended = size == 0
        return reply

    def read(self) -> Reply:
        reply = self.read_head()
        if "content-length" not in reply.headers:
            return self.read_chunks(reply)
        reply.body += self.input.read(int(reply.headers["content-length"]))
        reply.ended = True
        return reply


class Http2(Connection):
    """Never grants more than `window` to a stream, unless told to."""

    def __init__(self, daemon: Daemon, window: int = MAX_WINDOW, receive_buffer: int | None = None) -> None:
        super().__init__(daemon, receive_buffer)
        self.encoder, self.decoder = hpack.Encoder(), hpack.Decoder()
        self.replies: dict[int, Reply] = defaultdict(Reply)
        self.goaways: list[frames.GoAwayFrame] = []
        self.pongs = 0
        self.closed = False
        self.last_id = -1
        self.send(
            PREFACE + frames.SettingsFrame(settings={frames.SettingsFrame.INITIAL_WINDOW_SIZE: window}).serialize()
        )
        self.grant(0, MAX_WINDOW - 65535)
        self.ping()  # the server's settings come before its answer

    def grant(self, stream: int, size: int) -> None:
        self.send(frames.WindowUpdateFrame(stream, size).serialize())

    def cancel(self, *streams: int) -> None:
        self.send(b"".join(frames.RstStreamFrame(stream, 8).serialize() for stream in streams))

    def ping(self) -> None:
        before = self.pongs
        self.send(frames.PingFrame(0, b"12345678").serialize())
        self.until(lambda: self.pongs > before)

    def encode_request(self, method: str, path: str, headers: Headers, body: bytes, end: bool) -> bytes:
        self.last_id += 2
        pseudo = [(":method", method), (":scheme", "http"), (":authority", "test"), (":path", path)]
        block = self.encoder.encode([*pseudo, *headers], huffman=False)
        parts = [
            (frames.ContinuationFrame if at else frames.HeadersFrame)(self.last_id, block[at : at + FRAME_BYTES])
            for at in range(0, len(block), FRAME_BYTES)
        ]
        parts[-1].flags.add("END_HEADERS")
        data = [frames.DataFrame(self.last_id, body[at : at + FRAME_BYTES]) for at in range(0, len(body), FRAME_BYTES)]
        if end:
            (data[-1] if data else parts[0]).flags.add("END_STREAM")
        return b"".join(part.serialize() for part in parts + data)

    def request(self, method: str, path: str, headers: Headers = (), body: bytes = b"", end: bool = True) -> int:
        self.send(self.encode_request(method, path, headers, body, end))
        return self.last_id

    def call(self, path: str, body: bytes, headers: Headers = (), end: bool = True) -> int:
        return self.request("POST", path, [("content-type", "application/grpc"), *headers], body, end)

    def _read(self, size: int) -> bytes:
        try:
            data = self.input.read(size)
        except ConnectionResetError:
            data = b""
        self.closed = len(data) < size
        return data

    def read_frame(self) -> None:
        header = self._read(9)
        if self.closed:
            return
        frame, size = frames.Frame.parse_frame_header(memoryview(header))
        payload = self._read(size)
        if self.closed:
            return
        frame.parse_body(memoryview(payload))
        if isinstance(frame, frames.SettingsFrame) and "ACK" not in frame.flags:
            self.send(frames.SettingsFrame(flags=["ACK"]).serialize())
        elif isinstance(frame, frames.PingFrame):
            self.pongs += 1
        elif isinstance(frame, frames.GoAwayFrame):
            self.goaways.append(frame)
        elif isinstance(frame, frames.RstStreamFrame):
            self.replies[frame.stream_id].reset = frame.error_code
        elif isinstance(frame, frames.HeadersFrame):
            self.replies[frame.stream_id].headers.update(cast(Headers, self.decoder.decode(frame.data)))
        elif isinstance(frame, frames.DataFrame):
            self.replies[frame.stream_id].body += frame.data
        if "END_STREAM" in frame.flags:
            self.replies[frame.stream_id].ended = True

    def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            assert not self.closed, f"the server closed the connection after {self.goaways}"
            self.read_frame()

    def wait(self, stream: int) -> Reply:
        reply = self.replies[stream]
        self.until(lambda: reply.ended or reply.reset is not None)
        return reply
