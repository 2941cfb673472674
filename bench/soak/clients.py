"""One request over gRPC or HTTP/1.1. Each fills `choices` as it goes, so that a partial reply can be checked."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import grpc

from bench.soak.cases import Choice, WrongReply
from support.daemon import Daemon


class Refused(Exception):
    """As bad input."""


class GrpcClient:
    def __init__(self, daemon: Daemon) -> None:
        self.pb = daemon.pb
        self.channel = grpc.aio.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)])
        self.inference = self.pb.stub(self.channel, "paged.v1.Inference")

    async def generate(self, fields: dict[str, Any], choices: list[Choice], deadline: float | None) -> None:
        call = self.inference.Generate(self.pb.GenerateRequest(**fields, logprobs=0), timeout=deadline)
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                choice = choices[response.index]
                choice.token_ids += response.token_ids
                choice.logprobs += [score.logprob for score in response.logprobs]
                choice.text += response.text
                choice.finish_reason += response.finish_reason
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED and deadline is not None:
                raise asyncio.TimeoutError from None
            raise (Refused if error.code() == grpc.StatusCode.INVALID_ARGUMENT else WrongReply)(error) from None
        finally:
            call.cancel()


async def read_body(reader: asyncio.StreamReader, head: bytes) -> AsyncIterator[bytes]:
    if b"content-length: " in head:
        yield await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
        return
    while size := int(await reader.readline(), 16):
        yield (await reader.readexactly(size + 2))[:size]
    await reader.readline()


def absorb(document: bytes, choices: list[Choice]) -> None:
    reply = json.loads(document)
    if "error" in reply:
        raise (Refused if reply["error"]["code"] == 400 else WrongReply)(reply)
    for piece in reply["choices"]:
        choice = choices[piece["index"]]
        choice.token_ids += piece.get("token_ids") or []
        choice.text += piece.get("text") or (piece.get("delta") or piece.get("message") or {}).get("content") or ""
        choice.finish_reason += piece.get("finish_reason") or ""


class HttpClient:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    def close(self) -> None:
        for _, writer in self.idle:
            writer.close()

    async def generate(self, fields: dict[str, Any], choices: list[Choice], stream: bool) -> None:
        path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        fields = {name.removesuffix("_token_ids"): value for name, value in fields.items()}
        body = json.dumps(fields | {"stream": stream, "return_token_ids": True}).encode()
        reader, writer = (
            self.idle.pop() if self.idle else await asyncio.open_connection(self.daemon.host, self.daemon.port)
        )
        try:
            writer.write(f"POST {path} HTTP/1.1\r\nHost: soak\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
            await self.read_reply(reader, choices)
        except BaseException:
            writer.close()
            raise
        self.idle.append((reader, writer))

    @staticmethod
    async def read_reply(reader: asyncio.StreamReader, choices: list[Choice]) -> None:
        head = await reader.readuntil(b"\r\n\r\n")
        is_stream, rest, last = b"text/event-stream" in head, b"", b""
        async for piece in read_body(reader, head):
            *events, rest = (rest + piece).split(b"\n\n") if is_stream else (piece, b"")
            for last in events:
                if last != b"data: [DONE]":
                    absorb(last.removeprefix(b"data: "), choices)
        if is_stream and last != b"data: [DONE]":
            raise WrongReply("the stream lacks its end")
