"""--log-format json."""

import contextlib
import json
import uuid
from datetime import datetime, timedelta

import grpc
import pytest

from support.daemon import wait_until
from support.openai_http import COMPLETIONS
from support.scripted_model import POISON, write_scripted_model
from support.wire import Http1

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT = f"00-{TRACE}-00f067aa0ba902b7-01"
KEY = {"authorization": "Bearer second-key"}


@pytest.fixture(scope="module")
def daemon(module_serve, tmp_path_factory):
    model = write_scripted_model(tmp_path_factory.mktemp("models") / "reciter", {"!": "a private answer"}, "")
    return module_serve(model, "--log-format=json", "--block-size=16", "--api-key", "first-key", "second-key")


def lines(daemon):
    return [json.loads(line) for line in daemon.log.split("\n")[:-1]]


def line_of(daemon, send, **headers):
    name = uuid.uuid4().hex
    send(KEY | {"x-request-id": name} | headers)
    (line,) = wait_until(lambda: [line for line in lines(daemon) if line.get("request_id") == name], "the line")
    return line


def posting(daemon, path=COMPLETIONS, **body):
    return lambda headers: daemon.post(path, body, headers)


def calling(daemon, **fields):
    def send(headers):
        with contextlib.suppress(grpc.RpcError):
            list(daemon.inference.Generate(daemon.pb.GenerateRequest(**fields), metadata=list(headers.items())))

    return send


@pytest.mark.parametrize(("letter", "way"), [("a", "whole"), ("b", "stream"), ("c", "grpc")])
def test_a_request_leaves_one_line(daemon, letter, way):
    fields = {"prompt": letter * 39 + "!", "max_tokens": 2}
    send = calling(daemon, **fields) if way == "grpc" else posting(daemon, **fields, stream=way == "stream")
    line_of(daemon, send)
    line = line_of(daemon, send, traceparent=PARENT)
    expected = {"level": "info", "message": "request", "traceparent": PARENT, "trace_id": TRACE, "tenant": 1}
    expected |= {"method": "POST", "status": 200, "outcome": "complete"}
    expected |= {"prompt_tokens": 40, "cached_tokens": 32, "completion_tokens": 2}
    if way == "grpc":
        expected |= {"protocol": "grpc", "path": "/paged.v1.Inference/Generate", "grpc_status": 0}
    else:
        expected |= {"protocol": "http", "path": COMPLETIONS}
    assert line.pop("duration_ms") > 0
    assert datetime.strptime(line.pop("time"), "%Y-%m-%dT%H:%M:%S.%f%z").utcoffset() == timedelta(0)
    assert line == expected | {"request_id": line["request_id"]}


def test_failures_say_so(daemon):
    def summary(send, **headers):
        line = line_of(daemon, send, **headers)
        return line["status"], line.get("grpc_status"), line["outcome"], line.get("tenant")

    assert summary(posting(daemon, prompt=5)) == (400, None, "error", 1)
    assert summary(posting(daemon, prompt="!"), authorization="Bearer wrong") == (401, None, "error", None)
    assert summary(posting(daemon, prompt=POISON, stream=True))[2] == "error"
    assert summary(calling(daemon, prompt="!", temperature=-1)) == (200, 3, "error", 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_logged_with_its_tokens(serve, tiny_model, stream):
    daemon = serve(tiny_model, "--load-format=dummy", "--log-format=json")
    with Http1(daemon) as client:
        client.post(COMPLETIONS, {"prompt": "abc", "n": 128, "max_tokens": 4000, "ignore_eos": True, "stream": stream})
        wait_until(lambda: daemon.metrics()["vllm:generation_tokens_total"], "the first token")
    (line,) = wait_until(lambda: [line for line in lines(daemon) if "outcome" in line], "the line")
    assert (line["outcome"], line["prompt_tokens"]) == ("disconnected", 3)
    assert line["completion_tokens"] == daemon.metrics()["vllm:generation_tokens_total"]


@pytest.mark.parametrize(
    ("header", "logged"),
    [
        ("cc" + PARENT[2:] + "-more", "cc" + PARENT[2:]),
        (PARENT + "-more", None),
        ("ff" + PARENT[2:], None),
        (PARENT.upper(), None),
        (PARENT.replace(TRACE, "0" * 32), None),
        (PARENT[:-1], None),
        ('"' * len(PARENT), None),
    ],
)
def test_only_a_valid_traceparent_is_logged(daemon, header, logged):
    assert line_of(daemon, posting(daemon, "/tokenize", prompt="a"), traceparent=header).get("traceparent") == logged


def test_every_line_is_json_and_none_is_private_or_a_probes(daemon):
    daemon.metrics()
    line_of(daemon, posting(daemon, COMPLETIONS + "?token=private", prompt="private!", **{'odd"\n': 1}))
    assert line_of(daemon, posting(daemon, '/"quoted\\'))["path"] == '/"quoted\\'
    assert not [word for word in ("private", "second-key", "/metrics", "/health") if word in daemon.log]
    assert all({"time", "level", "message"} <= set(line) for line in lines(daemon))


def test_a_failed_start_is_json_too(paged, tmp_path):
    result = paged("serve", tmp_path, "--port=0", env={"PAGED_LOG_FORMAT": "json"})
    last = [json.loads(line) for line in result.stderr.splitlines()][-1]
    assert (result.returncode, last["level"]) == (1, "error")
    assert "config.json" in last["message"]
