"""An Inference service on grpcio, whose replies a test chooses: a peer that we did not write, for our clients."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from support.protos import Protos

Script = Callable[[Any, grpc.ServicerContext], Iterator[dict[str, Any]]]


class ScriptedServer:
    """`script` yields the fields of each response. By default it answers "re: " and the prompt or last message."""

    def __init__(self, pb: Protos, address: str = "127.0.0.1:0") -> None:
        self.script: Script = self.echo
        self.info = {"model": "scripted", "has_tokenizer": True, "has_chat_template": True}
        self.requests: list[Any] = []
        self.metadata: dict[str, Any] = {}
        self.peers: set[str] = set()
        self.abandoned = threading.Event()

        def generate(request: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
            self.requests.append(request)
            self.metadata = dict(context.invocation_metadata())
            self.peers.add(context.peer())
            return (pb.GenerateResponse(**fields).SerializeToString() for fields in self.script(request, context))

        methods = {
            "Generate": grpc.unary_stream_rpc_method_handler(generate, pb.GenerateRequest.FromString),
            "Info": grpc.unary_unary_rpc_method_handler(lambda *_: pb.InfoResponse(**self.info).SerializeToString()),
        }
        handler = grpc.method_handlers_generic_handler("paged.v1.Inference", methods)
        self._server = grpc.server(ThreadPoolExecutor(8), [handler])
        port = self._server.add_insecure_port(address)
        self.url = address if address.startswith("unix:") else f"127.0.0.1:{port}"
        self._server.start()

    def __enter__(self) -> "ScriptedServer":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._server.stop(0).wait()

    @staticmethod
    def echo(request: Any, _context: grpc.ServicerContext) -> Iterator[dict[str, Any]]:
        yield {"text": "re: ", "token_ids": [1]}
        text = request.messages[-1].content if request.messages else request.prompt
        usage = {"prompt_tokens": 7, "completion_tokens": 3, "cached_tokens": 4}
        yield {"text": text, "token_ids": [2, 3], "finish_reason": "stop", "usage": usage}

    def stall(self, _request: Any, context: grpc.ServicerContext) -> Iterator[dict[str, Any]]:
        """Sends "begun" and nothing more. Sets `abandoned` when the client leaves."""
        context.add_callback(self.abandoned.set)
        yield {"text": "begun", "token_ids": [1]}
        self.abandoned.wait(60)

    def conversation(self) -> list[tuple[str, str]]:
        """The messages of the last request."""
        return [(message.role, message.content) for message in self.requests[-1].messages]
