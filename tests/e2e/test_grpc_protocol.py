"""gRPC's own rules and standard services."""

import json
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from hyperframe.frame import DataFrame

from support.wire import GENERATE, Http2, grpc_frame

REFLECT = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
SERVICES = {
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
    "paged.v1.Attention",
    "paged.v1.Inference",
}
PROMPT = grpc_frame(b"\x0a\x01a\x20\x01")  # prompt: "a", max_tokens: 1


def test_health_knows_the_services(tiny_daemon):
    health = health_pb2_grpc.HealthStub(tiny_daemon.channel)
    statuses = health_pb2.HealthCheckResponse
    for service in ("", "paged.v1.Inference"):
        assert health.Check(health_pb2.HealthCheckRequest(service=service)).status == statuses.SERVING
    unknown = health_pb2.HealthCheckRequest(service="paged.v1.Infer")
    with pytest.raises(grpc.RpcError) as refusal:
        health.Check(unknown)
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
    watch = health.Watch(unknown)
    assert next(watch).status == statuses.SERVICE_UNKNOWN
    watch.cancel()


def test_grpcurl_needs_no_proto_files(tiny_daemon):
    program = Path(sys.executable).with_name("grpcurl")
    if not program.exists():
        pytest.skip("grpcurl is not installed")

    def grpcurl(*arguments, data="{}"):
        flags = ["-d", data] if "/" in arguments[0] else []
        command = [program, "-plaintext", *flags, tiny_daemon.address, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout

    assert set(grpcurl("list").split()) == SERVICES
    assert "stream .paged.v1.GenerateResponse" in grpcurl("describe", "paged.v1.Inference.Generate")
    reply = json.loads(
        grpcurl("paged.v1.Inference/Generate", data='{"prompt": "a", "max_tokens": 1, "logit_bias": {"66": 100}}')
    )
    assert (reply["text"], reply["finishReason"]) == ("B", "length")


def test_the_older_reflection_finds_every_kind_of_symbol(tiny_daemon):
    assert set(ProtoReflectionDescriptorDatabase(tiny_daemon.channel).get_services()) == SERVICES
    for symbol, file in [
        ("paged.v1.GenerateRequest.LogitBiasEntry.key", "paged/v1/inference.proto"),
        ("grpc.health.v1.HealthCheckResponse.ServingStatus", "grpc/health/v1/health.proto"),
        ("grpc.reflection.v1alpha.ServerReflection", "grpc/reflection/v1alpha/reflection.proto"),
    ]:
        assert ProtoReflectionDescriptorDatabase(tiny_daemon.channel).FindFileContainingSymbol(symbol).name == file
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(tiny_daemon.channel))
    assert "Usage" in pool.FindFileByName("paged/v1/inference.proto").message_types_by_name
    for missing in ("paged.v1", "paged.v1.Usage.", "paged.v1.Usage.tokens", "paged.v1.Usages"):
        with pytest.raises(KeyError):
            ProtoReflectionDescriptorDatabase(tiny_daemon.channel).FindFileContainingSymbol(missing)


def test_a_stream_of_requests_waits_for_its_reader(tiny_daemon, pb):
    question = grpc_frame(pb.ServerReflectionRequest(file_containing_symbol="paged.v1.Inference"))
    with Http2(tiny_daemon, window=0) as client:
        patient = client.call(REFLECT, question * 500)
        greedy = client.call(REFLECT, question * 10_000)
        client.ping()
        client.grant(patient, 1 << 30)
        client.grant(greedy, 1 << 30)
        assert len(list(client.wait(patient).messages())) == 500
        assert client.replies[patient].headers["grpc-status"] == "0"
        assert client.wait(greedy).headers["grpc-status"] == "8"


def test_compression_is_refused_by_name(tiny_daemon, pb):
    with pytest.raises(grpc.RpcError) as refusal:
        list(tiny_daemon.inference.Generate(pb.GenerateRequest(prompt="a" * 999), compression=grpc.Compression.Gzip))
    assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED
    assert "compressed" in refusal.value.details()


@pytest.mark.parametrize(
    ("path", "body", "headers", "end", "code"),
    [
        (GENERATE, PROMPT, [("grpc-timeout", "99999999H")], True, 0),
        ("/paged.v1.Inference/Nothing", b"", [], False, 12),
        (GENERATE, b"", [], True, 12),
        (GENERATE, PROMPT * 2, [], False, 12),
        (GENERATE, PROMPT[:-1], [], True, 3),
        (GENERATE, grpc_frame(b"\x0a\x05a"), [], True, 3),
        (GENERATE, grpc_frame(b"\x0a\x01\xff"), [], True, 3),
        (GENERATE, grpc_frame(b"\x1a\x09\x0a\x04user\x12\x01\xff"), [], True, 3),
        (GENERATE, b"\x00\xff\xff\xff\xff", [], False, 8),
        (GENERATE, PROMPT, [("grpc-timeout", "soon")], True, 3),
        (GENERATE, b"", [("grpc-timeout", "20m")], False, 4),
    ],
    ids=[
        "good",
        "unknown method",
        "no message",
        "two messages",
        "cut frame",
        "cut field",
        "prompt not UTF-8",
        "message not UTF-8",
        "huge",
        "bad timeout",
        "deadline before the message",
    ],
)
def test_each_call_gets_a_status_and_the_connection_lives(tiny_daemon, path, body, headers, end, code):
    with Http2(tiny_daemon) as client:
        reply = client.wait(client.call(path, body, headers, end))
        assert (reply.status, reply.headers["grpc-status"]) == (200, str(code)), reply
        assert client.wait(client.call(GENERATE, PROMPT)).headers["grpc-status"] == "0"


def test_a_message_may_come_byte_by_byte(tiny_daemon):
    with Http2(tiny_daemon) as client:
        stream = client.call(GENERATE, b"", [("x-request-id", "mine")], end=False)
        for byte in PROMPT:
            client.send(DataFrame(stream, bytes([byte])).serialize())
        client.send(DataFrame(stream, flags=["END_STREAM"]).serialize())
        reply = client.wait(stream)
        assert (reply.headers["grpc-status"], reply.headers["x-request-id"]) == ("0", "mine")
