"""`cmake --install`, with the tree moved afterwards."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from support.daemon import Daemon
from support.openai_http import COMPLETIONS, whole

CONSUMER = Path(__file__).with_name("consumer")
EXAMPLE_SAYS = "token 3: O 1.50, dV 0.25"
# Stand-ins for the driver and the module, which show who found the module where there is no GPU.
LOUD_MODULE = "#include <unistd.h>\n__attribute__((constructor)) static void leave(void) { _exit(42); }\n"


@pytest.fixture(scope="module")
def prefix(plain_build, tool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    tool("cmake", "--install", plain_build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture(scope="module")
def daemon(prefix, tiny_model):
    flags = ["--load-format=dummy", "--device=cpu", "--served-model-name=tiny"]
    with Daemon(prefix, [tiny_model, *flags], prefix.parent / "log") as daemon:
        yield daemon


@pytest.fixture(scope="module")
def consumers(prefix, tool):
    build = prefix.parent / "consumer"
    tool("cmake", "-S", CONSUMER, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    tool("cmake", "--build", build)
    return [build / "with_shared", build / "with_static"]


def test_it_serves(daemon):
    assert whole(daemon, COMPLETIONS, prompt="a", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    assert daemon.get("/").status == 200


def test_the_rest_is_in_place(prefix):
    names = ["share/man/man1/paged.1", "share/bash-completion/completions/paged", "share/zsh/vendor-completions/_paged"]
    names += ["share/paged/proto/paged/v1/inference.proto", "lib/systemd/system/paged.service"]
    names += ["share/doc/paged/docs/deploy.md", "share/doc/paged/deploy/haproxy.cfg"]
    assert [name for name in names if not (prefix / name).is_file() or not (prefix / name).stat().st_size] == []


def test_a_cmake_project_links_both_libraries(consumers, daemon, tool):
    assert [tool(program, daemon.url) for program in consumers] == ["tiny\n3.000\n"] * 2
    assert EXAMPLE_SAYS in tool(consumers[0].with_name("example"))


def test_pkg_config_does_too(prefix, daemon, tool, tmp_path):
    (tmp_path / "prefix").symlink_to(prefix)  # pkg-config's output cannot be split where a path has a space
    (folder,) = (tmp_path / "prefix").glob("lib*/pkgconfig")
    env = os.environ | {"PKG_CONFIG_PATH": str(folder), "LD_LIBRARY_PATH": str(folder.parent)}
    flags = tool("pkg-config", "--cflags", "--libs", "paged-client", "paged-attention", env=env).split()
    tool("cc", CONSUMER.parents[2] / "examples/attention.c", *flags, "-o", tmp_path / "example")
    assert EXAMPLE_SAYS in tool(tmp_path / "example", env=env)
    tool("cc", CONSUMER / "main.c", *flags, "-o", tmp_path / "main")
    assert tool(tmp_path / "main", daemon.url, env=env) == "tiny\n3.000\n"
    flags = tool("pkg-config", "--static", "--cflags", "--libs", "paged-attention", env=env).split()
    flags = [flag.replace("-lpaged_attention", "-l:libpaged_attention.a") for flag in flags]
    tool("cc", CONSUMER.parents[2] / "examples/attention.c", *flags, "-o", tmp_path / "static")
    assert EXAMPLE_SAYS in tool(tmp_path / "static")


def test_program_and_libraries_find_the_cuda_module(prefix, consumers, daemon, tiny_model, tool, tmp_path):
    module = next(prefix.glob("lib*/pkgconfig")).with_name("paged") / "paged-cuda.so"
    module.parent.mkdir(exist_ok=True)
    tool("cc", "-shared", "-fPIC", "-xc", "-", "-o", module, input=LOUD_MODULE)
    tool("cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1", input="int driver;")
    commands = [[prefix / "bin/paged", "serve", tiny_model, "--port=0", "--load-format=dummy", "--device=cuda"]]
    commands += [[program, daemon.url, "cuda"] for program in consumers]
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert [subprocess.run(command, env=env, timeout=60, check=False).returncode for command in commands] == [42] * 3


def test_no_run_path_means_the_current_folder(plain_build, tool):
    for path in (plain_build / "bin").iterdir():
        for run_path in re.findall(r"R(?:UN)?PATH.*\[(.*)\]", tool("readelf", "--dynamic", path)):
            assert all(run_path.split(":")), path


def test_systemd_accepts_the_unit(prefix, tool, tmp_path):
    unit = (prefix / "lib/systemd/system/paged.service").read_text()
    (tmp_path / "paged.service").write_text(unit.replace("ExecStart=paged", f'ExecStart="{prefix}/bin/paged"'))
    tool("systemd-analyze", "verify", "--man=no", "--recursive-errors=no", tmp_path / "paged.service")
