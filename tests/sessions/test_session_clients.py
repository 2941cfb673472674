"""The service's own clients: the C library, `paged bench` and the transformers example."""

import json
import signal
import subprocess

import pytest

from support.attention_service import Service
from support.checkpoints import SPECS, write_checkpoint
from support.daemon import wait_until
from support.tiny_model import byte_tokenizer


def test_the_c_client(service, build_dir):
    if service.on_gpu:
        pytest.skip("its stateless call is in float32")
    sessions = service.metric("sessions")
    subprocess.run([build_dir / "tests/client_attention_driver", service.daemon.address], check=True, timeout=120)
    assert service.metric("sessions") == sessions


def bench_flags(service, *more):
    return ["bench", "--attention", "--url", f"grpc://{service.daemon.address}", "--json", "-", *map(str, more)]


def test_bench_sends_each_token_through_every_layer(service, paged):
    keys, sessions = service.metric("keys_total"), service.metric("sessions")
    result = paged(*bench_flags(service, "--num-prompts", 6, "--input-len", 530, "--output-len", 5))
    report = json.loads(result.stdout)
    assert (report["completed"], report["total_input_tokens"], report["total_output_tokens"]) == (6, 6 * 530, 30)
    assert report["p99_ttft_ms"] > 0 and report["backend"] == "attention"
    assert (service.metric("keys_total") - keys, service.metric("sessions")) == (6 * 534 * 3, sessions)
    assert "excludes the sampling flags" in paged(*bench_flags(service, "--temperature", 0)).stderr


def test_bench_counts_a_full_pool_as_a_failure(start, paged):
    service = Service(start("--kv-cache-tokens", 64))
    service.open().run(32)
    result = paged(*bench_flags(service, "--num-prompts", 2, "--input-len", 40, "--output-len", 2))
    assert (json.loads(result.stdout)["failed"], "the KV pool is full" in result.stderr) == (2, True)
    assert service.metric("sessions") == 1


def test_an_interrupted_bench_closes_its_sessions(start, build_dir):
    service = Service(start())
    flags = bench_flags(service, "--num-prompts", 9999, "--max-concurrency", 2, "--input-len", 1, "--output-len", 2000)
    with subprocess.Popen([build_dir / "bin/paged", *flags], stdout=subprocess.DEVNULL) as bench:
        wait_until(lambda: service.metric("pages") > 2, "sessions with pages")
        bench.send_signal(signal.SIGINT)
    assert bench.returncode == 130
    wait_until(lambda: service.metric("sessions") == 0, "the sessions to close")


@pytest.mark.parametrize("name", ["qwen3-window", pytest.param("gemma3-v4", marks=pytest.mark.full)])
def test_the_example_gets_the_tokens_of_transformers(serve, tmp_path, capsys, pytestconfig, name):
    pytest.importorskip("grpc_reflection")
    if pytestconfig.getoption("--device") == "cuda":
        pytest.skip("equal tokens need float32")
    from examples.remote_attention import main

    model = write_checkpoint(SPECS[name], tmp_path)
    (model / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    (model / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    service = Service(serve(model, "--attention-only", "--dtype", "float32", "--kv-cache-tokens", 1024))
    assert main([str(model), "0123456789" * 15, "--address", service.daemon.address, "--max-tokens", "24"]) == 0
    assert "24 tokens, the same as with local attention" in capsys.readouterr().out
    assert (service.metric("keys_total"), service.metric("sessions")) == (3 * (150 + 23), 0)
