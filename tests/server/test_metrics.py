"""/metrics, read by Prometheus's own tools."""

import re
import shutil
import subprocess
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.daemon import wait_until
from support.openai_http import COMPLETIONS, whole
from support.tiny_model import write_tiny_model
from support.wire import ENDLESS, LONG_CONTEXT

NAME = 'odd "model"\\\nname'
KINDS = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc cache_config_info",
    "counter": "num_preemptions prompt_tokens generation_tokens prefix_cache_queries prefix_cache_hits "
    "spec_decode_num_draft_tokens spec_decode_num_accepted_tokens request_success",
    "histogram": "time_to_first_token_seconds inter_token_latency_seconds e2e_request_latency_seconds",
}


@pytest.fixture(scope="module")
def daemon(module_serve, tiny_model):
    flags = ("--load-format", "dummy", "--kv-cache-tokens", 8192, "--block-size", 64, "--served-model-name", NAME)
    return module_serve(tiny_model, *flags)


def families(daemon):
    return {family.name: family for family in text_string_to_metric_families(daemon.get("/metrics").body.decode())}


def counts_by(daemon, family, label):
    return {sample.labels[label]: sample.value for sample in families(daemon)[family].samples}


def test_names_kinds_and_labels_are_vllms(daemon):
    found = families(daemon)
    for kind, names in KINDS.items():
        assert {found[f"vllm:{name}"].type for name in names.split()} == {kind}
    assert {sample.labels["model_name"] for family in found.values() for sample in family.samples} == {NAME}
    labels = found["vllm:cache_config_info"].samples[0].labels
    assert (labels["block_size"], labels["num_gpu_blocks"]) == ("64", "128")
    bounds = [sample.labels.get("le") for sample in found["vllm:time_to_first_token_seconds"].samples]
    assert {"0.001", "1.0", "2560.0", "+Inf"} <= set(bounds)


def test_every_metric_is_in_the_manual(daemon):
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    names = re.findall(r"^# TYPE (\S+)", daemon.get("/metrics").body.decode(), re.MULTILINE)
    assert names
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_counters_agree_with_the_replies(daemon):
    before = daemon.metrics()
    for _ in range(2):
        whole(daemon, COMPLETIONS, prompt="a" * 100, n=2, max_tokens=5, ignore_eos=True)
    whole(daemon, COMPLETIONS, prompt="b", logit_bias={"120": 100}, stop="xxx")
    wait_until(lambda: not daemon.metrics()["vllm:kv_cache_usage_perc"], "the pages to be released")
    after = daemon.metrics()
    expected = {
        "vllm:prompt_tokens_total": 201,
        "vllm:generation_tokens_total": 23,
        "vllm:prefix_cache_queries_total": 201,
        "vllm:prefix_cache_hits_total": 64,
        "vllm:request_success_total": 5,
        "vllm:time_to_first_token_seconds_count": 5,
        "vllm:inter_token_latency_seconds_count": 18,
        "vllm:e2e_request_latency_seconds_count": 5,
        "vllm:request_generation_tokens_sum": 23,
        "paged:kv_pages": 0,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    assert 0 < after["vllm:time_to_first_token_seconds_sum"] <= after["vllm:e2e_request_latency_seconds_sum"]

    found = families(daemon)
    reasons = counts_by(daemon, "vllm:request_success", "finished_reason")
    assert reasons == {"stop": 1, "length": 4, "abort": 0, "error": 0}
    buckets = {sample.labels.get("le"): sample.value for sample in found["vllm:request_generation_tokens"].samples}
    assert [buckets[bound] for bound in ("2.0", "5.0", "2000.0", "+Inf")] == [0, 5, 5, 5]


def test_refusals_are_counted_by_reason(serve, tiny_model, pb):
    flags = ("--load-format", "dummy", "--api-key", "k", "--max-num-seqs", 1, "--max-queued-requests", 0)
    daemon, key = serve(tiny_model, *flags), {"authorization": "Bearer k"}

    def call(headers, **fields):
        return daemon.inference.Generate(pb.GenerateRequest(prompt="a", **fields), metadata=list(headers.items()))

    def refuse(headers, **fields):
        with pytest.raises(grpc.RpcError):
            list(call(headers, **fields))
        return daemon.post(COMPLETIONS, {"prompt": "a"} | fields, headers).status

    assert [refuse({}), refuse(key, temperature=-1), refuse(key, top_p=2)] == [401, 400, 400]
    assert daemon.post(COMPLETIONS, {"prompt": "a", "max_tokens": 1}, key).status == 200
    endless = call(key, n=128, max_tokens=4000, ignore_eos=True)
    next(endless)
    assert refuse(key) == 429
    assert counts_by(daemon, "paged:refused_requests", "reason") == {"key": 2, "invalid": 4, "overload": 2}


def test_a_late_or_partial_refusal_is_no_failure(serve, tmp_path, pb):
    model = write_tiny_model(tmp_path / "model", max_position_embeddings=LONG_CONTEXT)
    flags = ("--max-num-seqs", 1, "--max-queued-requests", 2, "--queue-timeout", 0.2)
    daemon = serve(model, "--load-format", "dummy", *flags)
    endless = daemon.inference.Generate(pb.GenerateRequest(prompt="a", **ENDLESS))
    next(endless)
    assert b"the queue is full" in daemon.post(COMPLETIONS, {"prompt": ["a"] * 3}).body
    for stream in (False, True):
        assert b"waited in the queue" in daemon.post(COMPLETIONS, {"prompt": "a", "stream": stream}).body
    assert counts_by(daemon, "paged:refused_requests", "reason")["overload"] == 3
    outcomes = counts_by(daemon, "vllm:request_success", "finished_reason")
    assert (outcomes["error"], outcomes["abort"]) == (0, 0)


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH; ./dev pytest fetches it")
def test_promtool_objects_only_to_the_colon(daemon):
    page = daemon.get("/metrics").body.replace(b"vllm:", b"vllm_").replace(b"paged:", b"paged_")
    result = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True, check=False)
    assert (result.returncode, result.stderr) == (0, b"")
