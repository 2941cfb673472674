"""The CPU image, built by buildah on a bare Debian, and run as its configuration says. Run with -s for its size."""

import json
import os
from pathlib import Path

import pytest

from support.daemon import Daemon
from support.debian_root import HUB_VARIABLES, Root, debian_archive
from support.openai_http import CHAT, whole

pytestmark = pytest.mark.full
CHECKOUT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"


@pytest.fixture(scope="module")
def buildah(plain_build, tool, tmp_path_factory):
    store = tmp_path_factory.mktemp("images")

    def run(*words):
        return tool(
            "buildah", "--root", store / "root", "--runroot", store / "run", "--storage-driver=vfs", *words
        ).strip()

    yield run
    run("rm", "--all")
    run("rmi", "--all", "--force")


@pytest.fixture(scope="module")
def image(buildah):
    archive = debian_archive()
    base = buildah("from", "scratch")
    buildah("add", base, archive, "/")
    buildah("commit", "--rm", base, "base")
    options = ["--isolation=chroot", "--pull-never", "--format=docker", "--build-arg=BASE=localhost/base"]
    buildah("bud", *options, "--file", CHECKOUT / "deploy/Dockerfile", "--target=cpu", "--tag=paged", CHECKOUT)
    return "localhost/paged"


def test_it_adds_under_30_mb_to_its_base(buildah, image):
    def layers(name):
        manifest = json.loads(json.loads(buildah("inspect", "--type=image", name))["Manifest"])
        return sum(layer["size"] for layer in manifest["layers"])  # not compressed, in this store

    added, base = layers(image) - layers("base"), layers("base")
    print(f"\nthe image adds {added / 1e6:.1f} MB to a base of {base / 1e6:.1f} MB")
    assert 3e6 < added < 30e6


def test_it_pulls_a_model_and_answers_without_root_or_a_writable_system(buildah, image, tool, tmp_path):
    config = json.loads(buildah("inspect", "--type=image", image))["Docker"]["config"]
    folder = Path(buildah("mount", buildah("from", "--pull-never", image)))
    assert (folder / AUTHORITIES.lstrip("/")).stat().st_size > 100_000
    assert list(config["Volumes"]) == ["/data"]
    tool("cp", "--archive", folder / "data", tmp_path / "data")  # as an engine fills a new volume
    # This machine's authorities, since a company's network may have its own.
    volumes = {"/data": tmp_path / "data", AUTHORITIES: Path(os.environ.get("SSL_CERT_FILE", AUTHORITIES))}
    env = dict(pair.split("=", 1) for pair in config["Env"]) | HUB_VARIABLES
    root = Root(folder, config["User"], read_only=True, env=env, volumes=volumes)
    assert root.run("id -u") == "10001\n"
    assert "Read-only" in root.attempt("touch /tmp/file").stderr

    kind, health_check = config["Healthcheck"]["Test"]
    assert kind == "CMD-SHELL"
    with Daemon(root.as_build_dir(tmp_path / "outside", *config["Entrypoint"]), [MODEL], tmp_path / "log") as daemon:
        assert "listening on 0.0.0.0:" in daemon.log
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        assert (
            "Paris"
            in whole(daemon, CHAT, messages=messages, temperature=0, max_tokens=20)["choices"][0]["message"]["content"]
        )
        health_check = f"export PAGED_PORT={daemon.port}; {health_check}"
        root.run(health_check)
    assert root.attempt(health_check).returncode == 1
    assert list((tmp_path / "data").glob("huggingface/hub/*/snapshots/*/model.safetensors"))
