"""A small OpenAI-compatible server that is not paged and has none of its extensions."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

STANDARD_FIELDS = {"model", "prompt", "messages", "max_tokens", "stream", "stream_options", "temperature", "top_p"}


class Handler(BaseHTTPRequestHandler):
    server: "OpenAIMock"
    disable_nagle_algorithm = True

    def log_message(self, *_: Any) -> None:
        pass

    def start(self, status: int, kind: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def answer(self, status: int, body: object) -> None:
        self.start(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def event(self, data: object) -> None:
        self.wfile.write(f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode())

    def do_GET(self) -> None:
        name = self.server.model
        self.answer(*((200, {"data": [{"id": name, "owned_by": "someone"}]}) if name else (404, {})))

    def do_POST(self) -> None:
        mock = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if mock.known_fields and (unknown := sorted(set(request) - mock.known_fields)):
            self.answer(400, {"error": {"message": f"Unrecognized request argument supplied: {unknown[0]}"}})
            return
        with mock.lock:
            index = len(mock.requests)
            mock.requests.append(request | {"path": self.path, "key": self.headers["Authorization"]})
        mock.scripts.get(index, Handler.stream)(self, request)

    def stream(self, request: dict[str, Any]) -> None:
        mock, is_chat = self.server, "messages" in request
        self.start(200, "text/event-stream")
        if is_chat:
            self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        time.sleep(mock.first_seconds)
        n_tokens = min(request["max_tokens"], mock.most_tokens)
        for _ in range(0, n_tokens, mock.tokens_per_event):
            self.event({"choices": [{"delta": {"content": "x"}} if is_chat else {"text": "x"}], "usage": None})
        self.event({"choices": [({"delta": {}} if is_chat else {"text": ""}) | {"finish_reason": "length"}]})
        if request.get("stream_options") == {"include_usage": True}:
            prompt = request["messages"][0]["content"] if is_chat else request["prompt"]
            n_prompt = 1 + len(prompt.split() if isinstance(prompt, str) else prompt)
            self.event({"choices": [], "usage": {"prompt_tokens": n_prompt, "completion_tokens": n_tokens}})
        self.event("[DONE]")


class OpenAIMock(ThreadingHTTPServer):
    """Set its attributes to shape it. `scripts` answers the request of a given index in another way."""

    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.lock = threading.Lock()
        self.requests: list[dict[str, Any]] = []
        self.scripts: dict[int, Any] = {}
        self.model: str | None = "other"
        self.known_fields: set[str] | None = None
        self.first_seconds, self.tokens_per_event, self.most_tokens = 0.0, 1, 1_000_000

    def handle_error(self, *_: Any) -> None:
        """Clients hang up on purpose."""
