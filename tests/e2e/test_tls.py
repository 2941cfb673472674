"""TLS on the one port, against grpcio, curl, Python's ssl and our own client."""

import json
import random
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.tiny_model import write_tiny_model
from support.wire import ENDLESS, LONG_CONTEXT, Http1, wait_for_requests

GREEDY = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True}


def make_certificate(folder, name):
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -addext subjectAltName=IP:127.0.0.1"
    files = ["-subj", f"/CN={name}", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    return certificate, key


@pytest.fixture(scope="module")
def identity(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"), "daemon")


@pytest.fixture(scope="module")
def daemon(module_serve, identity, tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp("model"), max_position_embeddings=LONG_CONTEXT)
    tls = ["--ssl-certfile", identity[0], "--ssl-keyfile", identity[1]]
    return module_serve(model, "--load-format=dummy", "--header-timeout=2", *tls)


def test_grpc_and_http_give_the_same_tokens(daemon):
    reply = daemon.post("/v1/completions", GREEDY | {"return_token_ids": True}).json()
    assert len(reply["choices"][0]["token_ids"]) == 8
    assert daemon.generate(**GREEDY).token_ids == reply["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    ("flags", "version"),
    [("--http2", "2"), ("--http1.1", "1.1"), ("--no-alpn", "1.1"), ("--http1.0", "1.1"), ("--tls-max 1.2", "2")],
)
def test_curl_negotiates(daemon, identity, flags, version):
    command = ["curl", "-sSf", "--noproxy", "*", "--cacert", identity[0], "-w", "\n%{http_version}", *flags.split()]
    body = json.dumps(GREEDY | {"stream": True})
    output = subprocess.check_output([*command, "-d", body, f"{daemon.url}/v1/completions"], text=True)
    assert output.endswith(f"data: [DONE]\n\n\n{version}")


def test_megabytes_pass_both_ways_to_a_slow_reader_and_end_cleanly(daemon):
    text = "".join(random.Random(0).choices("abcdefgh ", k=300_000))
    with Http1(daemon, receive_buffer=4096) as client:
        client.post("/tokenize", {"prompt": text}, "Connection: close")
        assert client.read().json()["tokens"] == list(text.encode())
        assert client.rest() == b""  # raises without close_notify


def test_a_client_that_leaves_frees_its_pages(daemon):
    with Http1(daemon) as client:
        client.post("/v1/completions", {"prompt": "a", **ENDLESS})
        wait_for_requests(daemon, 1)
    wait_for_requests(daemon, 0)


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"GET /health HTTP/1.1\r\n\r\n", b"use https://"),
        (b"\x16\x03\x01\x00\x04\xff\0\0\0", b"\x15\x03"),
        (b"\x16", b""),
    ],
    ids=["plain", "damaged", "unfinished"],
)
def test_what_is_no_handshake_loses_its_connection(daemon, sent, answer):
    with socket.create_connection((daemon.host, daemon.port), timeout=20) as client, client.makefile("rb") as replies:
        client.sendall(sent)
        assert answer in replies.read()
    assert daemon.get("/health").status == 200


def test_another_protocol_is_refused(daemon, identity):
    context = ssl.create_default_context(cafile=identity[0])
    context.set_alpn_protocols(["imap"])
    with socket.create_connection((daemon.host, daemon.port)) as client, pytest.raises(ssl.SSLError, match="alert"):
        context.wrap_socket(client, server_hostname=daemon.host)


@pytest.mark.parametrize("scheme", ["https", "grpcs"])
def test_the_commands_connect(daemon, paged, identity, scheme, tmp_path):
    server = ["--url", f"{scheme}://{daemon.address}", "--ca-file", identity[0]]
    assert "ready" in paged("status", *server).stdout
    for command, text in (["generate", "Hi"], ""), (["chat"], "Hi\n"):
        result = paged(*command, *server, "--max-tokens=40", "--ignore-eos", input=text)
        assert result.returncode == 0 and result.stdout.strip(), result.stderr
    paged("bench", *server, "--num-prompts=6", "--input-len=8", "--output-len=5", "--json", tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_text())["total_output_tokens"] == 30


def test_our_client_sends_a_large_request(daemon, paged, identity):
    result = paged("generate", "--url", daemon.url, "--ca-file", identity[0], input="word " * 2_000_000)
    assert "maximum context length" in result.stderr


@pytest.mark.parametrize("command", [["status"], ["generate", "--max-tokens=1", "Hi"]])
def test_our_client_verifies(daemon, tiny_daemon, paged, identity, tmp_path, command):
    stranger, _ = make_certificate(tmp_path, "stranger")
    trusting = {"SSL_CERT_FILE": str(identity[0])}
    assert paged(*command, "--url", daemon.url, env=trusting).returncode == 0
    for url, flags, env, cause in [
        (daemon.url, [], {}, "not trusted"),
        (daemon.url, ["--ca-file", stranger], trusting, "not trusted"),
        (f"https://localhost:{daemon.port}", ["--ca-file", identity[0]], {}, "hostname mismatch"),
        (daemon.url, ["--ca-file", tmp_path / "absent"], {}, "absent: No such file"),
        (f"https://{tiny_daemon.address}", [], {}, tiny_daemon.address),
        (tiny_daemon.url, ["--ca-file", identity[0]], {}, "needs an https://"),
    ]:
        result = paged(*command, "--url", url, *flags, env=env)
        assert result.returncode == 1 and cause in result.stderr, result.stderr


def test_an_address_must_be_in_the_certificate(paged, identity):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*identity)
    with socket.create_server(("127.0.0.2", 0)) as impostor, ThreadPoolExecutor() as pool:
        impostor.settimeout(30)
        url = f"grpcs://127.0.0.2:{impostor.getsockname()[1]}"
        result = pool.submit(paged, "generate", "Hi", "--url", url, "--ca-file", identity[0])
        with impostor.accept()[0] as connection, pytest.raises(ssl.SSLError, match="bad certificate"):
            context.wrap_socket(connection, server_side=True)
        assert "IP address mismatch" in result.result().stderr


def test_one_file_may_hold_certificate_and_key(serve, tiny_model, identity, tmp_path):
    both = tmp_path / "both.pem"
    both.write_text(identity[0].read_text() + identity[1].read_text())
    assert serve(tiny_model, "--load-format=dummy", "--ssl-certfile", both).get("/v1/models").status == 200


def test_bad_files_stop_the_start(paged, tiny_model, identity, tmp_path):
    certificate, key = identity
    _, other_key = make_certificate(tmp_path, "other")
    locked = tmp_path / "locked.key"
    subprocess.run(["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked], check=True)
    for files, cause in [
        ([tmp_path / "absent", key], "absent: No such file"),
        ([key, key], "cannot read a PEM certificate"),
        ([certificate, other_key], "mismatch"),
        ([certificate, locked], "without a password"),
    ]:
        result = paged("serve", tiny_model, "--port=0", "--ssl-certfile", files[0], "--ssl-keyfile", files[1])
        assert result.returncode == 1 and cause in result.stderr, result.stderr
    assert paged("serve", tiny_model, "--ssl-keyfile", key).returncode == 2
