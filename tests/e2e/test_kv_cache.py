"""No path through the KV cache may change an answer. Each is compared with transformers."""

import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc
import pytest

from support.checkpoints import CONTEXT, SPECS, VOCAB_SIZE, edit_tensors, write_checkpoint
from support.daemon import Generation, wait_until
from support.parity import N_TOP, Reference, continuation_of, continue_greedily, random_prompts

PAGE = 64
N_NEW = 12
SMALL_POOL = ("--kv-cache-tokens", 1024)
POISON = VOCAB_SIZE - 1  # in the Llama checkpoint its embedding is NaN, and it is never the likeliest token


@dataclass
class Model:
    folder: Path
    flags: tuple
    reference: Reference

    def check(self, daemon, prompts, cached_tokens, **fields):
        results = continue_greedily(daemon, prompts, N_NEW, **fields)
        self.reference.check(results)
        if cached_tokens is not None:
            assert sorted(result.cached_tokens for result in results) == cached_tokens
        return results


def poisoned(tensors):
    tensors["model.embed_tokens.weight"][POISON] = float("nan")
    tensors["lm_head.weight"][POISON] = 0
    return tensors


@pytest.fixture(scope="module")
def models(tmp_path_factory, pytestconfig):
    device = pytestconfig.getoption("--device")
    dtype = "bfloat16" if device == "cuda" else "float32"
    loaded = {}
    for name, spec in {"full": "llama-biases", "window": "mistral", "hybrid": "qwen3-window"}.items():
        folder = write_checkpoint(SPECS[spec], tmp_path_factory.mktemp(name), device)
        if name == "full":
            edit_tensors(folder, poisoned)
        loaded[name] = Model(folder, ("--dtype", dtype, "--block-size", PAGE), Reference(folder, dtype, device))
    return loaded


@pytest.fixture
def model(request, models):
    return models[getattr(request, "param", "full")]


@pytest.fixture
def start(serve, model):
    return lambda *flags: serve(model.folder, *model.flags, "--max-num-seqs", 16, *flags)


every_layout = pytest.mark.parametrize("model", ["full", "window", "hybrid"], indirect=True)


def prompts_of(*lengths, seed=0):
    return random_prompts(lengths, POISON, seed)


def metric(daemon, name, label):
    (value,) = [value for series, value in daemon.metrics().items() if series.startswith(name) and label in series]
    return value


def tier_pages(daemon, tier, what):
    return metric(daemon, f"paged:kv_tier_{what}_pages_total", f'tier="{tier}"')


def push_out_of_the_pool(daemon):
    for prompt in prompts_of(900, 900, 900, seed=99):
        daemon.generate(prompt_token_ids=prompt, max_tokens=1)


def entries(folder):
    return sorted((folder / "pages").iterdir())


@every_layout
def test_hits_on_prompts_and_on_generated_tokens(start, model):
    daemon = start()
    shared, *tails = prompts_of(5 * PAGE, 1, 57, 64, 130)
    together = model.check(daemon, [shared + tail for tail in tails], [0, 320, 320, 320])
    model.check(daemon, [shared, shared[:200]], [192, 256])
    model.check(daemon, [together[1].prompt + together[1].tokens + [7]], [384])
    assert daemon.metrics()["vllm:prefix_cache_hits_total"] == 3 * 320 + 192 + 256 + 384


@every_layout
def test_forks(start, model):
    daemon = start("--no-enable-prefix-caching")
    for prompt in prompts_of(3 * PAGE, 3 * PAGE + 1, 3 * PAGE + 30):
        before = daemon.metrics()["paged:computed_tokens_total"]
        fields = {"n": 4, "max_tokens": 40, "temperature": 1, "seed": 1, "ignore_eos": True, "logprobs": N_TOP}
        responses = daemon.generate(prompt_token_ids=prompt, **fields).responses
        choices = [continuation_of(prompt, Generation([r for r in responses if r.index == i])) for i in range(4)]
        assert len({tuple(choice.tokens) for choice in choices}) == 4
        model.reference.check(choices, greedy=False)
        assert daemon.metrics()["paged:computed_tokens_total"] - before == len(prompt) - 1 + 4 * 40


@every_layout
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_restores_what_the_pool_has_evicted(start, model, tier, tmp_path):
    flags = ("--kv-host-gib", 0.25) if tier == "host" else ("--kv-disk-dir", tmp_path)
    daemon = start(*SMALL_POOL, *flags)
    prompts = prompts_of(400)
    model.check(daemon, prompts, [0])
    push_out_of_the_pool(daemon)
    model.check(daemon, prompts * 2, [384, 384])
    assert tier_pages(daemon, tier, "restored") > 0


@every_layout
def test_the_disk_outlives_sigterm(start, model, tmp_path):
    prompts = prompts_of(400, 700)
    for cached, host_flags in ([0, 0], ()), ([384, 640], ("--kv-host-gib", 0.1)), ([384, 640], ()):
        daemon = start("--kv-disk-dir", tmp_path, *host_flags)
        model.check(daemon, prompts, cached)
        daemon.stop()
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))


def freeze_during_a_write(daemon, folder):
    def is_writing():
        return any(".tmp-" in name for name in os.listdir(folder / "pages"))

    if not is_writing():
        return False
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.process.pid, os.WUNTRACED)
    if is_writing():
        return True
    daemon.process.send_signal(signal.SIGCONT)
    return False


def kill_during_a_write(daemon, folder):
    """Returns the prompts that were being computed."""
    for seed in range(1, 200):
        prompts = prompts_of(*[500] * 4, seed=seed)
        requests = [daemon.pb.GenerateRequest(prompt_token_ids=prompt, max_tokens=20) for prompt in prompts]
        streams = [daemon.inference.Generate(request, timeout=300) for request in requests]
        with ThreadPoolExecutor() as pool:
            readers = [pool.submit(list, stream) for stream in streams]
            while not all(reader.done() for reader in readers):
                if freeze_during_a_write(daemon, folder):
                    daemon.kill()
                    return prompts
    pytest.fail("no write was ever seen in progress")


def test_the_disk_outlives_sigkill_during_a_write(start, model, tmp_path):
    daemon = start("--kv-disk-dir", tmp_path)
    written = prompts_of(400)
    model.check(daemon, written, [0])
    wait_until(lambda: tier_pages(daemon, "disk", "saved") == 6, "the first prompt's pages")
    interrupted = kill_during_a_write(daemon, tmp_path)
    assert any(".tmp-" in path.name for path in entries(tmp_path))

    daemon = start("--kv-disk-dir", tmp_path)
    assert not any(".tmp-" in path.name for path in entries(tmp_path))
    model.check(daemon, written, [384])
    model.check(daemon, interrupted, None)
    assert tier_pages(daemon, "disk", "failed") == 0


def test_damaged_entries_are_misses_and_are_replaced(start, model, tmp_path):
    prompts = prompts_of(*[PAGE + 1] * 5)
    daemon = start("--kv-disk-dir", tmp_path)
    model.check(daemon, prompts, [0] * 5)
    daemon.stop()
    intact, flipped, torn, empty, foreign = entries(tmp_path)
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 0x40
    flipped.write_bytes(content)
    os.truncate(torn, len(content) // 2)
    os.truncate(empty, 0)
    shutil.copyfile(intact, foreign)

    for cached, failed in ([0, 0, 0, 0, PAGE], 4), ([PAGE] * 5, 0):
        daemon = start("--kv-disk-dir", tmp_path)
        model.check(daemon, prompts, cached)
        assert tier_pages(daemon, "disk", "failed") == failed
        daemon.stop()


def test_other_weights_get_no_hit(serve, start, model, tmp_path):
    def retrained(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"] *= 1.5
        return tensors

    other = shutil.copytree(model.folder, tmp_path / "other")
    edit_tensors(other, retrained)
    prompts, flags = prompts_of(400), ("--kv-disk-dir", tmp_path / "kv")
    daemon = serve(other, *model.flags, *flags)
    continue_greedily(daemon, prompts, 1)
    daemon.stop()
    assert len(entries(tmp_path / "kv")) == 6
    model.check(start(*flags), prompts, [0])


def test_a_full_disk_turns_the_tier_off(start, model, tmp_path):
    daemon = start("--kv-disk-dir", tmp_path)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (32768, 32768))  # room for the log, but not for a page
    prompts = prompts_of(400)
    model.check(daemon, prompts, [0])
    daemon.wait_for_log("warning: the disk tier is now off")
    model.check(daemon, prompts, [384])
    assert metric(daemon, "paged:kv_tier_enabled", 'tier="disk"') == 0
    daemon.stop()
    assert entries(tmp_path) == []


def test_two_daemons_share_a_folder_and_its_cap(start, model, tmp_path):
    cap_gib = 0.002
    flags = ("--kv-disk-dir", tmp_path, "--kv-disk-gib", cap_gib, *SMALL_POOL)
    daemons = [start(*flags), start(*flags)]
    prompts = prompts_of(*[400] * 8)
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda daemon: continue_greedily(daemon, prompts * 2, N_NEW), daemons)
        model.reference.check([result for each in results for result in each])
    for daemon in daemons:
        daemon.stop()
        assert "tier is now off" not in daemon.log
    last = start(*flags)
    model.check(last, prompts, None)
    last.stop()
    assert 0 < sum(path.stat().st_size for path in entries(tmp_path)) <= cap_gib * 2**30


def test_tenants_and_salts_share_nothing_in_any_tier(start, tmp_path):
    (prompt,) = prompts_of(200)

    def cached(daemon, key, salt=None):
        body = {"prompt": prompt, "max_tokens": 1, "cache_salt": salt}
        response = daemon.post("/v1/completions", body, {"Authorization": f"Bearer {key}"})
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    flags = ("--kv-disk-dir", tmp_path, "--kv-host-gib", 0.1)
    daemon = start(*flags, "--api-key", "one", "--api-key", "two")
    assert [cached(daemon, "one"), cached(daemon, "one"), cached(daemon, "two", "one")] == [0, 192, 0]
    assert [cached(daemon, "one", "x"), cached(daemon, "one", "x"), cached(daemon, "two", "x")] == [0, 192, 0]
    daemon.stop()
    daemon = start(*flags, "--api-key", "two", "--api-key", "one")  # the key decides, not its place
    assert [cached(daemon, "two"), cached(daemon, "one"), cached(daemon, "two", "x")] == [0, 192, 192]


def test_pages_that_a_request_with_nans_has_just_left(start, model):
    daemon = start(*SMALL_POOL)
    (prompt,) = prompts_of(1000)
    for _ in range(2):  # the second must not get past the fault by a hit
        with pytest.raises(grpc.RpcError, match="not finite"):
            daemon.generate(prompt_token_ids=[POISON, *prompt], max_tokens=5)
    model.check(daemon, prompts_of(1, 30, 63, 65, 130, 200, seed=1), [0] * 6)


def test_the_top_of_a_large_pool(serve, model, pytestconfig):
    """On a GPU, a layer's keys alone have more than 2^31 elements. Unused pages are handed out from the lowest up."""
    elements_per_token = 2 * 64
    n_tokens = 2**31 // elements_per_token + 2**17 if pytestconfig.getoption("--device") == "cuda" else 2**13
    daemon = serve(model.folder, *model.flags, "--kv-cache-tokens", n_tokens, "--max-num-seqs", 16)
    (filler,) = prompts_of(CONTEXT - PAGE)
    with ThreadPoolExecutor(16) as pool:
        salts = map(str, range(n_tokens // len(filler) - 1))
        list(pool.map(lambda salt: daemon.generate(prompt_token_ids=filler, max_tokens=1, cache_salt=salt), salts))
    assert metric(daemon, "paged:kv_pages", 'state="free"') * PAGE < 2 * CONTEXT
    prompts = prompts_of(300, 700, seed=1)
    model.check(daemon, prompts, [0, 0])
    model.check(daemon, prompts, [256, 640])
