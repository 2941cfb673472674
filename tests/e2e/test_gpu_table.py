"""The script behind the GPU performance table, with a tiny model on the CPU and stand-ins for what needs a GPU."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from bench.h100 import ROOT
from bench.h100.geometry import kv_bytes, step_bytes
from bench.h100.lab import EXPERTS, LLAMA, QWEN, QWEN_FP8
from support.tiny_model import write_tiny_model

OURS = """
scale = 0.5 if "fp8" in sys.argv else 1
for shape, us in {"1x32768": 50, "64x4096": 400, "prompt 8192": 1200}.items():
    emit(shape=shape, us=us * scale, ms=1)
"""
PEERS = """
if sys.argv[1] == "ceilings":
    emit(bench="read", gb_s=2)
    emit(bench="read", gb_s=3)
    emit(bench="transfer", route="pinned to device", gb_s=1)
    time.sleep(600)
if sys.argv[1] == "gemm":
    emit(tokens=1, ms=5)
    emit(tokens=8192, ms=100)
    emit(tokens=8192, ms=50)
if sys.argv[1] == "step":
    for batch, tokens_s in ((1, 10), (1, 30), (1, 20), (64, 900)):
        emit(batch=batch, tokens_s=tokens_s)
if sys.argv[1] == "cudnn":
    emit(shape="1x32768", kernel="a", failed="no plan")
    emit(shape="1x32768", kernel="b", us=40)
    emit(shape="prompt 8192", kernel="b", us=1000)
if sys.argv[1] == "flashinfer":
    emit(shape="1x32768", kernel="c", us=60)
    emit(shape="64x4096", kernel="c", us=390)
"""


def write_program(path, body):
    path.parent.mkdir(exist_ok=True)
    emit = "def emit(**line):\n    print(json.dumps(line), flush=True)"
    path.write_text(f"#!{sys.executable}\nimport json, sys, time\n{emit}\n{body}")
    path.chmod(0o755)


@pytest.fixture
def table(build_dir, tmp_path, monkeypatch):
    for model in (LLAMA, QWEN, QWEN_FP8, EXPERTS):
        write_tiny_model(tmp_path / model, tokenizer=False)
    rows = "".join(f"2023-11-16 18:15:{second:02}.5,{20 + second},9\n" for second in range(30))
    (tmp_path / "azure-2023-conversation.csv").write_text(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}")
    for name in ("bin", "generated"):
        (tmp_path / name).symlink_to(build_dir / name)
    for name in ("bench_attention", "bench_step"):
        write_program(tmp_path / "bench" / name, OURS)
    for name in ("peers", "paged_attention", "torch", "cudnn", "flashinfer"):
        write_program(tmp_path / "peers" / f"{name}.py", PEERS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "peers"))

    def run(*arguments):
        places = ["--build-dir", tmp_path, "--configs", tmp_path, "--traces", tmp_path, "--peers", tmp_path / "peers"]
        out = tmp_path / "table.json"
        command = [sys.executable, "-m", "bench.h100", *arguments, "--tiny", "--json", out, *places]
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=False)
        result = json.loads(out.read_text())
        if "changes" in result:
            return process, result["turns"], {change["name"]: change for change in result["changes"]}
        return process, result["rows"], {figure["name"]: figure for figure in result["figures"]}

    return run


def test_figures_stand_beside_the_peers_and_limits_of_the_run(table, tmp_path):
    process, rows, figures = table("decode1", "prefill", "attention", "fp8", "steps", "limits", "peers")
    assert process.returncode == 0, process.stdout + process.stderr
    decode = figures["Decode, 1 stream"]
    assert (decode["peer"], decode["peer_name"]) == (30, "PyTorch")
    assert decode["limit"] == pytest.approx(3e9 / rows["decode1"]["result"]["step_bytes"])
    assert decode["target"] == pytest.approx(0.88 * decode["limit"])
    assert figures["First token of 8,192"]["limit"] == 100 + 2 * 1.0
    assert [figures["Attention, 1x32768"][key] for key in ("peer", "peer_name", "met")] == [40, "cuDNN", False]
    assert [figures["Attention, 64x4096"][key] for key in ("peer", "peer_name", "met")] == [390, "FlashInfer", True]
    assert figures["FP8 against bf16, 64x4096"]["value"] == 2

    svg = subprocess.check_output([sys.executable, "-m", "bench.h100.plot", tmp_path / "table.json"], cwd=ROOT)
    assert set(figures) <= set(ElementTree.fromstring(svg).itertext())


def test_a_row_that_fails_or_hangs_loses_no_other(table, tmp_path):
    write_program(tmp_path / "bench/bench_attention", "sys.exit('no device')")
    write_program(tmp_path / "bench/bench_step", "time.sleep(600)")
    process, rows, _ = table("attention", "steps", "gemm", "--row-seconds", "2")
    assert process.returncode == 1
    assert "no device" in rows["attention"]["error"]
    assert "out of time" in rows["steps"]["error"]
    assert rows["gemm"]["result"]["ms"] == {"1": 5, "8192": 100}

    _, merged, _ = table("ceilings", "--merge", tmp_path / "table.json")
    assert set(merged) == {*rows, "ceilings"}


def test_two_builds_take_turns(table, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/bin").symlink_to(tmp_path / "bin")
    write_program(tmp_path / "old/bench/bench_attention", OURS.replace(": 50,", ": 40,").replace(": 400,", ": 800,"))
    process, turns, changes = table("attention", "prefill", "--against", tmp_path / "old")
    assert process.returncode == 0, process.stdout + process.stderr
    assert [len(turns[side]) for side in ("before", "after")] == [2, 2]
    assert [len(changes["First token of 8,192"][side]) for side in ("before", "after")] == [2, 2]
    gains = {name: (change["gain_percent"], change["slipped"]) for name, change in changes.items()}
    assert gains["Attention, 1x32768"] == (-25, True)
    assert gains["Attention, 64x4096"] == (50, False)
    assert gains["Attention, prompt 8192"] == (0, False)


@pytest.mark.full
def test_every_row_runs(table):
    process, rows, figures = table()
    assert process.returncode == 0, process.stdout + process.stderr
    assert {name for name, row in rows.items() if "result" not in row} == {"idle", "speculation"}  # a GPU, a real model
    assert rows["repeats"]["result"]["deterministic"]["distinct"] == 1
    assert all(figure["value"] > 0 for name, figure in figures.items() if "Cost" not in name)
    azure = rows["azure"]["result"]
    assert azure["request_rate"] == pytest.approx(0.7 * azure["saturating_requests_s"])


def test_step_bytes_follow_the_published_sizes(shared_data):
    llama, qwen = (json.loads((shared_data / "configs" / name / "config.json").read_text()) for name in (LLAMA, QWEN))
    assert step_bytes(llama, 0, 0) == 2 * (8_030_261_248 - 128_256 * 4096)
    assert step_bytes(qwen, 0, 0) == pytest.approx(2 * 596_049_920, rel=1e-4)
    assert kv_bytes(llama, 16_384) == 2**31
