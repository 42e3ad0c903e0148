"""Runs jobs in two phases: all workers compile and check side by side, then one at a time measures."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from fa_modules.bench.workers import InProcess, Result, Task, Worker


@dataclass(eq=False)
class Job:
    labels: dict[str, Any]  # how its row in the results begins; with none, it gives no row
    measure: Task | None = None
    prepare: Task | None = None  # compiles and checks; if its result is a failure, nothing is measured
    compile_s: float = 0  # roughly how long that takes; at 0 it runs alone, just before `measure`
    gib: float = 0  # the GPU memory that it holds meanwhile, if that is large
    worker: int = 0
    prepared: Result | None = None


class _Queue:
    """Hands out the longest job whose memory fits beside that of the jobs in progress."""

    def __init__(self, jobs: list[Job], budget_gib: float) -> None:
        self.waiting = sorted(jobs, key=lambda job: -job.compile_s)
        self.budget_gib = budget_gib
        self.running: list[Job] = []
        self.changed = threading.Condition()

    def _fits(self, job: Job) -> bool:
        held = sum(other.gib for other in self.running)
        return not (held and job.gib) or held + job.gib <= self.budget_gib

    def take(self) -> Job | None:
        with self.changed:
            self.changed.wait_for(lambda: not self.waiting or any(map(self._fits, self.waiting)))
            if job := next(filter(self._fits, self.waiting), None):
                self.waiting.remove(job)
                self.running.append(job)
            return job

    def finish(self, job: Job, again: Sequence[Job] = ()) -> None:
        with self.changed:
            self.running.remove(job)
            self.waiting[:0] = again
            self.changed.notify_all()


def run_jobs(jobs: list[Job], workers: Sequence[Worker | InProcess], budget_gib: float) -> Iterator[Result]:
    """Yields each job's row as soon as it is known. `budget_gib` bounds the large jobs that are prepared at once."""
    first_calls = [job for job in jobs if job.labels.get("part") == "compile"]
    jobs = [job for job in jobs if job not in first_calls]
    queue = _Queue([job for job in jobs if job.prepare and job.compile_s], budget_gib)

    def work(index: int) -> None:
        worker, held = workers[index], list[Job]()  # the jobs whose compiled code this process holds
        while job := queue.take():
            restarts, lost = worker.restarts, list[Job]()
            try:
                job.worker, result = index, _prepare(job, worker)
                if "out of memory" not in result.get("failure", ""):  # alone, it may find room
                    job.prepared = result
                if worker.restarts != restarts:  # else they would compile again while all others wait to measure
                    lost, held = held, []
                elif "failure" not in result:
                    held.append(job)
            finally:
                queue.finish(job, again=lost)

    with ThreadPoolExecutor(len(workers)) as threads:
        # One for each process, since only its first job finds nothing compiled in memory.
        yield from threads.map(_row, first_calls, workers)
        list(threads.map(work, range(len(workers))))
    yield from (_row(job, workers[job.worker]) for job in jobs if job.labels)


def _prepare(job: Job, worker: Worker | InProcess) -> Result:
    if job.prepare is None:
        return {}
    start = time.perf_counter()
    return worker.run(job.prepare) | {"prepare_s": round(time.perf_counter() - start, 1)}


def _row(job: Job, worker: Worker | InProcess) -> Result:
    row = job.labels | (job.prepared or _prepare(job, worker))
    return row if "failure" in row or job.measure is None else row | worker.run(job.measure)
