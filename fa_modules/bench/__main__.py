"""Times our attention beside every installed peer, after checking each against float64."""

import argparse
import dataclasses
import importlib.util
import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar

import torch

from fa_modules.bench import report, schedule, summary
from fa_modules.bench.contenders import installed_contenders
from fa_modules.bench.workers import InProcess, Worker
from fa_modules.bench.workloads import BUILT_IN, load_workloads
from fa_modules.reporting.machine import describe_machine

FORMAT = 1  # of results.json
GPU_BYTES_PER_WORKER = 5 * 2**30
T = TypeVar("T")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fa_modules.bench", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=schedule.PARTS, default=schedule.PARTS, help="default: all")
    add("--workloads", nargs="+", default=["*"], metavar="PATTERN", help="names or groups: 'sd15-*' pair")
    add("--contenders", nargs="+", default=["*"], metavar="PATTERN", help="names: 'ours-*' '*-bf16'")
    add("--workloads-file", type=Path, default=BUILT_IN, metavar="JSON", help="your own shapes")
    add("--backend", choices=["flash", "portable"], default="flash", help="which of our kernels may run")
    add("--output", type=Path, default=Path("outputs/bench"), metavar="FOLDER", help="default: %(default)s")
    add("--report", type=Path, metavar="JSON", help="measure nothing: rebuild tables and plot from this results.json")
    add("--workers", type=int, help="processes that compile side by side; 0 runs all in this one")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for each job; default: %(default)s")
    add("--tiny", action="store_true", help="shrink every shape, to try the benchmark itself; needs no GPU")
    return parser


def _select(flag: str, patterns: Sequence[str], items: list[T], names: Callable[[T], list[str]]) -> list[T]:
    known = dict.fromkeys(name for item in items for name in names(item))
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in known):
            raise ValueError(f"{flag}: expected a pattern that matches one of {', '.join(known)}, got {pattern!r}")
    return [item for item in items if any(fnmatch(name, pattern) for name in names(item) for pattern in patterns)]


def _start_workers(count: int | None, device: torch.device, timeout: float) -> list[Worker | InProcess]:
    if count is None:
        count = min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
        if device.type == "cuda":
            count = max(1, min(count, torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_WORKER))
    return [Worker(device, timeout) for _ in range(count)] or [InProcess(device)]


def _measure(args: argparse.Namespace, command: str) -> summary.Row:
    workloads = _select("--workloads", args.workloads, load_workloads(args.workloads_file), lambda x: [x.name, x.group])
    contenders = _select("--contenders", args.contenders, installed_contenders(args.backend), lambda x: [x.name])
    if not torch.cuda.is_available() and not args.tiny:
        raise ValueError("the benchmark needs a CUDA GPU and found none; --report and --tiny work without one")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    jobs = schedule.plan_jobs(args.parts, workloads, contenders, args.backend, args.tiny)
    shapes = [dataclasses.asdict(workload.tiny() if args.tiny else workload) for workload in workloads]

    args.output.mkdir(parents=True, exist_ok=True)
    path, unfinished = args.output / "results.json", args.output / "results.json.partial"
    start = time.perf_counter()
    workers = _start_workers(args.workers, device, args.timeout)
    results: summary.Row = {"format": FORMAT, "command": command, "machine": describe_machine(device)}
    results |= {"workloads": shapes, "rows": []}
    print(f"Compiling in {len(workers)} processes, then measuring; results go to {path}", file=sys.stderr)
    try:
        for row in schedule.run_jobs(jobs, workers):
            results["rows"].append(row | {"elapsed_s": round(time.perf_counter() - start, 1)})
            unfinished.write_text(json.dumps(results | {"summary": summary.summarise(results)}, indent=1))
            unfinished.replace(path)
            if sys.stderr.isatty():
                print(f"\r{len(results['rows'])} of {sum(1 for x in jobs if x.measure)}", end="", file=sys.stderr)
    finally:
        for worker in workers:
            worker.stop()
    return results


def _load(path: Path) -> summary.Row:
    try:
        results = json.loads(path.read_text())
    except ValueError:
        results = None
    if not isinstance(results, dict) or results.get("format") != FORMAT:
        raise ValueError(f"--report: expected a results.json of format {FORMAT}, got {path}")
    return results


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if one of our own rows failed. A peer may refuse a workload."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        results = _load(args.report) if args.report else _measure(args, f"{parser.prog} {shlex.join(argv)}".strip())
        args.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    text = report.format_report(results)
    (args.output / "results.md").write_text(text, encoding="utf-8")
    print(text)
    if not importlib.util.find_spec("matplotlib"):
        print("No plot: install matplotlib, then run again with --report.", file=sys.stderr)
    elif summary.our_comparisons(results):
        report.save_plot(results, args.output / "speedups.png")
    return int(any("failure" in row and row.get("role", "ours") == "ours" for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
