"""Prints the support table of docs/attention.md from the suite's results. Later files override earlier ones.

PYTHONPATH=tests/attention python -m sdpa_suite.table cpu.json h100.json
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path


def read_results(paths):
    results = {}
    for path in paths:
        content = json.loads(path.read_text())
        if content.get("version") != 1:
            raise SystemExit(f"{path} has version {content.get('version')}, and this script reads 1")
        for result in content["results"]:
            key = result["device"], result["name"]
            if key not in results or result["verdict"] != "not run":
                results[key] = result
    return list(results.values())


def cell(results):
    """`no` and the rest of `2 of 3` are refusals, which come with a reason."""
    counts = Counter(result["verdict"] for result in results)
    n_run = len(results) - counts["not run"]
    if not n_run:
        return "not run" if results else ""
    text = "yes" if counts["passed"] == n_run else f"{counts['passed']} of {n_run}" if counts["passed"] else "no"
    return text + "".join(f", **{counts[verdict]} {verdict}**" for verdict in ("failed", "not run") if counts[verdict])


def table(results, title, stages):
    cells = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result["stage"] in stages:
            cells[result["feature"]][result["device"], result["backend"], result["stage"]].append(result)
    backends = dict.fromkeys((result["device"], result["backend"]) for result in results)
    columns = [(*backend, stage) for backend in backends for stage in stages]
    names = {"native": "CPU", "cudnn": "cuDNN"}
    rows = [[title, *(names[backend] + f" {stage}" * (len(stages) > 1) for _, backend, stage in columns)]]
    rows += [[feature, *(cell(found[column]) for column in columns)] for feature, found in cells.items()]
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path, help="what the suite's --json wrote")
    results = read_results(parser.parse_args().results)
    print(table(results, "Feature", ["forward", "backward"]), table(results, "A plan's life", ["plan"]), sep="\n\n")
    print("\nRun on: " + "; ".join(dict.fromkeys(result["identity"] for result in results if result["identity"])))


if __name__ == "__main__":
    main()
