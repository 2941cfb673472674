"""Where keys come from, and that neither they nor users' text come out again."""

import contextlib

import grpc
import pytest

from support.wire import Http1


def status_with(daemon, key):
    return daemon.get("/v1/models", {"Authorization": f"Bearer {key}"}).status


def test_a_file_adds_keys(serve, tiny_model, tmp_path):
    (tmp_path / "keys").write_bytes("\ufeffone\r\n\n# team\n\ttwo  \nthree".encode())
    flags = ["--load-format=dummy", "--api-key=given", "--api-key-file", tmp_path / "keys"]
    daemon = serve(tiny_model, *flags, env={"VLLM_API_KEY": "unused"})
    assert {status_with(daemon, key) for key in ("given", "one", "two", "three")} == {200}
    assert {status_with(daemon, key) for key in ("# team", "unused", "")} == {401}
    assert daemon.post("/v1/completions", {"prompt": "a"}, {"Authorization": "Bearer three"}).status == 200


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "no API key"), (b"# a\n\n", "no API key"), ("a".encode("utf-16"), "not UTF-8")],
)
def test_a_file_without_keys_never_opens_the_port(paged, tiny_model, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "keys").write_bytes(content)
    result = paged("serve", tiny_model, "--port=0", "--api-key-file", tmp_path / "keys")
    assert result.returncode == 1 and cause in result.stderr and "listening" not in result.stderr


def test_no_key_or_text_reaches_the_log_or_the_metrics(serve, tiny_model, pb):
    template = "{{ raise_exception(messages[0].content) if messages[1] }}{{ messages[0].content }}"
    flags = ["--load-format=dummy", "--log-level=debug", "--api-key=secret-key", "--chat-template", template]
    daemon = serve(tiny_model, *flags)
    message = {"role": "user", "content": "secret words"}
    extras = {"max_tokens": 2, "stop": ["secret stop"], "cache_salt": "secret salt"}
    requests = [
        {"prompt": "secret prompt", "echo": True},
        {"prompt": "secret " * 1000},
        {"prompt": "secret prompt", "model": "secret model"},
        {"messages": [message]},
        {"messages": [message, message]},
        {"messages": [{"role": "secret role", "content": "secret"}]},
    ]
    statuses = set()
    for key in ("secret-key", "secret-wrong"):
        headers = {"Authorization": f"Bearer {key}"}
        for request in requests:
            path = "/v1/completions" if "prompt" in request else "/v1/chat/completions"
            body = request | extras | {"user": "secret user", "novelty": "secret value"}
            statuses.add(daemon.post(f"{path}?key=secret", body, headers).status)
            with contextlib.suppress(grpc.RpcError):
                metadata = [("authorization", f"Bearer {key}")]
                list(daemon.inference.Generate(pb.GenerateRequest(**request, **extras), metadata=metadata))
        statuses.add(daemon.post("/v1/completions", b'{"prompt": secret}', headers).status)
    for target in (
        b"/ HTTP/1.1\r\nAuthorization : Bearer secret-key",
        b"http://me:secret@test/ HTTP/1.1",
        b"/?secret x",
    ):
        with Http1(daemon) as client:
            client.send(b"GET " + target + b"\r\n\r\n")
            statuses.add(client.read().status)
    assert statuses == {200, 400, 401, 404}
    assert b"secret" not in daemon.get("/metrics").body
    daemon.stop()
    assert "401 for POST" in daemon.log and "novelty" in daemon.log
    assert "secret" not in daemon.log
