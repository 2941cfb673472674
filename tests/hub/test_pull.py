"""`paged pull` against a hub on loopback, with huggingface_hub as the reference for the cache."""

import json
import os
import random
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mock_hub import MODEL, MockHub, tag_of

from support.daemon import wait_until
from support.terminal import Terminal

WEIGHTS = "model.safetensors"
NEEDED = {"config.json": b"{}", "tokenizer.json": b"[1]" * 99, WEIGHTS: random.Random(0).randbytes(300_000)}
UNNEEDED = {"README.md": b"hello", "pytorch_model.bin": b"pickle", "consolidated.safetensors": b"again"}


def content_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if not path.is_dir()}


@pytest.fixture
def hub():
    with MockHub() as running:
        running.publish(NEEDED | UNNEEDED)
        yield running


@pytest.fixture
def env(hub, tmp_path):
    inherited = {name: "" for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))}
    return inherited | {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.front.url + "/", "no_proxy": "*"}


@pytest.fixture
def pull(paged, env):
    """Returns what the snapshot holds, or with `fails`, the complaint."""

    def run(*flags, model=MODEL, fails=False, **variables):
        result = paged("pull", model, *flags, env=env | variables)
        assert result.returncode == int(fails), result.stderr
        if fails:
            return result.stderr.splitlines()[-1]
        return content_of(Path(result.stdout.rstrip("\n")))

    return run


@pytest.fixture
def repo(tmp_path):
    return tmp_path / "hub/models--acme--tiny"


def test_only_what_is_needed_is_fetched_and_only_once(pull, hub):
    assert pull("--no-weights").keys() == NEEDED.keys() - {WEIGHTS}
    assert pull() == NEEDED
    assert sorted(seen.file for seen in hub.downloads()) == sorted(NEEDED)
    hub.seen.clear()
    assert pull() == NEEDED
    assert [(seen.method, seen.file) for seen in hub.seen] == [("HEAD", "config.json")]


def test_huggingface_hub_reads_our_cache(pull, hub, tmp_path):
    reference = pytest.importorskip("huggingface_hub")
    pull()
    folder = Path(reference.snapshot_download(MODEL, cache_dir=tmp_path / "hub", local_files_only=True))
    assert content_of(folder) == NEEDED
    scan = reference.scan_cache_dir(tmp_path / "hub")
    assert not scan.warnings
    assert [(entry.repo_id, entry.nb_files, list(entry.refs)) for entry in scan.repos] == [(MODEL, 3, ["main"])]
    absent = reference.try_to_load_from_cache(MODEL, "chat_template.jinja", tmp_path / "hub")
    assert absent is reference._CACHED_NO_EXIST


def test_we_read_huggingface_hub_s_cache(pull, hub, tmp_path):
    reference = pytest.importorskip("huggingface_hub")
    hub.store.url = hub.store.url.replace("127.0.0.1", "localhost")  # to it, another port is not another host
    for name in NEEDED:
        reference.hf_hub_download(MODEL, name, cache_dir=tmp_path / "hub", endpoint=hub.front.url, token=False)
    hub.seen.clear()
    assert pull(HF_HUB_OFFLINE="1") == NEEDED
    assert not hub.seen
    hub.publish(NEEDED)
    assert pull() == NEEDED
    assert not hub.downloads()


def test_git_ids_are_checked_at_every_padding_length(pull, hub):
    for size in (0, 46, 47, 48, 55, 56, 57, 110, 111, 119):
        hub.publish({"config.json": b"x" * size})
        assert pull("--no-weights") == {"config.json": b"x" * size}


def index_of(*shards):
    return {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(shards))}).encode()}


def test_shards_come_from_the_index(pull, hub, repo):
    files = {"config.json": b"{}", "a.safetensors": b"a", "b.safetensors": b"b"}
    files |= index_of("a.safetensors", "b.safetensors", "a.safetensors")
    hub.publish(files | UNNEEDED)
    assert pull() == files
    (repo / "blobs" / tag_of("b.safetensors", b"b")).unlink()
    assert "b.safetensors is missing" in pull(fails=True, HF_HUB_OFFLINE="true")
    assert pull() == files


def test_a_template_in_a_folder_is_linked(pull, hub):
    files = NEEDED | {"chat_template.jinja": b"a", "additional_chat_templates/tool_use.jinja": b"b"}
    hub.publish(files)
    assert pull() == files


def test_revisions(pull, hub, repo):
    first = hub.refs["main"]
    changed = NEEDED | {"config.json": b"[]"}
    second = hub.publish(changed, "refs/pr/1")
    assert pull("--revision", first) == NEEDED
    assert not (repo / "refs").exists()
    assert pull("--revision=refs/pr/1") == changed
    assert (repo / "refs/refs/pr/1").read_text() == second
    assert "no revision v9" in pull("--revision=v9", fails=True)


def test_a_renamed_model_is_followed(pull):
    assert pull(model="tiny") == NEEDED


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"HF_HUB_CACHE": "~/a"}, "a"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": "~/b"}, "b/huggingface/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": ""}, ".cache/huggingface/hub"),
    ],
)
def test_the_cache_s_place(pull, tmp_path, variables, place):
    pull(HOME=str(tmp_path), **variables)
    assert (tmp_path / place / "models--acme--tiny/refs/main").exists()


def test_the_token_goes_to_the_hub_alone(pull, hub, tmp_path):
    hub.token = "hf_secret"
    assert "set HF_TOKEN" in pull(fails=True)
    (tmp_path / "token").write_text("hf_secret\n")
    assert "hf_wrong" not in pull(fails=True, HF_TOKEN="hf_wrong")
    assert "control character" in pull(fails=True, HF_TOKEN="a\r\nb: c")
    assert pull() == NEEDED
    assert [seen.authorization for seen in hub.seen if seen.at_store] == [None]


def test_the_cache_stands_in_for_the_hub(pull, hub, refusing_address):
    assert "offline" in pull(fails=True, HF_HUB_OFFLINE="1")
    assert not hub.seen
    pull()
    assert pull(HF_ENDPOINT=f"http://{refusing_address}") == NEEDED
    hub.publish(NEEDED | {"config.json": b"[]", WEIGHTS: b"newer"})
    hub.faults[WEIGHTS] = [403]
    assert pull() == NEEDED
    assert pull(HF_HUB_OFFLINE="1") == NEEDED


def test_a_hub_that_stays_down_is_given_up_on(pull, hub):
    hub.outage = 503
    assert "503" in pull(fails=True)
    assert len(hub.seen) == 4


def test_a_broken_transfer_goes_on_where_it_stopped(pull, hub):
    hub.faults[WEIGHTS] = ["cut", 503, "cut"]
    assert pull() == NEEDED
    ranges = [seen.range for seen in hub.downloads() if seen.file == WEIGHTS]
    assert ranges == [None, "bytes=150000-", "bytes=150000-", "bytes=225000-"]


@pytest.mark.parametrize(
    ("leftover", "fault", "ranges"),
    [
        (NEEDED[WEIGHTS][:1000], None, ["bytes=1000-"]),
        (NEEDED[WEIGHTS][:1000], "whole", ["bytes=1000-"]),
        (NEEDED[WEIGHTS], None, []),
        (NEEDED[WEIGHTS] + b"x", None, [None]),
        (bytes(1000), None, ["bytes=1000-", None]),
    ],
    ids=["part", "range ignored", "all", "too much", "damaged"],
)
def test_an_earlier_run_s_leftover(pull, hub, repo, leftover, fault, ranges):
    (repo / "blobs").mkdir(parents=True)
    (repo / "blobs" / f"{tag_of(WEIGHTS, NEEDED[WEIGHTS])}.incomplete").write_bytes(leftover)
    hub.faults[WEIGHTS] = [fault]
    assert pull() == NEEDED
    assert [seen.range for seen in hub.downloads() if seen.file == WEIGHTS] == ranges


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
@pytest.mark.parametrize(("fault", "complaint"), [("flip", "hash"), ("grow", "more than")])
def test_wrong_content_never_enters_the_cache(pull, hub, repo, name, fault, complaint):
    hub.faults[name] = [fault] * 2
    message = pull(fails=True)
    assert name in message
    assert complaint in message
    assert not list(repo.glob(f"blobs/{tag_of(name, NEEDED[name])}*"))
    assert not (repo / "refs").exists()


def test_two_pulls_download_once(pull, hub, build_dir, env):
    release = threading.Event()
    hub.faults[WEIGHTS] = [lambda: release.wait(60)]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(pull)
        wait_until(lambda: not hub.faults[WEIGHTS], "the first download")
        with Terminal([build_dir / "bin/paged", "pull", MODEL], env) as second:
            second.expect(r"waiting for .*/\.locks/models--acme--tiny/\w{64}\.lock")
            release.set()
            assert second.wait() == 0
        assert first.result() == NEEDED
    assert [seen.file for seen in hub.downloads()].count(WEIGHTS) == 1


def test_a_terminal_gets_a_bar(build_dir, env):
    with Terminal([build_dir / "bin/paged", "pull", MODEL], env) as terminal:
        terminal.expect(r"model\.safetensors +\[#+\] 100% of 300 kB")
        assert terminal.wait() == 0


@pytest.mark.parametrize("shard", ["../../x.safetensors", "/x.safetensors", "..", "", 7])
def test_a_shard_s_name_cannot_leave_the_snapshot(pull, hub, shard):
    hub.publish({"config.json": b"{}"} | index_of(shard))
    assert "not a plain name" in pull(fails=True)


@pytest.mark.parametrize(
    ("header", "value", "complaint"),
    [("ETag", '"../../x"', "ETag"), ("X-Repo-Commit", "../../x", "commit"), ("Location", "file:///x", "https://")],
)
def test_the_hub_s_headers_cannot_leave_the_cache(pull, hub, tmp_path, header, value, complaint):
    hub.overrides = {header: value}
    assert complaint in pull(fails=True)
    assert not list(tmp_path.rglob("x*"))


@pytest.mark.parametrize("model", ["acme/../tiny", "a/b/c", "/no/such", "./tiny", "a--b", "acme/", "a b", "a?b"])
def test_what_cannot_be_an_id_is_not_asked_for(pull, hub, model):
    assert "no such folder" in pull(model=model, fails=True)
    assert "cannot be a revision" in pull("--revision=../x", fails=True)
    assert not hub.seen


def test_what_is_missing_is_named(pull, hub):
    assert "acme/other: neither a folder, nor a model" in pull(model="acme/other", fails=True)
    hub.publish({"config.json": b"{}"} | UNNEEDED)
    assert "neither model.safetensors nor" in pull(fails=True)


def test_tls_is_verified_against_the_named_authority(pull, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with MockHub(tls) as hub:
        hub.publish(NEEDED)
        assert "SSL_CERT_FILE" in pull(fails=True, HF_ENDPOINT=hub.front.url)
        assert pull(HF_ENDPOINT=hub.front.url, SSL_CERT_FILE=str(certificate)) == NEEDED


def test_serve_takes_an_id_and_needs_no_weights_for_dummy_ones(serve, hub, env, tiny_model):
    hub.publish(content_of(tiny_model) | {WEIGHTS: b"unused"})
    daemon = serve(MODEL, "--load-format=dummy", env=env)
    assert daemon.get("/v1/models").json()["data"][0]["id"] == MODEL
    assert len(daemon.generate(prompt="hi", max_tokens=2, ignore_eos=True).token_ids) == 2
    assert WEIGHTS not in [seen.file for seen in hub.seen]


@pytest.mark.full
def test_the_real_hub(paged, tmp_path):
    result = paged("pull", "HuggingFaceTB/SmolLM2-135M-Instruct", "--no-weights", "--download-dir", tmp_path)
    if result.returncode and any(sign in result.stderr for sign in ("resolve host", "offline")):
        pytest.skip("the hub is out of reach")
    assert result.returncode == 0, result.stderr
    folder = Path(result.stdout.rstrip("\n"))
    assert json.loads((folder / "config.json").read_text())["model_type"] == "llama"
    assert len(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]) == 49152
