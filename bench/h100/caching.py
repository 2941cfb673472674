"""Rows for the prefix cache: what a hit in each tier gains, and what caching costs when nothing repeats."""

import os
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.h100.geometry import kv_bytes
from bench.h100.lab import LLAMA, POLL_SECONDS, Lab, Load, Result
from support.daemon import Daemon

QUESTION = Load(1, 16, 1)
STALL_SECONDS = 3
READERS = 8


def first_token(lab: Lab, daemon: Daemon, seed: int, cached: bool) -> float:
    """Milliseconds for the prefix of this seed and a short question."""
    prefix = lab.sizes.prefix_tokens
    run = lab.bench(daemon, *QUESTION.flags(), "--random-prefix-len", prefix, "--seed", seed)
    if (run["total_cached_tokens"] < prefix) if cached else run["total_cached_tokens"]:
        raise RuntimeError(f"{run['total_cached_tokens']} of the prefix's {prefix} tokens came from the cache")
    return float(run["median_ttft_ms"])


def compare(cold: list[float], hits: list[float]) -> Result:
    cold_ms, hit_ms = statistics.median(cold), statistics.median(hits)
    return {"times_sooner": cold_ms / hit_ms, "cold_ms": cold_ms, "hit_ms": hit_ms, "hit_samples": hits}


def prefix_in_pool(lab: Lab) -> Result:
    daemon, seeds = lab.shared_daemon(), [lab.serial() for _ in range(lab.sizes.repeats)]
    cold = [first_token(lab, daemon, seed, cached=False) for seed in seeds]
    return compare(cold, [first_token(lab, daemon, seed, cached=True) for seed in seeds])


class TwoPrefixes:
    """On a daemon whose pool holds one prefix, each of two pushes the other out to the tier."""

    def __init__(self, lab: Lab, daemon: Daemon) -> None:
        self._lab, self._daemon, self._seeds = lab, daemon, [lab.serial(), lab.serial()]
        self._pages = lab.sizes.prefix_tokens // lab.sizes.page_tokens
        self.cold_ms = []
        for seed in self._seeds:
            self._wait_for_saving()
            self.cold_ms.append(first_token(lab, daemon, seed, cached=False))
        self._wait_for_saving()

    @staticmethod
    def pool_flags(lab: Lab) -> list[object]:
        room = lab.sizes.prefix_tokens + max(lab.sizes.page_tokens, 2 * QUESTION.input_len)
        return ["--block-size", lab.sizes.page_tokens, "--kv-cache-tokens", room]

    def _count(self, what: str) -> float:
        return self._daemon.metrics()[f"paged:kv_tier_{what}_pages_total"]

    def _wait_for_saving(self) -> None:
        """Until all pages so far, those of the daemon's warm-up included, are in the tier."""
        wanted = 2 * (self._lab.sizes.batch.input_len // self._lab.sizes.page_tokens) + len(self.cold_ms) * self._pages
        saved, changed = 0.0, time.monotonic()
        while saved < wanted and time.monotonic() < changed + STALL_SECONDS:
            time.sleep(POLL_SECONDS)
            if (now := self._count("saved")) != saved:
                saved, changed = now, time.monotonic()

    def restore_ms(self) -> float:
        before = self._count("restored")
        ms = first_token(self._lab, self._daemon, self._seeds[0], cached=True)
        self._seeds.reverse()
        if (restored := self._count("restored") - before) < 0.9 * self._pages:
            raise RuntimeError(f"only {restored:.0f} of the prefix's {self._pages} pages came from the tier")
        return ms


def prefix_bytes(lab: Lab) -> int:
    return kv_bytes(lab.config(LLAMA), lab.sizes.prefix_tokens)


def prefix_in_host(lab: Lab) -> Result:
    tier = ["--kv-host-gib", 2.5 * prefix_bytes(lab) / 2**30]
    with lab.serve_dummy(LLAMA, *TwoPrefixes.pool_flags(lab), *tier) as daemon:
        prefixes = TwoPrefixes(lab, daemon)
        hits = [prefixes.restore_ms() for _ in range(lab.sizes.repeats)]
    return compare(prefixes.cold_ms, hits) | {"prefix_gb": prefix_bytes(lab) / 1e9}


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def prefix_on_disk(lab: Lab) -> Result:
    """The disk's speed is that of plain reads of the same files, out of the page cache as they are for the daemon."""
    folder = lab.scratch / "kv"
    with (
        lab.serve_dummy(LLAMA, *TwoPrefixes.pool_flags(lab), "--kv-disk-dir", folder) as daemon,
        ThreadPoolExecutor(READERS) as pool,
    ):
        prefixes = TwoPrefixes(lab, daemon)
        page_cache_ms = prefixes.restore_ms()
        files = [path for path in folder.rglob("*") if path.is_file()]
        list(pool.map(drop_from_page_cache, files))
        result = compare(prefixes.cold_ms, [prefixes.restore_ms()])
        list(pool.map(drop_from_page_cache, files))
        started = time.perf_counter()
        size = sum(pool.map(lambda path: len(path.read_bytes()), files[::2]))
        disk_gb_s = size / 1e9 / (time.perf_counter() - started)
    shutil.rmtree(folder)
    gb = prefix_bytes(lab) / 1e9
    return result | {
        "page_cache_hit_ms": page_cache_ms,
        "prefix_gb": gb,
        "disk_gb_s": disk_gb_s,
        "break_even_gb_s": gb / (result["cold_ms"] / 1e3),
    }


def caching_cost(lab: Lab) -> Result:
    """Two daemons take turns. Their pools hold one run, so that the one which caches also has to evict."""
    load = lab.sizes.unrepeated
    pool = ["--kv-cache-tokens", load.streams * (load.input_len + load.output_len + lab.sizes.page_tokens)]
    rates: dict[str, list[float]] = {"on": [], "off": []}
    with lab.serve_dummy(LLAMA, *pool) as on, lab.serve_dummy(LLAMA, *pool, "--no-enable-prefix-caching") as off:
        turns = [("on", on), ("off", off)]
        for _ in range(lab.sizes.repeats):
            for name, daemon in turns:
                rates[name].append(lab.bench(daemon, *load.flags())["output_throughput"])
            turns.reverse()
    return {"percent": 100 * (1 - statistics.median(rates["on"]) / statistics.median(rates["off"])), "tokens_s": rates}
