"""Regenerate the tile tables: by timing on this GPU, or with --compile-for by compiling for an absent one."""

import argparse
import fnmatch
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from ..hardware import SHARED_MEMORY, Gpu, gpu_of
from ..portable.tiles import gpu_class
from .candidates import hopper_entries, portable_entries
from .cases import TableEntry, runs_on
from .search import TABLES, fastest, leanest, share_lock


def record(path: Path, gpu: Gpu, entry: TableEntry, tile: Any) -> None:
    """Rewrite the table with one line for each tile. Workers read it meanwhile, so it is replaced whole."""
    table = json.loads(path.read_text())
    # A GPU's own table starts as a copy of the one that served it, so that it is whole after every entry.
    rows = table.setdefault(f"sm{gpu.capability}", dict(table[gpu_class(gpu)]))
    row = rows.get(entry.row, {}) | {str(entry.dim): tile}
    rows[entry.row] = dict(sorted(row.items(), key=lambda item: int(item[0])))
    text = re.sub(r"\[[^\]]*\]", lambda numbers: json.dumps(json.loads(numbers[0])), json.dumps(table, indent=1))
    draft = path.with_suffix(".draft")
    draft.write_text(text + "\n")
    draft.replace(path)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fa_modules.kernels.tuning", description=__doc__)
    parser.add_argument("--compile-for", type=int, choices=sorted(SHARED_MEMORY), help="a capability, such as 86")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns such as 'portable forward* 64'")
    parser.add_argument("--workers", type=int, default=multiprocessing.cpu_count())
    arguments = parser.parse_args()
    if arguments.compile_for is None and not torch.cuda.is_available():
        parser.error("timing needs a CUDA GPU; without one, give --compile-for")
    return arguments


def main() -> None:
    arguments = _parse()
    absent = arguments.compile_for
    gpu = Gpu(absent, 0, 0) if absent else gpu_of(torch.device("cuda"))
    entries = [entry for entry in portable_entries(measured=not absent) if not absent or runs_on(entry, absent)]
    if gpu.capability == 90 and not absent:
        entries += hopper_entries()
    entries = [e for e in entries if any(fnmatch.fnmatch(f"{e.family} {e.row} {e.dim}", p) for p in arguments.only)]

    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.workers, context, share_lock, (context.Lock(),)) as pool:
        jobs = {pool.submit(leanest, e, absent) if absent else pool.submit(fastest, e): e for e in entries}
        for job in as_completed(jobs):
            entry = jobs[job]
            if job.exception() is None:
                tile, summary = job.result()
                record(TABLES[entry.family].TABLE_PATH, gpu, entry, tile)
            else:
                summary = f"keeps its tile: {job.exception()!r}"
            print(*entry, summary, flush=True)


if __name__ == "__main__":
    main()
