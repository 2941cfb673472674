"""The part of the Hugging Face hub that serves files, and on a second port the store that large files redirect to."""

import hashlib
import ssl
import threading
from collections import defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

MODEL = "acme/tiny"


def is_large(name: str) -> bool:
    return name.endswith(".safetensors")


def tag_of(name: str, data: bytes) -> str:
    return (
        hashlib.sha256(data).hexdigest()
        if is_large(name)
        else hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    )


@dataclass
class Seen:
    at_store: bool
    method: str
    file: str
    range: str | None
    authorization: str | None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, code, headers, body=b"", cut=False):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut

    def send_file(self, hub, name, data, headers):
        fault = hub.faults[name].pop(0) if self.command == "GET" and hub.faults[name] else None
        if callable(fault):
            fault()
        if isinstance(fault, int):
            return self.reply(fault, {})
        data = {"flip": bytes([data[0] ^ 1]) + data[1:], "grow": data + b"x"}.get(fault, data) if data else data
        if not self.headers["Range"] or fault == "whole":
            return self.reply(200, headers, data, fault == "cut")
        start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        headers = {**headers, "Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
        return self.reply(206, headers, data[start:], fault == "cut")

    def do_GET(self):
        hub = self.server.hub
        at_store = self.server is hub.store
        model, _, rest = self.path.removeprefix("/").partition("/resolve/")
        revision, name = map(unquote, rest.split("/", 1))
        hub.seen.append(Seen(at_store, self.command, name, self.headers["Range"], self.headers["Authorization"]))
        if hub.outage:
            return self.reply(hub.outage, {})
        if hub.token and not at_store and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if model == "tiny":
            return self.reply(307, {"Location": f"/{MODEL}/resolve/{rest}"})
        if model != MODEL:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name not in hub.commits[commit]:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = hub.commits[commit][name]
        if at_store:
            return self.send_file(hub, name, data, {"ETag": '"the store\'s own"'})
        tag = f'"{tag_of(name, data)}"'
        if not is_large(name):
            return self.send_file(hub, name, data, {"X-Repo-Commit": commit, "ETag": f"W/{tag}", **hub.overrides})
        location = f"{hub.store.url}/{MODEL}/resolve/{commit}/{name}"
        linked = {"X-Repo-Commit": commit, "X-Linked-ETag": tag, "X-Linked-Size": len(data), "Location": location}
        return self.reply(302, linked | hub.overrides)

    do_HEAD = do_GET


class MockHub:
    """`faults[file]` spoils its next GETs in turn: a status, "cut", "flip", "grow", "whole", or a function to call."""

    def __init__(self, tls: ssl.SSLContext | None = None):
        self.commits, self.refs, self.overrides = {}, {}, {}
        self.faults = defaultdict(list)
        self.seen: list[Seen] = []
        self.token = self.outage = None
        self.front, self.store = self.start(tls), self.start(tls)

    def start(self, tls):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.hub = self
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # clients hang up on purpose
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in (self.front, self.store):
            server.shutdown()
            server.server_close()

    def publish(self, files: dict[str, bytes], revision: str = "main") -> str:
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = files
        self.refs[revision] = commit
        return commit

    def downloads(self) -> list[Seen]:
        return [seen for seen in self.seen if seen.method == "GET" and seen.at_store == is_large(seen.file)]
