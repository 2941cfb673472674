"""Reruns the GPU performance table, or some of its rows.

    python -m bench.h100 [ROW...] --json OUT
    python -m bench.h100 [ROW...] --json OUT --against BUILD_DIR

The JSON is rewritten after each row, and a row that fails does not stop the others. The exit code is 1 if a row failed;
a missed target only shows in the table. `python -m bench.h100.plot OUT` draws the result. With --against, two
builds take turns at the rows, and the table gives the change of each figure.
"""

import argparse
import dataclasses
import datetime
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.h100 import ROOT, caching, features, memory, programs, serving
from bench.h100.compare import Change, changes_of, print_changes
from bench.h100.figures import Figure, figures_of, shown
from bench.h100.lab import TINY_SIZES, Lab, Result, Settings, Sizes, Skipped

FORMAT_VERSION = 1
Row = Callable[[Lab], Result]

# In the order of running: first those that share a daemon, and last the peers, which are slow and change least.
OURS: dict[str, Row] = {
    "memory": memory.memory,
    "decode1": serving.decode_one,
    "decode64": serving.decode_many,
    "prefill": serving.prefill,
    "batch": serving.batch,
    "idle": serving.idle,
    "prefix-pool": caching.prefix_in_pool,
    "azure": serving.azure,
    "qwen": serving.decode_small,
    "attention": programs.attention,
    "fp8": programs.attention_fp8,
    "steps": programs.bare_steps,
    "prefix-host": caching.prefix_in_host,
    "prefix-disk": caching.prefix_on_disk,
    "caching-cost": caching.caching_cost,
    "startup": serving.startup,
}
FEATURES: dict[str, Row] = {
    "fp8-weights": features.fp8_weights,
    "deterministic": features.deterministic,
    "repeats": features.repeats,
    "qwen-32b": features.fp8_checkpoint,
    "experts": features.experts,
    "structured": features.structured,
    "speculation": features.speculation,
}
LIMITS: dict[str, Row] = {"ceilings": programs.ceilings, "gemm": programs.gemm}
PEERS: dict[str, Row] = {
    "torch": programs.torch_large,
    "torch-qwen": programs.torch_small,
    "cudnn": programs.cudnn,
    "flashinfer": programs.flashinfer,
}
ROWS = OURS | FEATURES | LIMITS | PEERS
GROUPS = {"ours": OURS, "features": FEATURES, "limits": LIMITS, "peers": PEERS}
COMPARED = ("decode1", "decode64", "prefill", "batch", "idle", "prefix-pool", "qwen", "attention")  # the quick ones


def parse_arguments() -> argparse.Namespace:
    shared = ROOT.parent / "shared"
    names = "\n".join(f"  {group}: {' '.join(rows)}" for group, rows in GROUPS.items())
    parser = argparse.ArgumentParser(
        "python -m bench.h100",
        description=__doc__,
        epilog=f"groups and rows:\n{names}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="rows or groups; by default all")
    add("--skip", nargs="+", default=[], metavar="ROW", help="rows or groups to leave out")
    add("--json", type=Path, required=True, metavar="OUT")
    add("--merge", type=Path, metavar="JSON", help="an earlier result, for the rows that this run leaves out")
    add("--against", type=Path, metavar="BUILD_DIR", help=f"an earlier build; by default for {' '.join(COMPARED)}")
    add("--turns", type=int, default=2, help="that each of the two builds takes, with one sample in each")
    add("--seconds", type=float, default=600, help="for the whole run; rows that do not fit are cut off")
    add("--row-seconds", type=float, default=180, help="for one row")
    add("--build-dir", type=Path, default=ROOT / os.environ.get("PAGED_BUILD_DIR", "build"))
    add("--configs", type=Path, default=shared / "data/configs", help="holds MODEL/config.json for each geometry")
    add("--traces", type=Path, default=shared / "data/traces", help=f"holds {serving.AZURE_TRACE}")
    add("--transcripts", type=Path, metavar="JSON", help="from `python -m bench.speculation record`")
    add("--peers", type=Path, default=shared / "bench", help="holds peers.py and paged_attention.py")
    add("--scratch", type=Path, help="a folder on the disk to measure, with 17 GB free; by default the temporary one")
    add("--protocol", choices=["http", "grpc"], default="http")
    add("--serve-flags", type=shlex.split, default=[], metavar="FLAGS", help="for every daemon, to try out a change")
    add("--azure-rate", type=float, metavar="X", help="the saturating requests a second, if they are known")
    add("--azure-rows", type=int, metavar="N", help=f"of the trace; by default {Sizes.trace_rows}")
    add("--tiny", action="store_true", help="small loads on the CPU, to test this script with tiny --configs")
    arguments = parser.parse_args()
    if unknown := [name for name in [*arguments.rows, *arguments.skip] if name not in ROWS and name not in GROUPS]:
        parser.error(f"no row is named {unknown[0]}; there are\n{names}")
    if arguments.against and (arguments.merge or expand(arguments.rows) - set(OURS)):
        parser.error("--against takes rows of the group `ours`, and no --merge")
    return arguments


def settings_of(arguments: argparse.Namespace) -> Settings:
    sizes = TINY_SIZES if arguments.tiny else Sizes()
    repeats = 1 if arguments.against else sizes.repeats
    return Settings(
        build_dir=arguments.build_dir,
        configs=arguments.configs,
        traces=arguments.traces,
        peers=arguments.peers,
        protocol=arguments.protocol,
        device="cpu" if arguments.tiny else "cuda",
        serve_flags=arguments.serve_flags,
        azure_rate=arguments.azure_rate,
        transcripts=arguments.transcripts,
        sizes=dataclasses.replace(sizes, repeats=repeats, trace_rows=arguments.azure_rows or sizes.trace_rows),
    )


def expand(names: list[str]) -> set[str]:
    return {row for name in names for row in GROUPS.get(name, [name])}


def gpu_name() -> str | None:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return (
        subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
        if shutil.which(query[0])
        else None
    )


def cut_off(*_: object) -> None:
    raise RuntimeError("out of time")


def run_row(lab: Lab, row: Row, seconds: float) -> Result:
    if seconds <= 0:
        return {"skipped_because": "no time was left"}
    lab.warnings, lab.last_daemon = [], None
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return {"result": row(lab), "warnings": sorted(set(lab.warnings))}
    except Skipped as reason:
        return {"skipped_because": str(reason)}
    except Exception as failure:
        signal.setitimer(signal.ITIMER_REAL, 0)
        lab.free_device()  # the daemon may be dead, or still busy
        return {"error": f"{type(failure).__name__}: {failure}", "log": lab.last_daemon and lab.last_daemon.log[-3000:]}
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run_rows(
    lab: Lab, names: list[str], arguments: argparse.Namespace, deadline: float
) -> Iterator[tuple[str, Result]]:
    setup = {"gpu": gpu_name(), "tiny": arguments.tiny, "protocol": arguments.protocol, "flags": arguments.serve_flags}
    for name in names:
        started, date = time.monotonic(), datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        row = run_row(lab, ROWS[name], min(arguments.row_seconds, deadline - started))
        row |= setup | {"date": date, "seconds": time.monotonic() - started}
        state = "done" if "result" in row else "FAILED" if "error" in row else "skipped"
        print(f"{name}: {state} in {row['seconds']:.0f} s", file=sys.stderr, flush=True)
        yield name, row


def figures_in(rows: dict[str, Result]) -> list[Figure]:
    return figures_of({name: row["result"] for name, row in rows.items() if "result" in row})


def save(path: Path, **members: object) -> None:
    path.write_text(json.dumps({"format_version": FORMAT_VERSION, **members}, indent=1) + "\n")


def print_problems(rows: dict[str, Result], prefix: str = "") -> None:
    for name, row in rows.items():
        problems = [f"{key.split('_')[0]}: {row[key]}" for key in ("error", "skipped_because") if key in row]
        for problem in [*problems, *row.get("warnings", [])]:
            print(f"{prefix}{name}: {problem[:400]}")


def print_table(rows: dict[str, Result]) -> None:
    print(f"{'':40} {'paged':>8} {'':8} {'target':>8} {'':6} {'limit':>8} {'peer':>8}")
    for f in figures_in(rows):
        verdict = {True: "met", False: "MISSED", None: ""}[f.met]
        beside = f"{shown(f.target):>8} {verdict:6} {shown(f.limit):>8} {shown(f.peer):>8} {f.peer_name or ''}"
        print(f"{f.name:40} {shown(f.value):>8} {f.unit:8} {beside}".rstrip())
    for model, steps in rows.get("steps", {}).get("result", {}).items():
        print(f"bare steps of {model}, ms: " + ", ".join(f"{shape} {ms}" for shape, ms in steps.items()))
    print_problems(rows)


def make_table(lab: Lab, names: list[str], arguments: argparse.Namespace, deadline: float) -> list[Result]:
    rows: dict[str, Result] = json.loads(arguments.merge.read_text())["rows"] if arguments.merge else {}
    rows = {name: row for name, row in rows.items() if name not in names}

    def save_table() -> None:
        figures = [dataclasses.asdict(figure) | {"met": figure.met} for figure in figures_in(rows)]
        save(arguments.json, figures=figures, rows=rows)

    save_table()
    try:
        for name, row in run_rows(lab, names, arguments, deadline):
            rows[name] = row
            save_table()
    finally:
        print_table(rows)
    return [rows[name] for name in names]


def compare_builds(lab: Lab, names: list[str], arguments: argparse.Namespace, deadline: float) -> list[Result]:
    """The order is reversed each turn, so that a card which warms up favours neither."""
    builds = [("before", arguments.against), ("after", arguments.build_dir)]
    turns: dict[str, list[dict[str, Result]]] = {"before": [], "after": []}
    changes: list[Change] = []
    try:
        for _ in range(arguments.turns):
            for side, build_dir in builds:
                lab.measure_build(build_dir)
                turns[side].append(dict(run_rows(lab, names, arguments, deadline)))
                changes = changes_of(*([f for rows in turns[key] for f in figures_in(rows)] for key in turns))
                lines = [dataclasses.asdict(change) | {"slipped": change.slipped} for change in changes]
                save(arguments.json, changes=lines, turns=turns)
            builds.reverse()
    finally:
        print_changes(changes)
        for side in turns:
            for rows in turns[side]:
                print_problems(rows, f"{side}, ")
    return [row for side in turns for rows in turns[side] for row in rows.values()]


def main() -> int:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    chosen = expand(arguments.rows or list(COMPARED if arguments.against else ROWS)) - expand(arguments.skip)
    signal.signal(signal.SIGALRM, cut_off)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the daemons and the checkpoint go too
    with tempfile.TemporaryDirectory(prefix="paged-table-", dir=arguments.scratch) as scratch:
        lab, names = Lab(settings_of(arguments), Path(scratch)), [name for name in ROWS if name in chosen]
        try:
            rows = (compare_builds if arguments.against else make_table)(lab, names, arguments, deadline)
        finally:
            lab.free_device()
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
