"""Listening, keys, readiness, liveness and the ways out."""

import signal
import socket
import subprocess
import time
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.daemon import SANITIZER_REPORT, Daemon
from support.wire import GENERATE, Http1, Http2, grpc_frame, wait_for_requests

SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING
ENDLESS = {"max_tokens": 1_000_000}


class Unready(Daemon):
    """Any program that serves, from the moment that it listens."""

    def __init__(self, build_dir, log_path, *command):
        self._build_dir, self._log_path, self._stopped = build_dir, log_path, False
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [str(part) for part in command], stdin=subprocess.PIPE, stderr=log, bufsize=0
            )
        self.address = self.wait_for_log(r"listening on (\S+)\n")[1]
        self.host, _, port = self.address.rpartition(":")
        self.port = int(port) if port.isdigit() else None

    def tell(self, letter):
        self.process.stdin.write(letter.encode())

    def load(self):
        self.tell("l")
        self.wait_for_log("ready")
        return self

    def exit_code(self):
        code = self.process.wait(60)
        assert not SANITIZER_REPORT.search(self.log), self.log
        return code


@pytest.fixture
def start(build_dir, tmp_path_factory):
    with ExitStack() as daemons:

        def run(program, *arguments):
            daemon = Unready(build_dir, tmp_path_factory.mktemp("daemon") / "log", build_dir / program, *arguments)
            daemons.callback(daemon.kill)
            return daemon

        yield run


@pytest.fixture
def scripted(start):
    """See tests/server/scripted_daemon_driver.c."""
    return lambda watchdog=60, drain=60: start("tests/server_scripted_daemon_driver", watchdog, drain)


def watch_health(daemon):
    stream = health_pb2_grpc.HealthStub(daemon.channel).Watch(health_pb2.HealthCheckRequest(), timeout=60)
    return (response.status for response in stream)


def probes(daemon):
    return daemon.get("/health").status, daemon.get("/livez").status


def grpc_code(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def test_alive_but_not_ready_while_loading(scripted):
    daemon = scripted()
    health = watch_health(daemon)
    assert next(health) == NOT_SERVING and probes(daemon) == (503, 200)
    refused = daemon.post("/v1/completions", {"prompt": [1]})
    assert (refused.status, refused.headers["retry-after"]) == (503, "1")
    assert "loading" in refused.json()["error"]["message"] and daemon.get("/metrics").status == 503
    assert grpc_code(lambda: daemon.generate(prompt_token_ids=[1])) == grpc.StatusCode.UNAVAILABLE
    daemon.tell("l")
    assert next(health) == SERVING and probes(daemon) == (200, 200)
    assert daemon.generate(prompt_token_ids=[1], max_tokens=3).token_ids == [7] * 3
    daemon.stop()


def test_a_signal_or_a_failure_ends_loading(scripted):
    scripted().stop()
    daemon = scripted()
    daemon.tell("x")
    assert daemon.exit_code() == 1 and "the checkpoint is damaged" in daemon.log


def test_a_drain_refuses_new_work_and_finishes_the_old(scripted, pb):
    daemon = scripted().load()
    health = watch_health(daemon)
    assert next(health) == SERVING
    daemon.tell("s")
    request = pb.GenerateRequest(prompt_token_ids=[1], max_tokens=300)
    over_grpcio = daemon.inference.Generate(request)
    with Http1(daemon) as whole, Http1(daemon) as streamed, Http1(daemon) as idle, Http2(daemon) as raw:
        whole.post("/v1/completions", {"prompt": [1], "max_tokens": 300})
        streamed.post("/v1/completions", {"prompt": [1], "max_tokens": 300, "stream": True})
        stream = raw.call(GENERATE, grpc_frame(request))
        wait_for_requests(daemon, 4)
        daemon.tell("h")
        daemon.process.send_signal(signal.SIGTERM)
        assert next(health) == NOT_SERVING and probes(daemon) == (503, 200)
        assert (daemon.get("/metrics").status, daemon.post("/v1/completions", {"prompt": [1]}).status) == (200, 503)
        raw.until(lambda: raw.goaways)
        assert raw.wait(raw.call(GENERATE, grpc_frame(request))).headers["grpc-status"] == "14"
        daemon.tell("r")
        assert len(list(over_grpcio)) == len(list(raw.wait(stream).messages())) == 300
        assert whole.read().json()["usage"]["completion_tokens"] == 300
        assert streamed.read().body.endswith(b"[DONE]\n\n")
        assert daemon.exit_code() == 0 and idle.rest() == b""
    assert "breaking off" not in daemon.log


@pytest.mark.parametrize("cause", ["timeout", "second signal", "device failure"])
def test_requests_that_cannot_finish_are_told_so(scripted, pb, cause):
    daemon = scripted(drain=0.2 if cause == "timeout" else 600).load()
    call = daemon.inference.Generate(pb.GenerateRequest(prompt_token_ids=[1], **ENDLESS))
    with Http1(daemon) as whole, Http1(daemon) as streamed:
        whole.post("/v1/completions", {"prompt": [1], **ENDLESS})
        streamed.post("/v1/completions", {"prompt": [1], "stream": True, **ENDLESS})
        wait_for_requests(daemon, 3)
        if cause == "device failure":
            daemon.tell("f")
        else:
            daemon.process.send_signal(signal.SIGTERM)
        if cause == "second signal":
            daemon.wait_for_log("shutting down")
            daemon.process.send_signal(signal.SIGINT)
        reason = "on fire" if cause == "device failure" else "shutting down"
        assert grpc_code(lambda: list(call)) in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL)
        assert reason in call.details()
        reply = whole.read()
        assert reply.status >= 500 and reason in reply.json()["error"]["message"]
        reply = streamed.read()
        assert not reply.ended or reason.encode() in reply.body
    assert daemon.exit_code() == (cause == "device failure") and reason in daemon.log


def test_the_watchdog_fails_liveness_only_while_steps_hang(scripted, pb):
    daemon = scripted(watchdog=0.5, drain=0).load()
    health = watch_health(daemon)
    assert next(health) == SERVING
    call = daemon.inference.Generate(pb.GenerateRequest(prompt_token_ids=[1], **ENDLESS))
    next(call)
    daemon.tell("h")
    assert next(health) == NOT_SERVING and probes(daemon) == (503, 503)
    daemon.tell("r")
    assert next(health) == SERVING and probes(daemon) == (200, 200)
    daemon.tell("h")
    assert next(health) == NOT_SERVING
    daemon.stop(expected_code=1)


def test_neither_rest_nor_a_stalled_reader_alarms_the_watchdog(scripted, pb):
    daemon = scripted(watchdog=0.5).load()
    time.sleep(0.7)
    with Http2(daemon, window=0) as client:
        client.call(GENERATE, grpc_frame(pb.GenerateRequest(prompt_token_ids=[1], logprobs=20, **ENDLESS)))
        time.sleep(1.5)
    assert "no step has ended" not in daemon.log


def test_a_hang_that_outlasts_the_drain_does_not_keep_the_process(scripted, pb):
    daemon = scripted(watchdog=1, drain=0).load()
    call = daemon.inference.Generate(pb.GenerateRequest(prompt_token_ids=[1], **ENDLESS))
    next(call)
    daemon.tell("h")
    daemon.stop(expected_code=1)
    assert "stuck" in daemon.log


def test_keys_guard_all_but_health_and_metrics(serve, tiny_model, pb):
    daemon = serve(tiny_model, "--load-format", "dummy", "--api-key", "first-secret", "--api-key", "second-secret")
    assert probes(daemon) == (200, 200) and daemon.get("/metrics").status == 200
    assert next(watch_health(daemon)) == SERVING
    reflection = daemon.stub("grpc.reflection.v1.ServerReflection").ServerReflectionInfo
    for wrong in ("", "Bearer", "Bearer first-secre", "Bearer first-secrets", "Basic first-secret", "first-secret"):
        for path in ("/v1/models", "/tokenizer_info", "/health/../v1/models", "/metrics/", "/grpc.health.v1.Health/x"):
            refused = daemon.get(path, {"Authorization": wrong})
            assert (refused.status, refused.headers["www-authenticate"]) == (401, "Bearer")
        metadata = [("authorization", wrong)]
        codes = {
            grpc_code(lambda metadata=metadata: daemon.inference.Info(pb.InfoRequest(), metadata=metadata)),
            grpc_code(lambda metadata=metadata: list(reflection(iter([]), metadata=metadata))),
        }
        assert codes == {grpc.StatusCode.UNAUTHENTICATED}

    def cached_tokens(authorization):
        request = pb.GenerateRequest(prompt="a" * 100, max_tokens=1)
        return next(daemon.inference.Generate(request, metadata=[("authorization", authorization)])).usage.cached_tokens

    assert [cached_tokens(f"bearer {key}-secret") for key in ("first", "second", "second")] == [0, 0, 64]
    assert "secret" not in daemon.log and "anyone" not in daemon.log


def test_listening_beyond_loopback_without_a_key_warns(start, tmp_path):
    """The model does not exist, so nothing is ever served."""
    daemon = start("bin/paged", "serve", tmp_path, "--host", "0.0.0.0", "--port", 0)
    assert daemon.exit_code() == 1 and "no --api-key" in daemon.log


def test_a_port_in_use_is_named(paged, tiny_daemon, tiny_model):
    result = paged("serve", tiny_model, "--load-format", "dummy", "--port", tiny_daemon.port)
    assert result.returncode == 1 and f"port {tiny_daemon.port}: address already in use" in result.stderr


def test_ipv6(serve, tiny_model):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    daemon = serve(tiny_model, "--load-format", "dummy", "--host", "::1")
    assert daemon.host == "[::1]" and daemon.generate(prompt="a", max_tokens=1).token_ids


def test_a_unix_socket_replaces_only_a_dead_one_and_is_removed(start, paged, tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    arguments = ["serve", tiny_model, "--load-format", "dummy", "--uds", path]
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    daemon = start("bin/paged", *arguments)
    daemon.wait_for_log("ready")
    assert "in use" in paged(*arguments).stderr
    assert daemon.generate(prompt="a", max_tokens=1).token_ids
    daemon.stop()
    assert not path.exists()
    path.write_text("precious")
    assert "in use" in paged(*arguments).stderr and path.read_text() == "precious"


def test_a_shutdown_delay_fails_readiness_but_goes_on_serving(serve, tiny_model):
    daemon = serve(tiny_model, "--load-format", "dummy", "--shutdown-delay", 600)
    health = watch_health(daemon)
    assert next(health) == SERVING
    daemon.process.send_signal(signal.SIGTERM)
    assert next(health) == NOT_SERVING
    assert probes(daemon) == (503, 200)
    reply = daemon.post("/v1/completions", {"prompt": "a", "max_tokens": 2})
    assert (reply.status, reply.headers["connection"]) == (200, "close")
    assert len(daemon.generate(prompt="a", max_tokens=2, ignore_eos=True).token_ids) == 2
    daemon.stop()  # a second signal ends the wait
