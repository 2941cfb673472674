"""The manual's example, built against the shared library and the public header alone."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def example(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    shutil.copy(ROOT / "client/paged_client.h", folder)
    source = re.search(r"```c\n(.*?)```", (ROOT / "docs/c-client.md").read_text(), re.DOTALL)[1]
    (folder / "example.c").write_text(source)
    sanitizers = re.search(r"PAGED_SANITIZE:\w+=(.*)", (build_dir / "CMakeCache.txt").read_text())[1]
    flags = [
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-Wpedantic",
        "-Werror",
        *([f"-fsanitize={sanitizers}"] if sanitizers else []),
    ]
    libraries = [f"-L{build_dir}/bin", f"-Wl,-rpath,{build_dir}/bin", "-lpaged_client"]
    subprocess.run(["cc", *flags, "-I.", "example.c", *libraries, "-o", "example"], cwd=folder, check=True)
    return lambda url: subprocess.run([folder / "example", url], capture_output=True, text=True, timeout=60)


def test_the_example_streams(example, scripted):
    result = example(scripted.url)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == "scripted says:\nre: Why is the sky blue?\n(3 tokens, stop)\n"


def test_the_example_reports_a_failure(example, refusing_address):
    result = example(refusing_address)
    assert (result.returncode, result.stderr) == (1, f"cannot connect to {refusing_address}: Connection refused\n")


def test_only_the_header_s_functions_are_exported(build_dir):
    table = subprocess.check_output(["nm", "-D", "--defined-only", build_dir / "bin/libpaged_client.so"], text=True)
    declared = re.findall(r"^PD_CLIENT_API .*?(\w+)\(", (ROOT / "client/paged_client.h").read_text(), re.MULTILINE)
    assert {line.split()[-1] for line in table.splitlines()} == set(declared)
