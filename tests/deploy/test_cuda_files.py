"""The files of the CUDA image serve on a GPU, with no other CUDA library and none to spare. Run with -s for the size.

They are taken from the folders in $PAGED_TEST_CUDA_LIBRARIES, by default the toolkit's.
"""

import os
import re
import shutil
from pathlib import Path

import pytest

from support.daemon import Daemon
from support.openai_http import COMPLETIONS, whole
from support.tiny_model import write_tiny_model

LISTED = set((Path(__file__).parents[2] / "deploy/cuda-libraries.txt").read_text().split())
NVIDIAS = re.compile(r"/\S*/lib(?:cu[bdfrsp]|nv|nccl)\S*")
DRIVERS = re.compile(r"libcuda\.|libcudadebugger|libnvidia-")
VARIANTS = [[], ["--attention-backend=cudnn"], ["--quantization=fp8", "--kv-cache-dtype=fp8"], ["--deterministic"]]


@pytest.fixture
def prefix(build_dir, pytestconfig, tmp_path):
    if pytestconfig.getoption("--device") != "cuda":
        pytest.skip("needs --device cuda")
    folders = os.environ.get("PAGED_TEST_CUDA_LIBRARIES", "/usr/local/cuda/lib64:/usr/lib/x86_64-linux-gnu").split(":")
    sources = [next(path for folder in folders if (path := Path(folder) / name).exists()) for name in LISTED]
    for folder, files in {
        "bin": [build_dir / "bin/paged"],
        "lib/paged": [build_dir / "bin/paged-cuda.so", *sources],
    }.items():
        (tmp_path / "image" / folder).mkdir(parents=True)
        for path in files:
            shutil.copy(path, tmp_path / "image" / folder)
    yield tmp_path / "image"
    shutil.rmtree(tmp_path / "image")


def test_they_suffice_and_all_are_loaded(prefix, tmp_path):
    model = write_tiny_model(
        tmp_path / "model", hidden_size=1024, num_attention_heads=8, num_key_value_heads=2, head_dim=128
    )
    # The image's library path: its own folder, and the driver's.
    drivers = [
        folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if Path(folder, "libcuda.so.1").exists()
    ]
    env = {
        "LD_LIBRARY_PATH": ":".join([str(prefix / "lib/paged"), *drivers]),
        "HOME": str(tmp_path),
        "PAGED_PLAN_DIR": str(tmp_path / "plans"),
    }
    common = [model, "--load-format=dummy", "--device=cuda", "--kv-cache-tokens=8192", "--max-num-seqs=4"]
    loaded = set()
    for flags in VARIANTS:
        with Daemon(prefix, [*common, "--max-num-batched-tokens=512", *flags], tmp_path / "log", env) as daemon:
            reply = whole(daemon, COMPLETIONS, prompt="a" * 700, n=2, max_tokens=8, ignore_eos=True)
            assert reply["usage"]["completion_tokens"] == 16
            mapped = NVIDIAS.findall(Path(f"/proc/{daemon.process.pid}/maps").read_text())
        mapped = {Path(path) for path in mapped if not DRIVERS.search(path)}
        print(f"\n{flags}: {sorted(map(str, mapped))}")
        loaded |= mapped
    size = sum(path.stat().st_size for path in prefix.rglob("*"))
    print(f"{size / 1e6:.0f} MB")
    assert loaded == {prefix / "lib/paged" / name for name in LISTED}
    assert size < 1.7e9  # the rest of 2 GB is for the base
