"""Runs the attention library's suite, and prints a verdict for each job.

    PYTHONPATH=tests:tests/attention python -m sdpa_suite --device cuda --json results.json

Jobs run in worker processes, since a GPU compiles for a second for each. A worker that crashes, hangs or spoils its
CUDA context is replaced.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections import Counter, deque
from contextlib import ExitStack
from multiprocessing.connection import wait
from pathlib import Path

import torch

from support import sdpa

from .jobs import all_jobs
from .results import Target

GOOD = ("passed", "refused")


def verdict_of(job, target):
    try:
        job.check(target)
    except sdpa.Error as error:
        if error.status == sdpa.Status.UNSUPPORTED:
            return "wrongly refused" if job.required else "refused", error.reason
        return "failed", str(error)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "failed", f"{str(error) or type(error).__name__} ({Path(place.filename).name}:{place.lineno})"
    return "passed", ""


def open_contexts(stack, library, options):
    """The device's own, and on the CPU one for each narrower instruction set."""
    openings = [library.open(options.device, threads=options.threads)]
    if options.device == "cpu":
        openings += [library.open_cpu_up_to(isa, threads=options.threads) for isa in ("avx2", "portable")]
    contexts = {}
    for context in map(stack.enter_context, openings):
        contexts.setdefault(library.context_identity(context).decode(), context)
    return contexts


def serve(connection, jobs, options):
    library = sdpa.Library(options.build)
    with ExitStack() as stack:
        contexts = open_contexts(stack, library, options)
        identity, (context, *narrower) = next(iter(contexts)), contexts.values()
        while True:
            job = jobs[connection.recv()]
            target = Target(library, context, options.device, sdpa.Backend[job.backend.upper()], narrower)
            verdict, detail = verdict_of(job, target)
            try:
                library.synchronize(context, None)
            except sdpa.Error as error:
                connection.send(("failed", f"{detail} [then {error}]", identity, False))
                os._exit(1)
            connection.send((verdict, detail, identity, True))


class Worker:
    def __init__(self, jobs, options):
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs, jobs, options))
        self.process.start()
        theirs.close()

    def give(self, index):
        self.index, self.since = index, time.monotonic()
        self.connection.send(index)

    def take(self):
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return "failed", f"the worker ended with status {self.process.exitcode}", "", False

    def stop(self):
        self.process.kill()
        self.process.join()


def run(jobs, options):
    """Yields each job's index, verdict, detail, identity and seconds, until all have run or the time is up."""
    waiting, busy = deque(range(len(jobs))), []
    deadline = time.monotonic() + options.seconds
    while (waiting or busy) and time.monotonic() < deadline:
        while waiting and len(busy) < options.workers:
            busy.append(Worker(jobs, options))
            busy[-1].give(waiting.popleft())
        ready = wait([worker.connection for worker in busy], 0.2)
        for worker in list(busy):
            seconds = time.monotonic() - worker.since
            if worker.connection not in ready and seconds < options.job_seconds:
                continue
            *outcome, sound = worker.take() if worker.connection in ready else ("failed", "it hung", "", False)
            yield worker.index, *outcome, seconds
            if sound and waiting:
                worker.give(waiting.popleft())
            else:
                worker.stop()
                busy.remove(worker)
    for worker in busy:
        worker.stop()


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="regular expressions; only jobs whose name holds one are run")
    parser.add_argument("--skip", default="^$", help="a regular expression for the names of jobs to leave out")
    parser.add_argument("--build", type=Path, default=Path(os.environ.get("PAGED_BUILD_DIR", "build")))
    parser.add_argument("--device", choices=sdpa.DEVICES, default="cpu")
    parser.add_argument("--combinations", type=int, default=120, help="how many seeded ones")
    parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    parser.add_argument("--threads", type=int, default=3, help="of each worker's CPU context")
    parser.add_argument("--seconds", type=float, default=3000, help="jobs that are left by then count as not run")
    parser.add_argument("--job-seconds", type=float, default=120, help="a job that takes longer has hung")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--quiet", action="store_true", help="print only the jobs that went wrong")
    return parser.parse_args()


def main():
    options = parse_options()
    torch.set_num_threads(1)
    wanted = re.compile("|".join(options.names))
    jobs = all_jobs(options.device, options.combinations)
    jobs = [job for job in jobs if wanted.search(job.name) and not re.search(options.skip, job.name)]
    records = [
        {"name": job.name, "feature": job.feature, "stage": job.stage, "device": options.device, "backend": job.backend}
        | {"case": str(job.case or ""), "verdict": "not run", "detail": "", "identity": ""}
        for job in jobs
    ]
    for index, verdict, detail, identity, seconds in run(jobs, options):
        record = records[index]
        record.update(verdict=verdict, detail=detail, identity=identity)
        if verdict not in GOOD:
            print(f"{verdict.upper()} {record['name']} [{record['case']}] {detail}", flush=True)
        elif not options.quiet:
            print(f"{verdict} {record['name']} {detail or f'{seconds:.1f} s'}", flush=True)
    counts = Counter(record["verdict"] for record in records)
    print(*(f"{n} {verdict}" for verdict, n in counts.items()), *{r["identity"] for r in records} - {""}, sep="; ")
    if options.json:
        options.json.write_text(json.dumps({"version": 1, "results": records}, indent=1))
    return 0 if records and set(counts) <= set(GOOD) else 1


if __name__ == "__main__":
    sys.exit(main())
