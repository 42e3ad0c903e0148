"""Times our attention beside every installed peer, after checking each against float64."""

import argparse
import dataclasses
import importlib.util
import math
import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar

import torch

from fa_modules.bench import blocks, plan, report, results, schedule, summary
from fa_modules.bench.architectures import ARCHITECTURES
from fa_modules.bench.contenders import all_contenders, installed_packages
from fa_modules.bench.workers import InProcess, Worker
from fa_modules.bench.workloads import BUILT_IN, Workload, load_workloads
from fa_modules.reporting.machine import describe_machine

GIB_PER_WORKER = 4.5
LARGE_JOBS_SHARE = 0.55  # of the GPU's memory; the rest is for the workers' contexts and their small jobs
T = TypeVar("T")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fa_modules.bench", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=list(plan.PARTS), default=list(plan.PARTS), help="default: all")
    add("--workloads", nargs="+", default=["*"], metavar="PATTERN", help="names or groups: 'sd15-*' pair")
    add("--fp32-workloads", nargs="+", default=["*"], metavar="PATTERN", help="which of them also run in fp32")
    add("--blocks", nargs="+", default=["*"], metavar="PATTERN", help="names: 'triangle-*'")
    add("--models", nargs="+", default=["*"], metavar="PATTERN", help="names: vit-base 'sd15-*'")
    add("--contenders", nargs="+", default=["*"], metavar="PATTERN", help="names: 'ours-*' '*-bf16'")
    add("--without", nargs="+", default=[], metavar="PATTERN", help="contenders to leave out: 'flex-tuned-*'")
    add("--strongest", action="store_true", help="time a peer only on the kinds of workload where it may win")
    add("--workloads-file", type=Path, default=BUILT_IN, metavar="JSON", help="your own shapes")
    add("--backend", choices=["flash", "portable"], default="flash", help="which of our kernels may run")
    add("--output", type=Path, default=Path("outputs/bench"), metavar="FOLDER", help="default: %(default)s")
    add("--report", type=Path, nargs="+", metavar="JSON", help="measure nothing: tables and plot from these results")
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


def _names(workload: Workload) -> list[str]:
    return [workload.name, workload.group]


def _choose(args: argparse.Namespace) -> plan.Choice:
    workloads = load_workloads(args.workloads_file)
    contenders = [*all_contenders(args.backend), blocks.OURS_COMPILED]
    chosen = _select("--contenders", args.contenders, contenders, lambda contender: [contender.name])
    left_out = _select("--without", args.without, contenders, lambda contender: [contender.name])
    return plan.Choice(
        workloads=_select("--workloads", args.workloads, workloads, _names),
        fp32_workloads=_select("--fp32-workloads", args.fp32_workloads, workloads, _names),
        blocks=_select("--blocks", args.blocks, blocks.BLOCKS, lambda block: _names(block.attention)),
        models=_select("--models", args.models, list(ARCHITECTURES), lambda name: [name]),
        contenders=[contender for contender in chosen if contender not in left_out],
        backend=args.backend,
        strongest=args.strongest,
        tiny=args.tiny,
    )


def _start_workers(count: int | None, device: torch.device, gib: float, timeout: float) -> list[Worker | InProcess]:
    if count is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = max(1, int(min(16, cores, gib / GIB_PER_WORKER)))
    return [Worker(device, timeout) for _ in range(count)] or [InProcess(device)]


def _measure(args: argparse.Namespace, command: str) -> summary.Row:
    choice = _choose(args)
    if not torch.cuda.is_available() and not args.tiny:
        raise ValueError("the benchmark needs a CUDA GPU and found none; --report and --tiny work without one")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    gib = torch.cuda.get_device_properties(device).total_memory / 2**30 if device.type == "cuda" else math.inf

    packages = installed_packages()
    missing = [x for x in choice.contenders if x.package and not packages[x.package]]
    choice = dataclasses.replace(choice, contenders=[x for x in choice.contenders if x not in missing])
    jobs = plan.plan_jobs(args.parts, choice)
    chosen_blocks = [block.tiny() if args.tiny else block for block in choice.blocks if "blocks" in args.parts]

    args.output.mkdir(parents=True, exist_ok=True)
    path, start = args.output / "results.json", time.perf_counter()
    workers = _start_workers(args.workers, device, gib, args.timeout)
    found: summary.Row = {
        "format": results.FORMAT,
        "command": command,
        "machine": describe_machine(device),
        "packages": {name: version for name, version in packages.items() if version},
        "missing": [{"contender": contender.name, "package": contender.package} for contender in missing],
        "workloads": [dataclasses.asdict(choice.sized(workload)) for workload in choice.workloads],
        "blocks": [dataclasses.asdict(block.attention) for block in chosen_blocks],
        "rows": [],
    }
    print(f"Compiling in {len(workers)} processes, then measuring; results go to {path}", file=sys.stderr)
    try:
        for row in schedule.run_jobs(jobs, workers, gib * LARGE_JOBS_SHARE):
            found["rows"].append(row | {"elapsed_s": round(time.perf_counter() - start, 1)})
            results.save(found, path)
            if sys.stderr.isatty():
                print(f"\r{len(found['rows'])} of {sum(1 for job in jobs if job.labels)}", end="", file=sys.stderr)
    finally:
        for worker in workers:
            worker.stop()
    return found


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if one of our own rows failed. A peer may refuse a workload."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        if args.report:
            found = results.join([results.load(path) for path in args.report])
        else:
            found = _measure(args, f"{parser.prog} {shlex.join(argv)}".strip())
        args.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    text = report.format_report(found)
    (args.output / "results.md").write_text(text, encoding="utf-8")
    print(text)
    if not importlib.util.find_spec("matplotlib"):
        print("No plot: install matplotlib, then run again with --report.", file=sys.stderr)
    elif summary.summarise(found):
        report.save_plot(found, args.output / "speedups.png")
    return int(any("failure" in row and row.get("role", "ours") == "ours" for row in found["rows"]))


if __name__ == "__main__":
    sys.exit(main())
