"""A `paged serve` process under test."""

import functools
import http.client
import json
import os
import re
import signal
import ssl
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import grpc

from support.protos import Protos, load_protos

T = TypeVar("T")

SANITIZER_REPORT = re.compile(r"(ERROR|WARNING): \w+Sanitizer|: runtime error: ")
START_SECONDS = 300
STOP_SECONDS = 60


def wait_until(condition: Callable[[], T], what: str, seconds: float = 30) -> T:
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.01)
    return value


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass
class Generation:
    """A whole Generate stream."""

    responses: list[Any]

    @property
    def text(self) -> str:
        return "".join(response.text for response in self.responses)

    @property
    def token_ids(self) -> list[int]:
        return [token for response in self.responses for token in response.token_ids]

    @property
    def finish_reason(self) -> Any:
        return self.responses[-1].finish_reason

    @property
    def usage(self) -> Any:
        return self.responses[-1].usage


class Daemon:
    """Ready once constructed. As a context manager, it is stopped and checked on the way out."""

    tls: ssl.SSLContext | None = None
    _certificate: Path | None = None

    def __init__(
        self, build_dir: Path, arguments: Sequence[object], log_path: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self._build_dir = build_dir
        self._log_path = log_path
        self._stopped = False
        words = [str(argument) for argument in arguments]
        if "--ssl-certfile" in words:  # the tests' certificates sign themselves
            self._certificate = Path(words[words.index("--ssl-certfile") + 1])
            self.tls = ssl.create_default_context(cafile=self._certificate)
        command = [str(part) for part in (build_dir / "bin/paged", "serve", "--port", 0, *arguments)]
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env={**os.environ, **(env or {})}
            )
        try:
            listening = self.wait_for_log(r"listening on (\S+):(\d+)", START_SECONDS)
            self.host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(listening[1], listening[1])
            self.port = int(listening[2])
            self.address = f"{self.host}:{self.port}"
            self.url = f"{'https' if self.tls else 'http'}://{self.address}"
            wait_until(self._is_ready, "/health", START_SECONDS)
        except BaseException:
            self.kill()
            raise

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _require_running(self) -> None:
        assert self.process.poll() is None, f"the daemon exited with {self.process.returncode}:\n{self.log}"

    def _is_ready(self) -> bool:
        self._require_running()
        try:
            return self.get("/health").status == 200
        except ConnectionError:
            return False

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def wait_for_log(self, pattern: str, seconds: float = 30) -> re.Match[str]:
        def search() -> re.Match[str] | None:
            found = re.search(pattern, self.log)
            if not found:
                self._require_running()
            return found

        found = wait_until(search, f"'{pattern}' in {self._log_path}", seconds)
        assert found
        return found

    def request(self, method: str, path: str, body: bytes | None, headers: Mapping[str, str] | None) -> Response:
        connection = http.client.HTTPConnection(self.address, timeout=300)
        if self.tls:
            connection = http.client.HTTPSConnection(self.address, timeout=300, context=self.tls)
        try:
            connection.request(method, path, body, dict(headers or {}))
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, path: str, headers: Mapping[str, str] | None = None) -> Response:
        return self.request("GET", path, None, headers)

    def post(self, path: str, body: object, headers: Mapping[str, str] | None = None) -> Response:
        """Bytes are sent as they are, anything else as JSON."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.request("POST", path, data, {"Content-Type": "application/json", **(headers or {})})

    def metrics(self) -> dict[str, float]:
        """Each sample under its name with labels, and under the bare name the sum over all labels."""
        samples: dict[str, float] = {}
        for line in self.get("/metrics").body.decode().splitlines():
            if line and not line.startswith("#"):
                series, value = line.rsplit(" ", 1)
                for key in {series, series.partition("{")[0]}:
                    samples[key] = samples.get(key, 0.0) + float(value)
        return samples

    @property
    def pb(self) -> Protos:
        return load_protos(self._build_dir)

    @functools.cached_property
    def channel(self) -> grpc.Channel:
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        if self._certificate:
            credentials = grpc.ssl_channel_credentials(self._certificate.read_bytes())
            return grpc.secure_channel(self.address, credentials, options)
        return grpc.insecure_channel(self.address, options)

    def stub(self, service: str) -> SimpleNamespace:
        return self.pb.stub(self.channel, service)

    @functools.cached_property
    def inference(self) -> SimpleNamespace:
        return self.stub("paged.v1.Inference")

    def generate(self, **fields: Any) -> Generation:
        """Runs Inference.Generate to its end, with these fields of GenerateRequest."""
        return Generation(list(self.inference.Generate(self.pb.GenerateRequest(**fields), timeout=300)))

    def _end(self, signal_number: int) -> None:
        self._stopped = True
        if "channel" in self.__dict__:
            self.channel.close()
        self.process.send_signal(signal_number)
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            raise AssertionError(f"the daemon ignored signal {signal_number}:\n{self.log}") from None

    def kill(self) -> None:
        """SIGKILL, with no checks."""
        self._end(signal.SIGKILL)

    def stop(self, expected_code: int = 0) -> None:
        """SIGTERM. Fails on another exit code or a sanitizer's report. Does nothing a second time."""
        if self._stopped:
            return
        self._end(signal.SIGTERM)
        assert not SANITIZER_REPORT.search(self.log), f"a sanitizer reported:\n{self.log}"
        assert self.process.returncode == expected_code, f"exit code {self.process.returncode}:\n{self.log}"
