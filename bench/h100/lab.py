"""What the rows share: sizes, model folders, daemons and the load harness."""

import itertools
import json
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.synthetic_tokenizer import write_synthetic_tokenizer
from support.daemon import Daemon

LLAMA, QWEN = "Meta-Llama-3.1-8B", "Qwen3-0.6B"
QWEN_FP8, EXPERTS = "Qwen3-32B-FP8", "Qwen3-30B-A3B"
POLL_SECONDS = 0.02

Result = dict[str, Any]


class Skipped(Exception):
    """The row needs something that this machine lacks."""


@dataclass(frozen=True)
class Load:
    streams: int
    input_len: int
    output_len: int

    def flags(self) -> list[object]:
        return ["--num-prompts", self.streams, "--input-len", self.input_len, "--output-len", self.output_len]


@dataclass(frozen=True)
class Sizes:
    one_stream: Load = Load(1, 896, 256)
    many_streams: Load = Load(64, 896, 256)
    batch: Load = Load(256, 512, 128)
    sampling: Load = Load(256, 64, 256)
    crowd: Load = Load(1000, 128, 64)
    unrepeated: Load = Load(128, 512, 128)
    repeated: Load = Load(1, 1010, 32)  # it crosses a page and a span of keys while it decodes
    n_repeats: int = 1000
    prompt_tokens: int = 8192
    n_prompts: int = 7
    prefix_tokens: int = 16384
    page_tokens: int = 64
    trace_rows: int = 1000
    repeats: int = 3


TINY_SIZES = Sizes(
    one_stream=Load(1, 32, 1000),
    many_streams=Load(4, 32, 500),
    batch=Load(8, 32, 8),
    sampling=Load(16, 8, 600),
    crowd=Load(50, 8, 32),
    unrepeated=Load(4, 128, 8),
    repeated=Load(1, 60, 8),
    n_repeats=40,
    prompt_tokens=256,
    n_prompts=3,
    prefix_tokens=768,
    page_tokens=2,  # for more pages in a prefix than the disk tier stages in host memory
    trace_rows=20,
    repeats=1,
)


@dataclass(frozen=True)
class Settings:
    build_dir: Path
    configs: Path
    traces: Path
    peers: Path
    protocol: str
    device: str
    serve_flags: list[str]
    azure_rate: float | None
    transcripts: Path | None
    sizes: Sizes


@contextmanager
def child(*command: object, **streams: Any) -> Iterator["subprocess.Popen[str]"]:
    """A process that does not outlive the block."""
    with subprocess.Popen([str(part) for part in command], stdin=subprocess.DEVNULL, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


class Lab:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self.settings, self.sizes, self.scratch = settings, settings.sizes, scratch
        self.paged = settings.build_dir / "bin/paged"
        self.warnings: list[str] = []
        self.last_daemon: Daemon | None = None
        self._serials = itertools.count(1)
        self._shared: Daemon | None = None
        self._shared_scope = ExitStack()

    def measure_build(self, build_dir: Path) -> None:
        """The load still comes from the first build's `paged bench`."""
        self.free_device()
        self.settings = replace(self.settings, build_dir=build_dir)

    def serial(self) -> int:
        """As a seed, it gives prompts that no daemon has seen."""
        return next(self._serials)

    def config(self, model: str) -> Result:
        path = self.settings.configs / model / "config.json"
        if not path.is_file():
            raise Skipped(f"{path} is missing; see --configs")
        config: Result = json.loads(path.read_text())
        return config

    def folder(self, model: str) -> Path:
        """The model's geometry with a generated tokenizer of its size."""
        folder, config = self.scratch / model, self.config(model)
        if not (folder / "config.json").exists():
            write_synthetic_tokenizer(folder, config["vocab_size"])
            (folder / "config.json").write_text(json.dumps(config))
        return folder

    @contextmanager
    def serve(self, folder: Path, *flags: object, env: Mapping[str, str] | None = None) -> Iterator[Daemon]:
        self.free_device()
        arguments = [folder, "--device", self.settings.device, *self.settings.serve_flags, *flags]
        daemon = Daemon(self.settings.build_dir, arguments, self.scratch / f"daemon-{self.serial()}.log", env)
        self.last_daemon = daemon
        try:
            yield daemon
        finally:
            daemon.kill()

    @contextmanager
    def serve_dummy(self, model: str, *flags: object) -> Iterator[Daemon]:
        with self.serve(self.folder(model), "--load-format", "dummy", *flags) as daemon:
            self.bench(daemon, *Load(2, self.sizes.batch.input_len, 4).flags())  # first calls into libraries are slow
            yield daemon

    def shared_daemon(self) -> Daemon:
        """The large model with default flags, kept from row to row."""
        if self._shared is None:
            self._shared = self._shared_scope.enter_context(self.serve_dummy(LLAMA))
        self.last_daemon = self._shared
        return self._shared

    def free_device(self) -> None:
        if self._shared is not None:
            self._shared = None
            self._shared_scope.close()

    def bench(self, daemon: Daemon, *flags: object, meanwhile: Callable[[], None] | None = None) -> Result:
        """Greedy, with new prompts, unless the flags say otherwise. `meanwhile` is polled during the run."""
        seed = self.serial()
        out, log = self.scratch / f"bench-{seed}.json", self.scratch / f"bench-{seed}.log"
        url = f"{self.settings.protocol}://{daemon.address}"
        command = [self.paged, "bench", "--url", url, "--temperature", 0, "--seed", seed, "--json", out, *flags]
        with log.open("w") as stream, child(*command, stdout=subprocess.DEVNULL, stderr=stream) as process:
            while meanwhile and process.poll() is None:
                meanwhile()
                time.sleep(POLL_SECONDS)
            process.wait()
        result: Result = json.loads(out.read_text()) if out.exists() else {}
        if not result or result["completed"] != result["num_prompts"]:
            raise RuntimeError(f"paged bench: {log.read_text().strip()}")
        self.warnings += result["warnings"]
        return result

    def json_lines(
        self, *command: object, until: Callable[[Result], bool] | None = None, beside_daemon: bool = False
    ) -> list[Result]:
        """Runs a program, and ends it once `until` has seen the last line that the table needs."""
        if not beside_daemon:
            self.free_device()
        lines: list[Result] = []
        log = self.scratch / f"program-{self.serial()}.log"
        with log.open("w") as stream, child(*command, stdout=subprocess.PIPE, stderr=stream) as process:
            for line in process.stdout or ():
                if line.startswith("{"):
                    lines.append(json.loads(line))
                    if until and until(lines[-1]):
                        return lines
            if process.wait():
                raise RuntimeError(f"exit code {process.returncode}: {log.read_text(errors='replace')[-1000:]}")
        return lines
