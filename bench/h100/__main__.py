"""Reruns the GPU performance table, or some of its rows.

    python -m bench.h100 [ROW...] --json OUT

The JSON is rewritten after each row, and a row that fails does not stop the others. The exit code is 1 if a row failed;
a missed target only shows in the table. `python -m bench.h100.plot OUT` draws the result.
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
from collections.abc import Callable
from pathlib import Path

from bench.h100 import ROOT, caching, memory, programs, serving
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
LIMITS: dict[str, Row] = {"ceilings": programs.ceilings, "gemm": programs.gemm}
PEERS: dict[str, Row] = {
    "torch": programs.torch_large,
    "torch-qwen": programs.torch_small,
    "cudnn": programs.cudnn,
    "flashinfer": programs.flashinfer,
}
ROWS = OURS | LIMITS | PEERS
GROUPS = {"ours": OURS, "limits": LIMITS, "peers": PEERS}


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
    add("--seconds", type=float, default=480, help="for the whole run; rows that do not fit are cut off")
    add("--row-seconds", type=float, default=180, help="for one row")
    add("--build-dir", type=Path, default=ROOT / os.environ.get("PAGED_BUILD_DIR", "build"))
    add("--configs", type=Path, default=shared / "data/configs", help="holds Meta-Llama-3.1-8B/ and Qwen3-0.6B/")
    add("--traces", type=Path, default=shared / "data/traces", help=f"holds {serving.AZURE_TRACE}")
    add("--peers", type=Path, default=shared / "bench", help="holds peers.py and paged_attention.py")
    add("--scratch", type=Path, help="a folder on the disk to measure, with 17 GB free; by default the temporary one")
    add("--protocol", choices=["http", "grpc"], default="http")
    add("--serve-flags", type=shlex.split, default=[], metavar="FLAGS", help="for every daemon, to try out a change")
    add("--azure-rate", type=float, metavar="X", help="the saturating requests a second, if they are known")
    add("--tiny", action="store_true", help="small loads on the CPU, to test this script with tiny --configs")
    arguments = parser.parse_args()
    if unknown := [name for name in [*arguments.rows, *arguments.skip] if name not in ROWS and name not in GROUPS]:
        parser.error(f"no row is named {unknown[0]}; there are\n{names}")
    return arguments


def settings_of(arguments: argparse.Namespace) -> Settings:
    return Settings(
        build_dir=arguments.build_dir,
        configs=arguments.configs,
        traces=arguments.traces,
        peers=arguments.peers,
        protocol=arguments.protocol,
        device="cpu" if arguments.tiny else "cuda",
        serve_flags=arguments.serve_flags,
        azure_rate=arguments.azure_rate,
        sizes=TINY_SIZES if arguments.tiny else Sizes(),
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


def save(rows: dict[str, Result], path: Path) -> list[Figure]:
    figures = figures_of({name: row["result"] for name, row in rows.items() if "result" in row})
    lines = [dataclasses.asdict(figure) | {"met": figure.met} for figure in figures]
    path.write_text(json.dumps({"format_version": FORMAT_VERSION, "figures": lines, "rows": rows}, indent=1) + "\n")
    return figures


def print_table(figures: list[Figure], rows: dict[str, Result]) -> None:
    print(f"{'':40} {'paged':>8} {'':8} {'target':>8} {'':6} {'limit':>8} {'peer':>8}")
    for f in figures:
        verdict = {True: "met", False: "MISSED", None: ""}[f.met]
        beside = f"{shown(f.target):>8} {verdict:6} {shown(f.limit):>8} {shown(f.peer):>8} {f.peer_name or ''}"
        print(f"{f.name:40} {shown(f.value):>8} {f.unit:8} {beside}".rstrip())
    for model, steps in rows.get("steps", {}).get("result", {}).items():
        print(f"bare steps of {model}, ms: " + ", ".join(f"{shape} {ms}" for shape, ms in steps.items()))
    for name, row in rows.items():
        problems = [f"{key.split('_')[0]}: {row[key]}" for key in ("error", "skipped_because") if key in row]
        for problem in [*problems, *row.get("warnings", [])]:
            print(f"{name}: {problem[:400]}")


def main() -> int:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    chosen = expand(arguments.rows or list(ROWS)) - expand(arguments.skip)
    rows: dict[str, Result] = json.loads(arguments.merge.read_text())["rows"] if arguments.merge else {}
    rows = {name: row for name, row in rows.items() if name not in chosen}
    setup = {"gpu": gpu_name(), "tiny": arguments.tiny, "protocol": arguments.protocol, "flags": arguments.serve_flags}
    signal.signal(signal.SIGALRM, cut_off)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the daemons and the checkpoint go too
    figures = save(rows, arguments.json)
    with tempfile.TemporaryDirectory(prefix="paged-table-", dir=arguments.scratch) as scratch:
        lab = Lab(settings_of(arguments), Path(scratch))
        try:
            for name in (name for name in ROWS if name in chosen):
                started, date = time.monotonic(), datetime.datetime.now().astimezone().isoformat(timespec="seconds")
                row = run_row(lab, ROWS[name], min(arguments.row_seconds, deadline - started))
                rows[name] = row | setup | {"date": date, "seconds": time.monotonic() - started}
                figures = save(rows, arguments.json)
                state = "done" if "result" in row else "FAILED" if "error" in row else "skipped"
                print(f"{name}: {state} in {rows[name]['seconds']:.0f} s", file=sys.stderr, flush=True)
        finally:
            lab.free_device()
            print_table(figures, rows)
    return int(any("error" in rows[name] for name in chosen))


if __name__ == "__main__":
    sys.exit(main())
